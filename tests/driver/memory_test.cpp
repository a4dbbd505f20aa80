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
      for (int time = step; time <= buffers[step].last; ++time) live[time] += buffers[step].bytes;
    }
    const ArenaLayout layout = plan_memory(buffers);
    for (size_t a = 0; a < buffers.size(); ++a) {
      ASSERT_LE(layout.offsets[a] + buffers[a].bytes, layout.bytes);
      for (size_t b = a + 1; b < buffers.size() && buffers[b].first <= buffers[a].last; ++b) {
        ASSERT_TRUE(layout.offsets[a] + buffers[a].bytes <= layout.offsets[b] ||
                    layout.offsets[b] + buffers[b].bytes <= layout.offsets[a]);
      }
    }
    arenas += layout.bytes;
    peaks += std::ranges::max(live);
  }
  EXPECT_LE(arenas * 10, peaks * 11);
}

}  // namespace
}  // namespace spotweld
