// The sizes of one call: solved from its arguments, and checked against what the plan assumes.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "plan/solutions.h"

namespace spotweld::runtime {

struct Sizes {
  std::vector<int64_t> values;  // One for each of Plan::sizes.

  int64_t operator()(const Expr& e) const { return e.is_constant() ? e.offset() : evaluate(e, values); }
  void require(const Guard& guard) const;
};

// What a caller passed: a tensor's shape and strides, in elements, or an integer.
struct Given {
  std::span<const int64_t> shape = {};
  std::span<const int64_t> strides = {};
  int64_t number = 0;
};

// Its functions take the plan that it was made for. A mismatch is a Guard error that names the argument.
class Binder {
 public:
  Binder() = default;
  explicit Binder(const Plan& plan);

  // Checks the plan's guards and the inputs that depend on sizes, and asks for no others. `given` takes a position in
  // Plan::inputs, and its answer need last only until the next.
  Sizes bind(const Plan& plan, const std::function<Given(size_t)>& given) const;
  // Checks any one input. As in PyTorch, strides that never move to an element do not matter.
  void check(const Plan& plan, size_t input, const Given& given, const Sizes& sizes) const;

 private:
  std::string reason_for(const Plan& plan, const Expr& expected) const;

  std::vector<Solution> solutions_;
  std::vector<size_t> sized_inputs_;
};

}  // namespace spotweld::runtime
