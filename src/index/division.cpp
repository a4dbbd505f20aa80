// Quotients and remainders by sizes, which is how a reshape such as [s0*s1, 8] to [s0, s1, 8] reads its source.
#include <algorithm>
#include <numeric>

#include "index/node.h"

namespace spotweld {
namespace {

// The proper factors of `divisor` that may separate the digits of `dividend`.
std::vector<Expr> scales_of(const Expr& dividend, const Expr& divisor) {
  int64_t content = divisor.offset();
  for (const Term& term : divisor.terms()) content = std::gcd(content, term.coefficient);
  std::vector<Expr> scales;
  for (const Term& term : dividend.terms()) scales.emplace_back(std::gcd(content, term.coefficient));
  for (const Var& var : dividend.vars()) {
    if (var.limit) scales.emplace_back(var.limit);
    if (var.kind == VarKind::Size && var.range.lo >= 0) scales.emplace_back(var);
  }
  std::erase_if(scales,
                [&](const Expr& scale) { return scale == 1 || scale == divisor || !exact_quotient(divisor, scale); });
  return scales;
}

// a = quotient*b + remainder with 0 <= remainder < b, if the terms of `a` show it.
std::optional<Division> evident_division(const Expr& a, const Expr& b) {
  if (always_within(a, b)) return Division{0, a};
  const Division division = divide_terms(a, b);
  if (division.quotient == 0) return std::nullopt;
  if (division.remainder == 0 || always_within(division.remainder, b)) return division;
  const Expr lifted = division.remainder + b;
  return always_within(lifted, b) ? std::optional(Division{division.quotient - 1, lifted}) : std::nullopt;
}

bool is_division(const Expr& atom) { return atom.kind() == ExprKind::FloorDiv || atom.kind() == ExprKind::Mod; }

}  // namespace

Expr divide_by_size(ExprKind kind, const Expr& a, const Expr& b) {
  const bool modulo = kind == ExprKind::Mod;
  if (const auto division = evident_division(a, b)) return modulo ? division->remainder : division->quotient;
  // Taking out multiples of a sum would only lengthen the rest.
  const auto [whole, rest] = b.terms().size() == 1 && b.offset() == 0 ? divide_terms(a, b) : Division{0, a};
  for (const Expr& scale : scales_of(rest, b)) {
    const std::optional<Division> digits = evident_division(rest, scale);
    if (!digits || digits->quotient.is_constant()) continue;
    const Expr radix = exact_quotient(b, scale).value();
    return modulo ? mod(digits->quotient, radix) * scale + digits->remainder
                  : whole + floor_div(digits->quotient, radix);
  }
  const std::span<const Expr> in = rest.operands();
  if (rest.kind() == ExprKind::FloorDiv && !modulo) return whole + floor_div(in[0], in[1] * b);
  if (const auto digit = rest.kind() == ExprKind::Mod ? exact_quotient(in[1], b) : std::nullopt) {
    return modulo ? mod(in[0], b) : whole + mod(floor_div(in[0], b), *digit);
  }
  return (modulo ? 0 : whole) + intern({.kind = kind, .operands = {rest, b}});
}

// w*k*(x//k) + w*(x%k) is w*x, and w*k*(x//k%m) + w*(x%k) is w*(x%(k*m)), where sizes are in w, k or m.
std::optional<Expr> join_sized_digits(const std::vector<Term>& terms, int64_t offset) {
  const auto sized = [](const Term& term) { return term.factor.uses(VarKind::Size); };
  const auto divides = [](const Term& term) { return std::ranges::any_of(atoms_of(term.factor), is_division); };
  if (std::ranges::none_of(terms, sized) || std::ranges::count_if(terms, divides) < 2) return std::nullopt;
  std::vector<Expr> remainders;
  for (const Term& term : terms) {
    std::ranges::copy_if(atoms_of(term.factor), std::back_inserter(remainders),
                         [](const Expr& atom) { return atom.kind() == ExprKind::Mod; });
  }
  for (const Term& low : terms) {
    for (const Expr& atom : atoms_of(low.factor)) {
      if (atom.kind() != ExprKind::Mod) continue;
      const Expr weight = exact_quotient(low.factor, atom).value() * low.coefficient;
      if (!weight.is_size()) continue;
      const Expr& x = atom.operands()[0];
      const Expr& k = atom.operands()[1];
      const auto joined = [&](const Expr& high, const Expr& whole) -> std::optional<Expr> {
        const Expr scaled = high * k * weight;
        std::vector<Term> rest = terms;
        std::erase(rest, low);
        const auto removed = [&](const Term& term) { return std::erase(rest, term) != 0; };
        if (scaled.is_constant() || !std::ranges::all_of(scaled.terms(), removed)) return std::nullopt;
        return sum_of(std::move(rest), offset) - scaled.offset() + whole * weight;
      };
      const Expr quotient = floor_div(x, k);
      if (auto sum = joined(quotient, x)) return sum;
      for (const Expr& high : remainders) {
        if (high == atom || high.operands()[0] != quotient) continue;
        const Expr whole = mod(x, k * high.operands()[1]);
        if (whole.complexity() >= atom.complexity() + high.complexity()) continue;
        if (auto sum = joined(high, whole)) return sum;
      }
    }
  }
  return std::nullopt;
}

}  // namespace spotweld
