// Walks over expressions: substitution, evaluation and linear coefficients.
#include <algorithm>
#include <unordered_map>

#include "index/node.h"
#include "support/error.h"

namespace spotweld {
namespace {

class Substituter {
 public:
  explicit Substituter(const Substitution& replacement) : replacement_(replacement) {}

  Expr apply(const Expr& e) {
    if (e.is_constant()) return e;
    if (e.kind() == ExprKind::Var) return replacement_(e.var()).value_or(e);
    if (e.kind() == ExprKind::Sum) return rebuild(e);
    // Shared subexpressions are rebuilt once, or a chain of reshapes would take exponential time.
    if (const auto known = done_.find(e); known != done_.end()) return known->second;
    return done_.emplace(e, rebuild(e)).first->second;
  }

 private:
  Expr rebuild(const Expr& e) {
    const auto operand = [&](int n) { return apply(e.operands()[n]); };
    switch (e.kind()) {
      case ExprKind::Constant:
      case ExprKind::Var: return apply(e);
      case ExprKind::Sum: {
        Expr sum = e.offset();
        for (const Term& term : e.terms()) sum = sum + apply(term.factor) * term.coefficient;
        return sum;
      }
      case ExprKind::Product: {
        Expr product = 1;
        for (const Expr& factor : e.operands()) product = product * apply(factor);
        return product;
      }
      case ExprKind::FloorDiv: return floor_div(operand(0), operand(1));
      case ExprKind::Mod: return mod(operand(0), operand(1));
      case ExprKind::Min: return min(operand(0), operand(1));
      case ExprKind::Max: break;
    }
    return max(operand(0), operand(1));
  }

  const Substitution& replacement_;
  std::unordered_map<Expr, Expr> done_;
};

// A smaller example would tune for a corner: code for large sizes does well on small ones, but not the other way round.
constexpr int64_t kLeastEstimatedSize = 16;
constexpr int64_t kLargestEstimate = int64_t{1} << 36;  // Leaves room to multiply it.

using Wide = __int128;

int64_t narrow(Wide value) {
  const auto narrowed = static_cast<int64_t>(value);
  if (narrowed != value) fail(ErrorKind::Runtime, "the sizes are too large: a product of them overflows 64 bits");
  return narrowed;
}

}  // namespace

Expr substitute(const Expr& e, const Substitution& replacement) { return Substituter(replacement).apply(e); }

Expr substitute(const Expr& e, VarKind kind, std::span<const Expr> values) {
  if (!e.uses(kind)) return e;
  return substitute(e, [&](const Var& var) -> std::optional<Expr> {
    if (var.kind != kind) return std::nullopt;
    ensure(static_cast<size_t>(var.id) < values.size(), "every variable of an index has a value");
    return values[var.id];
  });
}

std::vector<Expr> substitute(std::span<const Expr> list, VarKind kind, std::span<const Expr> values) {
  std::vector<Expr> results;
  for (const Expr& e : list) results.push_back(substitute(e, kind, values));
  return results;
}

int64_t evaluate(const Expr& e, const std::function<int64_t(const Var&)>& value_of) {
  return substitute(e, [&](const Var& var) { return Expr(value_of(var)); }).value();
}

int64_t evaluate(const Expr& e, std::span<const int64_t> sizes) {
  const auto operand = [&](int n) { return evaluate(e.operands()[n], sizes); };
  switch (e.kind()) {
    case ExprKind::Constant: return e.constant_;
    case ExprKind::Var: {
      const Var& var = e.node_->var;
      ensure(var.kind == VarKind::Size && static_cast<size_t>(var.id) < sizes.size(), "every size has a value");
      return sizes[var.id];
    }
    case ExprKind::Sum: {
      int64_t sum = e.node_->offset;
      for (const Term& term : e.node_->terms) sum = narrow(sum + Wide{term.coefficient} * evaluate(term.factor, sizes));
      return sum;
    }
    case ExprKind::Product: {
      int64_t product = 1;
      for (const Expr& factor : e.operands()) product = narrow(Wide{product} * evaluate(factor, sizes));
      return product;
    }
    case ExprKind::FloorDiv:
    case ExprKind::Mod: {
      const int64_t a = operand(0);
      const int64_t b = operand(1);
      if (b <= 0) return 0;
      return e.kind() == ExprKind::FloorDiv ? floor_quotient(a, b) : a % b + (a % b < 0 ? b : 0);
    }
    case ExprKind::Min: return std::min(operand(0), operand(1));
    case ExprKind::Max: break;
  }
  return std::max(operand(0), operand(1));
}

int64_t estimate(const Expr& e) {
  if (e.is_constant()) return e.value();
  std::vector<int64_t> examples(e.vars().back().id + 1);
  for (const Var& var : e.vars()) {
    examples.at(var.id) = std::clamp(std::max(var.example, kLeastEstimatedSize), var.range.lo, var.range.hi);
  }
  try {
    return std::clamp(evaluate(e, examples), -kLargestEstimate, kLargestEstimate);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Runtime) throw;
    return kLargestEstimate;
  }
}

std::optional<int64_t> coefficient(const Expr& e, VarKind kind, int id) {
  int64_t found = 0;
  for (const Term& term : e.terms()) {
    if (!term.factor.uses(kind, id)) continue;
    if (term.factor.kind() != ExprKind::Var) return std::nullopt;
    found += term.coefficient;
  }
  return found;
}

}  // namespace spotweld
