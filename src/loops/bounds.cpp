#include "loops/bounds.h"

#include <algorithm>

namespace spotweld::loops {
namespace {

// Operands within this magnitude cannot overflow 64 bits in one operation.
constexpr int64_t kSafeMagnitude = int64_t{1} << 31;

std::optional<Range> arith_bounds(Arith arith, const Instr& instr, const Body& body) {
  const Instr& last = body[instr.operands.back()];
  if (is_float(last.dtype)) return std::nullopt;
  const Range a = body[instr.operands[arith == Arith::Select ? 1 : 0]].bounds;
  const Range b = last.bounds;
  const bool safe = a.within(-kSafeMagnitude, kSafeMagnitude) && b.within(-kSafeMagnitude, kSafeMagnitude);
  if (arith == Arith::Cast) return a;
  if (arith == Arith::Select) return Range{std::min(a.lo, b.lo), std::max(a.hi, b.hi)};
  if (arith == Arith::Min) return Range{std::min(a.lo, b.lo), std::min(a.hi, b.hi)};
  if (arith == Arith::Max) return Range{std::max(a.lo, b.lo), std::max(a.hi, b.hi)};
  if (arith == Arith::And && b.lo >= 0) return Range{0, b.hi};
  if (arith == Arith::Add && safe) return Range{a.lo + b.lo, a.hi + b.hi};
  if (arith == Arith::Sub && safe) return Range{a.lo - b.hi, a.hi - b.lo};
  if (arith == Arith::Mul && safe) {
    const auto [lo, hi] = std::minmax({a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi});
    return Range{lo, hi};
  }
  return std::nullopt;
}

std::optional<Range> derived_bounds(const Instr& instr, const Body& body) {
  if (const auto* constant = instr.as<ins::Constant>())
    return Range{constant->value.as_int(), constant->value.as_int()};
  if (instr.is<ins::Index>()) return instr.index.range();
  if (instr.is<ins::Indirect>()) return Range{0, instr.index.range().hi - 1};
  if (instr.is<ins::Check>()) return body[instr.operands[0]].bounds;
  if (const auto* search = instr.as<ins::Search>()) return Range{0, search->length.range().hi};
  if (const auto* apply = instr.as<ins::Apply>()) return arith_bounds(apply->arith, instr, body);
  return std::nullopt;
}

}  // namespace

Range bounds_of(const Instr& instr, const Body& body) {
  if (is_float(instr.dtype)) return {};
  const Range any{Scalar::lowest(instr.dtype).as_int(), Scalar::highest(instr.dtype).as_int()};
  const std::optional<Range> derived = derived_bounds(instr, body);
  return derived && derived->within(any.lo, any.hi) ? *derived : any;  // Otherwise the value may have wrapped.
}

}  // namespace spotweld::loops
