#include "index/expr.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "index/parse.h"
#include "index/shape.h"
#include "support/error.h"

namespace spotweld {
namespace {

constexpr std::array<int64_t, 3> kExtents = {12, 4, 6};

Expr variable(VarKind kind, int id) { return Expr::counter(kind, id, kExtents.at(id)); }
Expr parsed(std::string_view text) {
  Scanner in(text);
  return parse_expr(in, variable);
}
std::string simplified(std::string_view text) { return to_string(parsed(text)); }

TEST(Expr, CollectsLikeTerms) {
  EXPECT_EQ(simplified("i1 + 2*(i0 - 1) - i1 + i2*i0 - i0*i2"), "2*i0 - 2");
  EXPECT_EQ(parsed("(i0 + 1)*(i1 + 1)"), parsed("1 + i1 + i1*i0 + i0"));
}

TEST(Expr, UsesRangesToDropDivisions) {
  EXPECT_EQ(simplified("(4*i0 + i1)//4"), "i0");
  EXPECT_EQ(simplified("(4*i0 + i1)%4"), "i1");
  EXPECT_EQ(simplified("(4*i0 + i1)//8"), "i0//2");
  EXPECT_EQ(simplified("(4*i0 + i1)%8"), "4*(i0%2) + i1");
  EXPECT_EQ(simplified("(4*i0 + i2)//4"), "i0 + i2//4");
  EXPECT_EQ(simplified("(i1 - 4)//4"), "-1");
  EXPECT_EQ(simplified("min(i1, 3) + max(i0, i0 - 1)"), "i0 + i1");
}

TEST(Expr, JoinsTheDigitsOfAReshape) {
  EXPECT_EQ(simplified("5*(i0//5) + i0%5"), "i0");
  EXPECT_EQ(simplified("2*(i0//2%3) + i0%2"), "i0%6");
  const Shape shape = {2, 9, 16};
  const Expr position = parsed("24*i0 + 6*i1 + i2");
  EXPECT_EQ(linearize(delinearize(position, shape), shape), position);
}

TEST(Expr, FindsLinearCoefficients) {
  EXPECT_EQ(coefficient(parsed("3*i0 + i1//2"), VarKind::Loop, 0), 3);
  EXPECT_EQ(coefficient(parsed("3*i0 + i1//2"), VarKind::Loop, 1), std::nullopt);
  EXPECT_EQ(coefficient(parsed("3*i0 + i1//2"), VarKind::Loop, 2), 0);
}

TEST(Expr, RefusesBadTextAndOverflow) {
  for (const std::string text : {"", "i0 +", "i0//0", "min(i0)", "(i0", "99999999999999999999"}) {
    EXPECT_THROW(parsed(text), Error) << text;
  }
  EXPECT_THROW(parsed(std::string(100000, '(')), Error);
  EXPECT_THROW(parsed("4611686018427387904*i0*4"), Error);
}

// A random formula, as an expression and as its value at every point, computed without the simplifier.
struct Formula {
  Expr expr;
  std::vector<int64_t> values;
};

constexpr int64_t kPoints = kExtents[0] * kExtents[1] * kExtents[2];

int64_t coordinate(int64_t point, int id) {
  for (int k = 0; k < id; ++k) point /= kExtents.at(k);
  return point % kExtents.at(id);
}

Formula random_formula(std::mt19937& random, int depth) {
  const auto pick = [&](int64_t lo, int64_t hi) { return std::uniform_int_distribution(lo, hi)(random); };
  if (depth == 0) {
    const int id = static_cast<int>(pick(0, 2));
    const int64_t scale = std::array{1, 1, 2, 4, 6, 24, -1, -4}.at(pick(0, 7));
    const int64_t offset = pick(0, 1) * pick(-9, 9);
    Formula leaf{variable(VarKind::Loop, id) * scale + offset, {}};
    for (int64_t point = 0; point < kPoints; ++point) leaf.values.push_back(coordinate(point, id) * scale + offset);
    return leaf;
  }
  Formula a = random_formula(random, depth - 1);
  const Formula b = random_formula(random, static_cast<int>(pick(0, depth - 1)));
  const int64_t k = std::array{2, 3, 4, 6, 8, 12, 24}.at(pick(0, 6));
  const auto rem = [](int64_t x, int64_t m) { return (x % m + m) % m; };
  const auto apply = [&](const Expr& expr, auto value) {
    std::ranges::transform(a.values, b.values, a.values.begin(), value);
    return Formula{expr, a.values};
  };
  switch (pick(0, 9)) {
    case 0: return apply(min(a.expr, b.expr), [](int64_t x, int64_t y) { return std::min(x, y); });
    case 1: return apply(max(a.expr, b.expr), [](int64_t x, int64_t y) { return std::max(x, y); });
    case 2: return apply(mod(a.expr, 5) * b.expr, [&](int64_t x, int64_t y) { return rem(x, 5) * y; });
    case 3:
    case 4: return apply(floor_div(a.expr, k), [&](int64_t x, int64_t) { return (x - rem(x, k)) / k; });
    case 5:
    case 6: return apply(mod(a.expr, k), [&](int64_t x, int64_t) { return rem(x, k); });
    case 7:
      return apply(mod(floor_div(a.expr, k), 3) * k + b.expr + mod(a.expr, k),
                   [&](int64_t x, int64_t y) { return rem(x, 3 * k) + y; });
    default: return apply(a.expr + b.expr, std::plus());
  }
}

TEST(Expr, SimplifyingKeepsEveryValueAndRangesHoldThem) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): repeatable
  for (int trial = 0; trial < 3000; ++trial) {
    const Formula formula = random_formula(random, 1 + trial % 5);
    const Expr reparsed = parsed(to_string(formula.expr));
    for (int64_t point = trial % 7; point < kPoints; point += 7) {
      const auto at = [&](const Var& var) { return coordinate(point, var.id); };
      const int64_t want = formula.values[point];
      ASSERT_EQ(evaluate(formula.expr, at), want) << to_string(formula.expr);
      ASSERT_EQ(evaluate(reparsed, at), want) << to_string(formula.expr);
      ASSERT_TRUE((Range{want, want}.within(formula.expr.range().lo, formula.expr.range().hi)));
    }
  }
}

}  // namespace
}  // namespace spotweld
