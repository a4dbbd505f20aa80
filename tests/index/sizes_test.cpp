// Expressions whose bounds and divisors are sizes.
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "index/parse.h"
#include "index/shape.h"
#include "support/error.h"

namespace spotweld {
namespace {

Expr size(int id) { return Expr(Var{VarKind::Size, id, {1, 1 << 30}}); }

// i0 < s0, i1 < s1, i2 < s0*s1, i3 < 4 and i4 < s1 + 1.
Shape extents() { return {size(0), size(1), size(0) * size(1), 4, size(1) + 1}; }

Expr parsed(std::string_view text) {
  Scanner in(text);
  return parse_expr(in, [](VarKind kind, int id) {
    return kind == VarKind::Size ? size(id) : Expr::counter(kind, id, extents().at(id));
  });
}

TEST(Sizes, SimplifyDivisionsAsConstantsDo) {
  for (const auto& [text, simple] : std::vector<std::pair<std::string, std::string>>{
           {"(s1*i0 + i1)//s1", "i0"},
           {"(s1*i0 + i1)%s1", "i1"},
           {"(s1*i0 + s1 - 1 - i1)//s1", "i0"},
           {"((s1 + 1)*i0 + i4)%(s1 + 1)", "i4"},
           {"(4*i2 + i3)//(4*s1)", "i2//s1"},
           {"(s1*i0 + i1)//(2*s1)", "i0//2"},
           {"i2//s1%s0", "i2//s1"},
           {"s1*(i2//s1) + i2%s1", "i2"},
           {"s0*s1*(i2//s1) + s0*(i2%s1)", "s0*i2"},
           {"min(i1, s1 - 1) + max(s0*s1, s1)", "i1 + s0*s1"},
       }) {
    EXPECT_EQ(parsed(text), parsed(simple)) << text << " gives " << to_string(parsed(text));
  }
  const Shape shape = {size(0), size(1), 2, 2};
  EXPECT_EQ(linearize(delinearize(parsed("4*i2 + i3"), shape), shape), parsed("4*i2 + i3"));
}

TEST(Sizes, GiveSlopesAndBounds) {
  EXPECT_EQ(slope(parsed("2*s1*i0 + i0 + i1//2"), VarKind::Loop, 0), parsed("2*s1 + 1"));
  EXPECT_EQ(slope(parsed("i0*i1"), VarKind::Loop, 0), std::nullopt);
  EXPECT_EQ(greatest(parsed("s1*i0 + i1")), parsed("s0*s1 - 1"));
  const Expr tail = parsed("s1 - max(s1 - 8, 0)");  // Its range, found term by term, has negative numbers.
  EXPECT_EQ(greatest(floor_div(tail, 3) * parsed("i0")), floor_div(tail, 3) * (size(0) - 1));
  EXPECT_TRUE(always_at_most(parsed("16*(s0//16)"), size(0)));
  EXPECT_FALSE(always_at_most(size(0), size(1)));
  EXPECT_THROW(evaluate(parsed("s0*s0*s1"), std::array<int64_t, 2>{1 << 30, 1 << 30}), Error);
}

// Proofs put the largest sizes into polynomials, whose ranges then pass 64 bits.
TEST(Sizes, BoundsThatOverflowProveNothing) {
  const auto large = [](int id, int64_t least) { return Expr(Var{VarKind::Size, id, {least, INT32_MAX}}); };
  const Expr rows = large(0, 2);
  const Expr parts = large(2, 2);
  const Expr part = floor_div(rows * large(1, 4), parts);
  EXPECT_FALSE(always_at_most(rows * floor_div(part * parts, rows), part));

  const Expr huge = rows * rows * (int64_t{1} << 62);
  EXPECT_FALSE(huge.is_constant());
  EXPECT_LT((huge - parts * parts * parts).range().lo, 0);
}

// A formula, and its value at a point (the two sizes, then the counters), computed without the simplifier.
using Point = std::array<int64_t, 7>;
struct Formula {
  Expr expr;
  std::function<int64_t(const Point&)> at;
};

template <class Combine>
Formula combined(const Expr& expr, const Formula& a, const Formula& b, Combine combine) {
  return {expr, [=](const Point& point) { return combine(a.at(point), b.at(point)); }};
}

Formula literal(std::string_view text) {
  const Expr expr = parsed(text);
  return {expr, [expr](const Point& point) {
            return evaluate(expr,
                            [&](const Var& var) { return point.at(var.id + (var.kind == VarKind::Size ? 0 : 2)); });
          }};
}

Formula random_formula(std::mt19937& random, int depth) {
  const auto any_of = [&](const auto& list) { return literal(list.at(random() % list.size())); };
  if (depth == 0) {
    return any_of(std::array{"i0", "i1", "i2", "i3", "i4", "s0", "s1", "-1", "s1*i0 + i1", "4*i2 + i3", "s1 - 1 - i1",
                             "s1*i0 + i0 + i4"});
  }
  const Formula a = random_formula(random, depth - 1);
  const Formula b = random_formula(random, static_cast<int>(random() % depth));
  const Formula k = any_of(std::array{"2", "4", "s0", "s1", "s1", "4*s1", "s0*s1", "s1 + 1"});
  const auto rem = [](int64_t x, int64_t m) { return (x % m + m) % m; };
  const Formula quotient =
      combined(floor_div(a.expr, k.expr), a, k, [=](int64_t x, int64_t m) { return (x - rem(x, m)) / m; });
  const Formula remainder = combined(mod(a.expr, k.expr), a, k, rem);
  const auto sum = [](const Formula& x, const Formula& y) { return combined(x.expr + y.expr, x, y, std::plus()); };
  const auto scaled = [&](const Formula& x) { return combined(x.expr * k.expr, x, k, std::multiplies()); };
  switch (random() % 9) {
    case 0: return combined(min(a.expr, b.expr), a, b, [](int64_t x, int64_t y) { return std::min(x, y); });
    case 1: return combined(max(a.expr, b.expr), a, b, [](int64_t x, int64_t y) { return std::max(x, y); });
    case 2: return combined(a.expr - b.expr, a, b, std::minus());
    case 3: return sum(scaled(a), b);
    case 4: return sum(sum(scaled(quotient), b), remainder);
    case 5:
    case 6: return quotient;
    default: return remainder;
  }
}

TEST(Sizes, SimplifyingKeepsEveryValueAndProofsHold) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): repeatable
  for (int trial = 0; trial < 400; ++trial) {
    const Formula a = random_formula(random, 1 + trial % 3);
    const Formula b = random_formula(random, trial % 2);
    const bool ordered = always_at_most(a.expr, b.expr);
    const Expr bound = greatest(a.expr);
    for (int sample = 0; sample < 12; ++sample) {
      Point point = {1 + static_cast<int64_t>(random() % 4), 1 + static_cast<int64_t>(random() % 5)};
      const std::span sizes = std::span(point).first(2);
      for (size_t k = 0; k < 5; ++k) point.at(2 + k) = static_cast<int64_t>(random() % evaluate(extents()[k], sizes));
      const auto at = [&](const Var& var) { return point.at(var.id + (var.kind == VarKind::Size ? 0 : 2)); };
      ASSERT_EQ(evaluate(a.expr, at), a.at(point)) << to_string(a.expr);
      ASSERT_LE(a.at(point), evaluate(bound, sizes)) << to_string(a.expr);
      ASSERT_TRUE(!ordered || a.at(point) <= b.at(point)) << to_string(a.expr) << " <= " << to_string(b.expr);
    }
  }
}

}  // namespace
}  // namespace spotweld
