// Index expressions as machine arithmetic. What is the same in every lane stays scalar, and vectors use 32 bits where
// ranges allow.
#include <algorithm>
#include <limits>

#include "cpu/emitter.h"
#include "cpu/vec.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kLowestLifted = -(int64_t{1} << 60);  // Below this, a range has saturated and says nothing.

}  // namespace

DType index_type(const Expr& e) {
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max();
  return e.range().within(-kLimit, kLimit) ? DType::I32 : DType::I64;
}

Expr Emitter::in_steps(const Point& point, const Expr& index) const {
  return substitute(index, VarKind::Loop, point.vars);
}

bool Emitter::varies(const Point& point, const Expr& e) const {
  return std::ranges::any_of(e.vars(), [&](const Var& var) {
    return var.is(VarKind::Step, 0) || (var.kind == VarKind::Value && point.values[var.id].lanes > 1);
  });
}

Vec Emitter::scalar(const Expr& e) { return compute({}, e, DType::I64); }

Vec Emitter::index(Point& point, const Expr& index, DType dtype) {
  const Expr e = in_steps(point, index);
  return cast(compute(point, e, varies(point, e) ? index_type(e) : DType::I64), dtype);
}

// LLVM would not take a division by a size out of its loop, as it might be by zero.
Vec Emitter::size(const Expr& e) {
  if (const auto known = sizes_.find(e); known != sizes_.end()) return known->second;
  const Vec value = function_.at_entry([&] {
    if (e.kind() != ExprKind::Var) return expand({}, e, DType::I64);
    return function_.load(function_.buffer(static_cast<int>(pointers_.size()), DType::I64, true) + e.var().id, 1);
  });
  return sizes_.emplace(e, value).first->second;
}

// The value modulo the width of `dtype`. Sums and products may wrap on the way, as the result is the same.
Vec Emitter::compute(const Point& point, const Expr& e, DType dtype) {
  if (e.is_constant()) return function_.constant(Scalar::of_int(dtype, e.value()));
  if (dtype != DType::I64 && !varies(point, e)) return cast(compute(point, e, DType::I64), dtype);
  return e.is_size() ? size(e) : expand(point, e, dtype);
}

Vec Emitter::expand(const Point& point, const Expr& e, DType dtype) {
  const auto number = [&](int64_t value) { return compute(point, value, dtype); };
  switch (e.kind()) {
    case ExprKind::Constant:
    case ExprKind::Var: {
      const Var& var = e.var();
      if (var.kind == VarKind::Value) return cast(point.values[var.id], dtype);
      ensure(var.kind == VarKind::Step, "an index is emitted in sizes, steps and values");
      return var.id == 0 ? function_.ramp(dtype, point.lanes) : steps_[var.id];
    }
    case ExprKind::Sum: {
      // Outer loops come first in a sum and vectors are added last, so that invariant parts can be hoisted.
      Vec sum;
      for (const bool vector : {false, true}) {
        for (const Term& term : e.terms()) {
          if (varies(point, term.factor) != vector) continue;
          Vec part = compute(point, term.factor, dtype);
          if (term.coefficient != 1) part = part * number(term.coefficient);
          sum = sum ? sum + part : part;
        }
        if (!vector && e.offset() != 0) sum = sum ? sum + number(e.offset()) : number(e.offset());
      }
      return sum;
    }
    case ExprKind::Product: {
      Vec product = compute(point, e.operands()[0], dtype);
      for (const Expr& factor : e.operands().subspan(1)) product = product * compute(point, factor, dtype);
      return product;
    }
    case ExprKind::FloorDiv:
    case ExprKind::Mod: return cast(divide(point, e), dtype);
    case ExprKind::Min:
    case ExprKind::Max: break;
  }
  const Expr& a = e.operands()[0];
  const Expr& b = e.operands()[1];
  const DType exact = varies(point, e) ? promote(index_type(a), index_type(b)) : DType::I64;
  const Vec left = compute(point, a, exact);
  const Vec right = compute(point, b, exact);
  return cast(e.kind() == ExprKind::Min ? min(left, right) : max(left, right), dtype);
}

// Unsigned division floors a dividend that is never negative. A multiple of the divisor lifts it that far; where sizes
// leave no useful bound, a negative one is complemented instead.
Vec Emitter::divide(const Point& point, const Expr& e) {
  const Expr& divisor = e.operands()[1];
  if (!divisor.is_constant() || e.operands()[0].range().lo < (depends_on_sizes(e) ? 0 : kLowestLifted)) {
    const DType exact = varies(point, e) ? promote(index_type(e.operands()[0]), index_type(divisor)) : DType::I64;
    const Vec a = compute(point, e.operands()[0], exact);
    const Vec b = compute(point, max(divisor, 1), exact);  // Only an empty tensor divides by zero.
    const Vec sign = e.operands()[0].range().lo < 0 ? select(a < 0, like(a, -1), like(a, 0)) : like(a, 0);
    const Vec quotient = unsigned_div(a ^ sign, b) ^ sign;
    return e.kind() == ExprKind::Mod ? a - quotient * b : quotient;
  }
  const int64_t lift = ceil_div(std::max<int64_t>(-e.operands()[0].range().lo, 0), divisor.value()).value();
  const Expr dividend = e.operands()[0] + divisor * lift;
  const DType exact = varies(point, e) ? promote(index_type(dividend), index_type(divisor)) : DType::I64;
  const Vec a = compute(point, dividend, exact);
  const Vec b = compute(point, divisor, exact);
  return e.kind() == ExprKind::Mod ? unsigned_rem(a, b) : unsigned_div(a, b) - compute(point, lift, exact);
}

}  // namespace spotweld::cpu
