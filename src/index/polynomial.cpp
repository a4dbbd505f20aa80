// Expressions as polynomials in their atoms: variables, quotients, remainders, minima and maxima.
#include <algorithm>

#include "index/node.h"

namespace spotweld {
namespace {

constexpr int kMaxDivisionSteps = 16;  // Each removes a term of the dividend, of which there are few.

// term / divisor, if that leaves no fraction.
std::optional<Expr> divide_term(const Term& term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return std::nullopt;
  const std::span<const Expr> atoms = atoms_of(term.factor);
  std::vector<Expr> left(atoms.begin(), atoms.end());
  for (const Expr& atom : atoms_of(divisor.factor)) {
    const auto found = std::ranges::find(left, atom);
    if (found == left.end()) return std::nullopt;
    left.erase(found);
  }
  Expr quotient = term.coefficient / divisor.coefficient;
  for (const Expr& atom : left) quotient = quotient * atom;
  return quotient;
}

// The terms of `a` that `divisor` divides, each divided by it.
Expr divisible_part(const Expr& a, const Term& divisor) {
  Expr quotient = 0;
  for (const Term& term : a.terms()) quotient = quotient + divide_term(term, divisor).value_or(0);
  return quotient;
}

}  // namespace

std::span<const Expr> atoms_of(const Expr& factor) {
  return factor.kind() == ExprKind::Product ? factor.operands() : std::span(&factor, 1);
}

Division divide_terms(const Expr& a, const Expr& b) {
  if (b.is_constant()) {
    std::vector<Term> terms = a.terms();
    for (Term& term : terms) term.coefficient = term.coefficient % b.value() == 0 ? term.coefficient / b.value() : 0;
    const Expr quotient = sum_of(std::move(terms), a.offset() % b.value() == 0 ? a.offset() / b.value() : 0);
    return {quotient, a - quotient * b};
  }
  const std::vector<Term> terms = b.terms();
  const Term& leading =
      *std::ranges::max_element(terms, {}, [](const Term& term) { return atoms_of(term.factor).size(); });
  Division division{0, a};
  for (int step = 0; step < kMaxDivisionSteps; ++step) {
    const Expr part = divisible_part(division.remainder, leading);
    if (part == 0) break;
    division = {division.quotient + part, division.remainder - part * b};
  }
  return division;
}

std::optional<Expr> exact_quotient(const Expr& a, const Expr& b) {
  if (b == 0) return std::nullopt;
  if (a == b) return 1;
  const Division division = divide_terms(a, b);
  return division.remainder == 0 ? std::optional(division.quotient) : std::nullopt;
}

std::optional<Expr> slope(const Expr& e, VarKind kind, int id) {
  Expr found = 0;
  for (const Term& term : e.terms()) {
    if (!term.factor.uses(kind, id)) continue;
    Expr weight = term.coefficient;
    int occurrences = 0;
    for (const Expr& atom : atoms_of(term.factor)) {
      if (atom.kind() == ExprKind::Var && atom.uses(kind, id)) {
        ++occurrences;
      } else if (atom.is_size() && !atom.uses(kind, id)) {
        weight = weight * atom;
      } else {
        return std::nullopt;
      }
    }
    if (occurrences != 1) return std::nullopt;
    found = found + weight;
  }
  return found;
}

}  // namespace spotweld
