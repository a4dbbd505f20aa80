// Arithmetic on expressions. Every constructor returns a simplified form.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "index/node.h"
#include "support/error.h"

namespace spotweld {
namespace {

int64_t checked(__int128 value) {
  const auto narrow = static_cast<int64_t>(value);
  if (narrow != value) fail(ErrorKind::Unsupported, "an index does not fit in 64 bits");
  return narrow;
}
int64_t plus(int64_t a, int64_t b) { return checked(static_cast<__int128>(a) + b); }
int64_t times(int64_t a, int64_t b) { return checked(static_cast<__int128>(a) * b); }

// A sum under construction.
struct Accumulator {
  std::vector<Term> terms;
  int64_t offset = 0;

  Accumulator& add(const Expr& e, int64_t scale = 1) {
    for (const Term& term : e.terms()) terms.push_back({term.factor, times(term.coefficient, scale)});
    offset = plus(offset, times(e.offset(), scale));
    return *this;
  }
  Expr finish() { return sum_of(std::move(terms), offset); }
};

// The constant k of x//k or x%k, or 0.
int64_t divisor_of(const Expr& e, ExprKind kind) {
  return e.kind() == kind && e.operands()[1].is_constant() ? e.operands()[1].value() : 0;
}

// Undoes a reshape: k*(x//k) + x%k is x, and k*(x//k%m) + x%k is x%(k*m).
std::optional<Expr> join_digits(const std::vector<Term>& terms, int64_t offset) {
  for (const Term& low : terms) {
    const int64_t k = divisor_of(low.factor, ExprKind::Mod);
    int64_t weight = 0;
    if (k == 0 || __builtin_mul_overflow(low.coefficient, k, &weight)) continue;
    const Expr& x = low.factor.operands()[0];
    const Expr quotient = floor_div(x, k);
    const auto present = [&](const Expr& high) {
      return !high.is_constant() && std::ranges::all_of(high.terms(), [&](const Term& term) {
        return std::ranges::count(terms, Term{term.factor, times(term.coefficient, weight)}) != 0;
      });
    };
    const auto replaced = [&](const Expr& high, const Expr& whole) {
      return Accumulator{terms, offset}
          .add(low.factor, -low.coefficient)
          .add(high, -weight)
          .add(whole, low.coefficient)
          .finish();
    };
    if (present(quotient)) return replaced(quotient, x);
    for (const Term& other : terms) {
      const int64_t m = divisor_of(other.factor, ExprKind::Mod);
      if (m != 0 && other.coefficient == weight && mod(quotient, m) == other.factor) {
        const Expr whole = mod(x, times(k, m));
        if (whole.complexity() < low.factor.complexity() + other.factor.complexity()) {
          return replaced(other.factor, whole);
        }
      }
    }
  }
  return std::nullopt;
}

// A dividend as scale*high + low, with 0 <= low < scale.
struct Digits {
  int64_t scale;
  Expr high;
  Expr low;
};

// Finds digits whose scale divides k. The low one then cannot affect a quotient by k, and passes through a modulo.
std::optional<Digits> split_digits(const Expr& dividend, int64_t k) {
  std::vector<Term> terms = dividend.terms();
  std::ranges::sort(terms, std::greater(), [](const Term& term) { return std::abs(term.coefficient); });
  int64_t scale = k;
  for (const Term& widest : terms) {
    scale = std::gcd(scale, widest.coefficient);
    if (scale == 1) break;
    Accumulator high;
    Accumulator rest{{}, dividend.offset()};
    for (const Term& term : terms) {
      if (term.coefficient % scale == 0) {
        high.add(term.factor, term.coefficient / scale);
      } else {
        rest.add(term.factor, term.coefficient);
      }
    }
    const Expr low = rest.finish();
    const int64_t carry = floor_quotient(low.range().lo, scale);
    if (carry == floor_quotient(low.range().hi, scale)) {
      return Digits{scale, high.add(carry).finish(), low - times(carry, scale)};
    }
  }
  return std::nullopt;
}

// A dividend as k*whole + rest, where the rest has no term that k divides.
std::pair<Expr, Expr> split_multiples(const Expr& dividend, int64_t k) {
  Accumulator whole{{}, floor_quotient(dividend.offset(), k)};
  Accumulator rest{{}, dividend.offset() % k + (dividend.offset() % k < 0 ? k : 0)};
  for (const Term& term : dividend.terms()) {
    const bool multiple = term.coefficient % k == 0;
    (multiple ? whole : rest).add(term.factor, multiple ? term.coefficient / k : term.coefficient);
  }
  return {whole.finish(), rest.finish()};
}

Expr binary(ExprKind kind, const Expr& a, const Expr& b) { return intern({.kind = kind, .operands = {a, b}}); }

Expr commutative(ExprKind kind, const Expr& a, const Expr& b) {
  return precedes(a, b) ? binary(kind, a, b) : binary(kind, b, a);
}

Expr product_of(const Expr& a, const Expr& b) {
  std::vector<Expr> factors;
  for (const Expr& side : {a, b}) {
    if (side.kind() == ExprKind::Product) {
      factors.insert(factors.end(), side.operands().begin(), side.operands().end());
    } else {
      factors.push_back(side);
    }
  }
  std::ranges::sort(factors, precedes);
  return intern({.kind = ExprKind::Product, .operands = std::move(factors)});
}

void check_divisor(const Expr& divisor) { ensure(divisor.range().hi > 0, "an index is divided by a positive number"); }

}  // namespace

Expr sum_of(std::vector<Term> terms, int64_t offset) {
  std::ranges::sort(terms, precedes, &Term::factor);
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (!merged.empty() && merged.back().factor == term.factor) {
      merged.back().coefficient = plus(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (merged.empty()) return offset;
  if (merged.size() == 1 && merged[0].coefficient == 1 && offset == 0) return merged[0].factor;
  if (merged.size() > 1) {
    if (auto joined = join_digits(merged, offset)) return *joined;
    if (auto joined = join_sized_digits(merged, offset)) return *joined;
  }
  return intern({.kind = ExprKind::Sum, .terms = std::move(merged), .offset = offset});
}

Expr operator+(const Expr& a, const Expr& b) {
  if (a == 0 || b == 0) return a == 0 ? b : a;
  return Accumulator().add(a).add(b).finish();
}

Expr operator-(const Expr& a, const Expr& b) { return Accumulator().add(a).add(b, -1).finish(); }
Expr operator-(const Expr& a) { return Accumulator().add(a, -1).finish(); }

Expr operator*(const Expr& a, const Expr& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  Accumulator product;
  product.add(a, b.offset());
  for (const Term& right : b.terms()) {
    product.add(right.factor, times(right.coefficient, a.offset()));
    for (const Term& left : a.terms()) {
      product.add(product_of(left.factor, right.factor), times(left.coefficient, right.coefficient));
    }
  }
  return product.finish();
}

Expr floor_div(const Expr& a, const Expr& b) {
  check_divisor(b);
  if (!b.is_constant())
    return b.is_size() ? divide_by_size(ExprKind::FloorDiv, a, b) : binary(ExprKind::FloorDiv, a, b);
  const int64_t k = b.value();
  if (k == 1) return a;
  const auto [whole, rest] = split_multiples(a, k);
  if (const auto digits = split_digits(rest, k)) return whole + floor_div(digits->high, k / digits->scale);
  if (const std::vector<Term> terms = rest.terms(); terms.size() == 1 && terms[0].coefficient == 1) {
    const Expr& inner = terms[0].factor;
    const std::span<const Expr> in = inner.operands();
    if (inner.kind() == ExprKind::FloorDiv) return whole + floor_div(in[0] + in[1] * rest.offset(), in[1] * k);
    if (inner.kind() == ExprKind::Mod && rest.offset() == 0) {
      if (const auto digit = exact_quotient(in[1], k)) return whole + mod(floor_div(in[0], k), *digit);
    }
  }
  return whole + binary(ExprKind::FloorDiv, rest, k);
}

Expr ceil_div(const Expr& a, const Expr& b) { return floor_div(a + b - 1, b); }

Expr mod(const Expr& a, const Expr& b) {
  check_divisor(b);
  if (!b.is_constant()) return b.is_size() ? divide_by_size(ExprKind::Mod, a, b) : binary(ExprKind::Mod, a, b);
  const int64_t k = b.value();
  const Expr rest = split_multiples(a, k).second;
  const int64_t wraps = floor_quotient(rest.range().lo, k);
  if (wraps == floor_quotient(rest.range().hi, k)) return rest - times(wraps, k);
  for (const Term& term : rest.terms()) {
    // An inner modulo that removes only multiples of k changes nothing.
    if (term.factor.kind() == ExprKind::Mod && exact_quotient(term.factor.operands()[1], k)) {
      return mod(rest + (term.factor.operands()[0] - term.factor) * term.coefficient, k);
    }
  }
  if (const auto digits = split_digits(rest, k)) {
    return mod(digits->high, k / digits->scale) * digits->scale + digits->low;
  }
  return binary(ExprKind::Mod, rest, k);
}

Expr min(const Expr& a, const Expr& b) {
  const Range difference = (a - b).range();
  if (difference.hi <= 0 || always_at_most(a, b)) return a;
  return difference.lo >= 0 || always_at_most(b, a) ? b : commutative(ExprKind::Min, a, b);
}

Expr max(const Expr& a, const Expr& b) {
  const Range difference = (a - b).range();
  if (difference.lo >= 0 || always_at_most(b, a)) return a;
  return difference.hi <= 0 || always_at_most(a, b) ? b : commutative(ExprKind::Max, a, b);
}

}  // namespace spotweld
