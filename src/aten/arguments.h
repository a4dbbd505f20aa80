// What a rule knows of one call: its arguments, by their names in PyTorch's schema, and its results' types.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "aten/tensor.h"

namespace spotweld::aten {

// A tensor together with the type, and so the strides, that it has in eager.
struct Strided {
  Tensor elements;  // Pairs, for a complex type.
  Type type;
};

struct CallOperand {
  Strided own;
  Strided root;  // The tensor that `own` is a view of in eager, or `own` again.
};

// What rules leave behind besides their results.
struct Effects {
  int64_t next_stream = 0;
};

// Asking for a plain number where the call has one that is known only at run time is an Unsupported error.
class Arguments {
 public:
  Arguments(Builder& builder, const op::Call& call, std::span<const CallOperand> operands,
            std::span<const Type> results, Effects& effects)
      : builder_(&builder), call_(&call), operands_(operands), results_(results), effects_(&effects) {}

  // For another call, which stands for this one or a part of it.
  Arguments with(const op::Call& call, std::span<const CallOperand> operands, std::span<const Type> results) const {
    return {*builder_, call, operands, results, *effects_};
  }

  Builder& builder() const { return *builder_; }
  const op::Call& call() const { return *call_; }
  std::span<const CallOperand> operands() const { return operands_; }
  std::span<const Type> results() const { return results_; }
  DType dtype() const { return results_[0].dtype; }
  const Shape& shape() const { return results_[0].shape; }

  // False for None, and for a name that this overload lacks.
  bool has(std::string_view name) const;
  // True for a Python number, whether known now or at run time.
  bool is_number(std::string_view name) const;

  // A tensor as it is, or a number as a 0-d Bool, I64 or F64.
  Tensor tensor(std::string_view name) const;
  Tensor self() const { return tensor("self"); }
  // Converted to the first result's dtype and widened for arithmetic, as eager treats the operands of most ops.
  Tensor promoted(std::string_view name) const { return tensor(name).rounded(dtype()); }
  // A parameter that eager casts straight to the arithmetic type, so that a half result does not round it.
  Tensor parameter(std::string_view name) const { return tensor(name).to(arithmetic_type(dtype())); }
  // Converted as eager converts a Scalar: a value that `to`, or else the arithmetic type, cannot hold is a fault.
  Tensor scalar(std::string_view name, DType to) const;
  Tensor scalar(std::string_view name) const { return scalar(name, arithmetic_type(dtype())); }
  std::vector<Tensor> tensors(std::string_view name) const;
  std::vector<std::optional<Tensor>> optional_tensors(std::string_view name) const;
  const CallOperand& operand(std::string_view name) const;

  bool flag(std::string_view name) const { return has(name) && integer(name) != 0; }
  int64_t integer(std::string_view name) const;
  int64_t integer(std::string_view name, int64_t absent) const { return has(name) ? integer(name) : absent; }
  double real(std::string_view name) const;
  double real(std::string_view name, double absent) const { return has(name) ? real(name) : absent; }
  std::string text(std::string_view name) const;  // Empty for None.
  // None is the empty list, and a lone number a list of one.
  std::vector<int64_t> integers(std::string_view name) const;
  // One value stands for all `count`.
  std::vector<int64_t> integers(std::string_view name, int count) const;
  // An integer that may depend on sizes.
  bool is_size(std::string_view name) const;
  Expr size(std::string_view name) const;
  Expr size(std::string_view name, const Expr& absent) const { return has(name) ? size(name) : absent; }
  std::vector<Expr> sizes(std::string_view name) const;
  bool is_sized() const;  // Whether the shape of an operand or a result depends on sizes.
  int axis(std::string_view name, int rank) const { return wrap_axis(integer(name), rank); }
  // Ascending. None and the empty list mean every axis.
  Axes axes(std::string_view name, int rank) const;

  // Eager's result_type of these tensors and numbers.
  DType common_dtype(std::initializer_list<std::string_view> names) const;

  // A new draw of 64 random bits for each element.
  Tensor random_bits(Shape shape) const;

  const op::Argument& get(std::string_view name) const;
  Tensor tensor_of(const op::Argument& argument) const;

 private:
  const op::Argument* find(std::string_view name) const;

  Builder* builder_;
  const op::Call* call_;
  std::span<const CallOperand> operands_;
  std::span<const Type> results_;
  Effects* effects_;
};

}  // namespace spotweld::aten
