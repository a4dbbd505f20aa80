#include "loops/reindex.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "loops/body_builder.h"
#include "loops/match_domains.h"
#include "loops/program.h"

namespace spotweld::loops {
namespace {

Kernel copy(const Shape& extents, int parallel, const Expr& from, const Expr& to, int source = 0) {
  BodyBuilder body;
  body.store(source + 1, to, body.load(source, DType::F32, from));
  return {extents, parallel, body.body()};
}

TEST(NormalizeLoops, JoinsDimensionsThatAreContiguousInEveryAccess) {
  const Coords i = counters(VarKind::Loop, Shape{8, 4});
  EXPECT_EQ(to_string(normalize_loops(copy({8, 4}, 2, i[0] + i[1] * 8, i[0] + i[1] * 8))),
            "for i0<32:\n  v0: f32 = load b0[i0]\n  store b1[i0] v0\n");
}

TEST(NormalizeLoops, SplitsALoopThatAnIndexDivides) {
  const Expr i = Expr::counter(VarKind::Loop, 0, 12);
  EXPECT_THAT(normalize_loops(copy({12}, 1, floor_div(i, 4) + mod(i, 4) * 3, i)).extents, testing::ElementsAre(3, 4));
}

// Each iteration's value of every expression, in the order of the loops.
std::vector<std::vector<int64_t>> trace(const Shape& extents, const std::vector<Expr>& expressions) {
  std::vector<std::vector<int64_t>> iterations;
  for (int64_t position = 0; position < element_count(extents).value(); ++position) {
    std::vector<int64_t>& values = iterations.emplace_back();
    for (const Expr& e : substitute(expressions, VarKind::Loop, delinearize(position, extents)))
      values.push_back(e.value());
  }
  return iterations;
}

std::vector<std::vector<int64_t>> sorted_moves(const Kernel& kernel) {
  auto moves = trace(kernel.extents, {kernel.body[0].index, kernel.body[1].index});
  std::ranges::sort(moves);
  return moves;
}

class RandomKernels : public testing::Test {
 protected:
  int pick(int lo, int hi) { return std::uniform_int_distribution(lo, hi)(random_); }

  // 72 elements, in dimensions of random sizes.
  Shape shape() {
    Shape sizes(pick(1, 4), 1);
    for (const int factor : {2, 2, 2, 3, 3}) {
      Expr& size = sizes[pick(0, static_cast<int>(sizes.size()) - 1)];
      size = size * factor;
    }
    std::erase(sizes, Expr(1));
    return sizes;
  }

  // A dense layout of the domain, or of a reshape of it.
  Expr address(const Shape& extents) {
    const Shape seen = pick(0, 2) == 0 ? shape() : extents;
    std::vector<int> order(seen.size());
    std::iota(order.begin(), order.end(), 0);
    if (pick(0, 1) == 0) std::ranges::shuffle(order, random_);
    return dot(delinearize(linearize(counters(VarKind::Loop, extents), extents), seen), dense_strides(seen, order));
  }

  Kernel kernel(int source) {
    const Shape extents = shape();
    const Expr from = address(extents);
    const Expr to = address(extents);
    return copy(extents, pick(0, static_cast<int>(extents.size())), from, to, source);
  }

 private:
  std::mt19937 random_{1};  // NOLINT(cert-msc51-cpp): repeatable
};

TEST_F(RandomKernels, NormalizingKeepsEveryMoveAndTheLengthOfRows) {
  for (int trial = 0; trial < 300; ++trial) {
    const Kernel before = kernel(0);
    const Kernel after = normalize_loops(before);
    ASSERT_EQ(sorted_moves(after), sorted_moves(before)) << to_string(before) << to_string(after);
    ASSERT_EQ(after.row_length(), before.row_length());
  }
}

TEST_F(RandomKernels, AMatchVisitsEachIterationOnceAndKeepsRowsWhole) {
  int matched = 0;
  for (int trial = 0; trial < 600; ++trial) {
    const Kernel first = kernel(0);
    const Kernel second = kernel(1);
    const std::optional<SharedDomain> domain = match_domains(first, second);
    if (!domain) continue;
    ++matched;
    for (const auto& [side, vars] : {std::pair(first, domain->first), std::pair(second, domain->second)}) {
      const Kernel moved = reindex(side, domain->extents, domain->parallel, vars);
      ASSERT_EQ(sorted_moves(moved), sorted_moves(side));
      if (!side.has_row()) continue;
      ASSERT_EQ(moved.row_length(), side.row_length());
      for (int var = 0; var < side.parallel; ++var) {
        for (const Var& used : vars[var].vars()) ASSERT_LT(used.id, domain->parallel);
      }
    }
  }
  EXPECT_GT(matched, 100);
}

}  // namespace
}  // namespace spotweld::loops
