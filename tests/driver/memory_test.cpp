#include "driver/memory.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace spotweld {
namespace {

TEST(PlanMemory, AChainNeedsTwoBuffers) {
  std::vector<Lifetime> chain(50);
  for (int step = 0; step < std::ssize(chain); ++step) chain[step] = {640, step, step + 1};
  EXPECT_EQ(plan_memory(chain).bytes, 2 * 640);
}

TEST(PlanMemory, LiveBuffersNeverOverlapAndLittleIsWasted) {
  std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): repeatable
  const auto pick = [&](int lo, int hi) { return std::uniform_int_distribution(lo, hi)(random); };
  int64_t arenas = 0;
  int64_t peaks = 0;
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<Lifetime> buffers(60);
    std::vector<int64_t> live(100);
    for (int step = 0; step < std::ssize(buffers); ++step) {
      buffers[step] = {int64_t{64} << pick(0, 6), step, step + pick(0, 12)};
      for (int time = step; time <= buffers[step].last; ++time) live[time] += buffers[step].bytes.value();
    }
    const ArenaLayout layout = plan_memory(buffers);
    for (size_t a = 0; a < buffers.size(); ++a) {
      ASSERT_TRUE(always_at_most(layout.offsets[a] + buffers[a].bytes, layout.bytes));
      for (size_t b = a + 1; b < buffers.size() && buffers[b].first <= buffers[a].last; ++b) {
        ASSERT_TRUE(always_at_most(layout.offsets[a] + buffers[a].bytes, layout.offsets[b]) ||
                    always_at_most(layout.offsets[b] + buffers[b].bytes, layout.offsets[a]));
      }
    }
    arenas += layout.bytes.value();
    peaks += std::ranges::max(live);
  }
  EXPECT_LE(arenas * 10, peaks * 11);
}

TEST(PlanMemory, SizedBuffersTakeTurnsInSlots) {
  const Expr n(Var{VarKind::Size, 0, {0, 1000}});
  const Expr m(Var{VarKind::Size, 1, {0, 1000}});
  const ArenaLayout layout =
      plan_memory(std::vector<Lifetime>{{n * 128, 0, 1}, {n * 64, 1, 2}, {m * 64, 2, 3}, {64, 0, 3}, {n * 64, 3, 4}});
  EXPECT_EQ(layout.bytes, 64 + max(n * 128, m * 64) + n * 64);
  EXPECT_EQ(layout.offsets[2], layout.offsets[0]);
  EXPECT_EQ(layout.offsets[4], 64 + max(n * 128, m * 64));
}

}  // namespace
}  // namespace spotweld
