// A value of the graph under construction, with the notation that lets a rule read like its formula.
//
// Elementwise operations broadcast, and a literal takes the dtype of the tensors beside it. Tensors are never promoted:
// where eager converts and rounds is part of each rule. A dtype that an operation lacks is an Unsupported error.
#pragma once

#include <concepts>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/builder.h"

namespace spotweld::aten {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

using Axes = std::vector<int>;

// The axes in [first, last).
Axes axis_range(int first, int last);
// Counts a negative axis from the end. One that is out of range is an Index error, as in eager.
int wrap_axis(int64_t axis, int rank);
// Whether two sizes are equal, or can be. Tensors take such sizes as equal, and have the program check that they are.
bool may_equal(const Expr& a, const Expr& b);
Shape broadcast_shapes(const Shape& a, const Shape& b);

// Methods that take one axis accept a negative one.
class Tensor {
 public:
  Tensor(Builder& builder, Value value) : builder_(&builder), value_(value) {}

  Builder& builder() const { return *builder_; }
  Value value() const { return value_; }
  Tensor with(Value value) const { return {*builder_, value}; }

  DType dtype() const { return builder_->dtype(value_); }
  Shape shape() const { return builder_->shape(value_); }
  int rank() const { return builder_->graph().type(value_).rank(); }
  Expr size(int axis) const { return shape()[wrap_axis(axis, rank())]; }
  Expr count() const { return element_count(shape()); }
  Expr count(const Axes& axes) const;
  bool empty() const { return count() == 0; }
  bool may_be_empty() const { return count().range().lo <= 0; }
  std::optional<Scalar> constant() const;  // The value of every element, if it is known now.

  Tensor to(DType target) const;
  Tensor widened() const { return to(arithmetic_type(dtype())); }
  // What a store to `dtype` and a load for arithmetic leave of the value.
  Tensor rounded(DType dtype) const { return to(dtype).widened(); }
  Tensor bitcast(DType target) const;

  Tensor view(Shape shape, Coords map) const;
  // Gives one axis a new size, and reads it at a function of its new coordinate.
  Tensor remap(int axis, const Expr& size, const std::function<Expr(const Expr&)>& source) const;
  Tensor reshape(Shape target) const;
  Tensor flatten() const { return reshape({count()}); }
  Tensor at_least_1d() const { return rank() == 0 ? flatten() : *this; }
  Tensor expand(const Shape& target) const;
  Tensor permute(const Axes& order) const;
  Tensor transpose(int first, int second) const;
  Tensor move_axis(int from, int to) const;
  Tensor unsqueeze(int axis) const;
  Tensor slice(int axis, const Expr& start, const Expr& length, const Expr& step = 1) const;
  Tensor select(int axis, const Expr& position) const;
  // Adds axes of size 1 so that this tensor's first axis becomes `axis` of `rank`.
  Tensor along(int axis, int result_rank) const;
  // A negative amount crops.
  Tensor pad(const std::vector<Expr>& before, const std::vector<Expr>& after, const Scalar& fill) const;
  Tensor pad(int axis, const Expr& before, const Expr& after, const Scalar& fill) const;
  // With a zero along each dimension that turns out empty, so that a clamped coordinate has something to read.
  Tensor never_empty() const;

 private:
  void require_inside(int axis, const Expr& first, const Expr& last, const Expr& elements) const;

  Builder* builder_;
  Value value_;
};

// A tensor or a literal.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): literals and tensors mix freely in formulas
  Operand(const Tensor& tensor) : value_(tensor) {}
  Operand(double literal) : value_(Scalar::of_float(DType::F64, literal)) {}
  Operand(std::integral auto literal) : value_(Scalar::of_int(DType::I64, static_cast<int64_t>(literal))) {}
  // NOLINTEND(google-explicit-constructor)

  const Tensor* tensor() const { return std::get_if<Tensor>(&value_); }
  Tensor materialize(Builder& builder, DType literal_dtype) const;

 private:
  std::variant<Tensor, Scalar> value_;
};

Tensor full(Builder& builder, const Scalar& value, Shape shape = {});
// A 0-d constant with the dtype of `like`.
Tensor literal(const Tensor& like, const Operand& value);
// `value` is an expression of the coordinates of `shape`.
Tensor iota(Builder& builder, Shape shape, const Expr& value);
// 0, 1, ..., length - 1.
Tensor arange(Builder& builder, const Expr& length);
// Each element's coordinate along `axis`, in a shape that broadcasts to that of `x`.
Tensor positions(const Tensor& x, int axis);
// A size as a 0-d tensor with the dtype of `like`.
Tensor size_like(const Tensor& like, const Expr& size);
Tensor concat(const std::vector<Tensor>& parts, int axis);

Tensor elementwise(Arith arith, const std::vector<Operand>& operands);
// Two literals as choices must be given a dtype with `literal`.
Tensor where(const Tensor& condition, const Operand& chosen, const Operand& otherwise);
// `value`. The program raises if `ok` is false for one of its elements, whether or not they are used.
Tensor check(const Tensor& value, const Tensor& ok, ErrorKind kind, const std::string& message);

// On Bool, + is "or" and * is "and", as in eager.
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);
Tensor operator^(const Operand& a, const Operand& b);
Tensor operator<<(const Operand& a, const Operand& b);
Tensor operator>>(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor operator-(const Tensor& x);
Tensor operator~(const Tensor& x);

// NaN wins. Of two zeros these give `a`, as eager's do.
Tensor minimum(const Operand& a, const Operand& b);
Tensor maximum(const Operand& a, const Operand& b);
Tensor clamp(const Tensor& x, const Operand& low, const Operand& high);
// a * b + c, which floats round once.
Tensor fma(const Operand& a, const Operand& b, const Operand& c);
Tensor pow(const Operand& base, const Operand& exponent);
Tensor copysign(const Operand& magnitude, const Operand& sign);
Tensor abs(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor is_nan(const Tensor& x);
Tensor is_infinite(const Tensor& x);
Tensor is_finite(const Tensor& x);
Tensor sign_bit(const Tensor& x);

// Reductions keep their axes, which ascend, with size 1.
Tensor reduce(op::Reduction kind, const Tensor& x, const Axes& axes);
Tensor sum(const Tensor& x, const Axes& axes);
Tensor mean(const Tensor& x, const Axes& axes);
Tensor amax(const Tensor& x, const Axes& axes);
Tensor amin(const Tensor& x, const Axes& axes);

struct Extremum {
  Tensor value;
  Tensor position;
};
Extremum arg_reduce(op::Reduction kind, const Tensor& x, const Axes& axes);

// `combine` takes the earlier values and the later ones. It must be associative, with `initial` as its identity.
using Combine = std::function<std::vector<Tensor>(const std::vector<Tensor>&, const std::vector<Tensor>&)>;
std::vector<Tensor> scan(const std::vector<Tensor>& sources, int axis, std::vector<Scalar> initial,
                         const Combine& combine);
// A running Sum, Prod, Min or Max.
Tensor accumulate(op::Reduction kind, const Tensor& x, int axis);

// The positions along an axis that put it in order.
Tensor argsort(const Tensor& keys, const op::Sort& sort);
// Where each value belongs among sorted boundaries: before equal ones, or with `right` after them.
Tensor search(const Tensor& boundaries, const Tensor& values, bool right);

// Broadcasts the leading axes. Half types give F32.
Tensor matmul(const Tensor& a, const Tensor& b);

}  // namespace spotweld::aten
