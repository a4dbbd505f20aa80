#include "loops/footprint.h"

#include <algorithm>

namespace spotweld::loops {
namespace {

Range range_over(const Expr& e, const Box& box) {
  if (!e.uses(VarKind::Loop) || e.uses(VarKind::Value)) return e.range();
  switch (e.kind()) {
    case ExprKind::Var: return box[e.var().id];
    case ExprKind::Sum: {
      Range sum{e.offset(), e.offset()};
      for (const auto& [factor, coefficient] : e.terms()) {
        const Range part = range_over(factor, box);
        sum.lo += coefficient * (coefficient > 0 ? part.lo : part.hi);
        sum.hi += coefficient * (coefficient > 0 ? part.hi : part.lo);
      }
      return sum;
    }
    case ExprKind::FloorDiv:
    case ExprKind::Mod: {
      const Expr& divisor = e.operands()[1];
      if (!divisor.is_constant()) break;
      const Range a = range_over(e.operands()[0], box);
      const Range quotient{floor_div(a.lo, divisor).value(), floor_div(a.hi, divisor).value()};
      if (e.kind() == ExprKind::FloorDiv) return quotient;
      if (quotient.lo != quotient.hi) break;
      return {mod(a.lo, divisor).value(), mod(a.hi, divisor).value()};
    }
    case ExprKind::Min:
    case ExprKind::Max: {
      const Range a = range_over(e.operands()[0], box);
      const Range b = range_over(e.operands()[1], box);
      if (e.kind() == ExprKind::Min) return {std::min(a.lo, b.lo), std::min(a.hi, b.hi)};
      return {std::max(a.lo, b.lo), std::max(a.hi, b.hi)};
    }
    case ExprKind::Constant:
    case ExprKind::Product: break;
  }
  return e.range();
}

}  // namespace

Box whole_domain(const Kernel& kernel) {
  Box box;
  for (const Expr& extent : kernel.extents) box.push_back({0, extent.value() - 1});
  return box;
}

Footprint::Footprint(const Body& body, Id mask, Expr index) : index_(std::move(index)) {
  if (mask != kNoMask) add_limits(body, mask);
}

void Footprint::add_limits(const Body& body, Id mask) {
  const Instr& condition = body[mask];
  if (condition.kind == ins::Kind(ins::Apply{Arith::And})) {
    for (const Id operand : condition.operands) add_limits(body, operand);
  }
  const Expr& margin = condition.index;
  if (!condition.is<ins::Holds>() || margin.vars().size() != 1 || !margin.uses(VarKind::Loop)) return;
  const Var& var = margin.vars()[0];
  const int64_t slope = coefficient(margin, VarKind::Loop, var.id).value_or(0);
  if (slope > 0) limits_.push_back({var.id, {ceil_div(-margin.offset(), slope).value(), var.range.hi}});
  if (slope < 0) limits_.push_back({var.id, {var.range.lo, floor_div(margin.offset(), -slope).value()}});
}

std::optional<Range> Footprint::over(Box box) const {
  for (const auto& [var, range] : limits_) {
    box[var] = {std::max(box[var].lo, range.lo), std::min(box[var].hi, range.hi)};
    if (box[var].lo > box[var].hi) return std::nullopt;
  }
  return range_over(index_, box);
}

}  // namespace spotweld::loops
