#include "runtime/overlap.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

namespace spotweld::runtime {
namespace {

TEST(Overlap, FindsAPairExactlyIfComparingAllPairsDoes) {
  const std::array<std::byte, 64> memory{};
  std::mt19937 random(1);
  const auto clash = [](const MemoryUse& written, const MemoryUse& other) {
    return &written != &other && written.is_written &&
           std::max(written.start, other.start) < std::min(written.start + written.bytes, other.start + other.bytes);
  };
  int found = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<MemoryUse> uses(random() % 7);
    for (MemoryUse& use : uses) use = {&memory[random() % 48], static_cast<int64_t>(random() % 16), random() % 4 == 0};
    bool expected = false;
    for (const MemoryUse& written : uses) {
      for (const MemoryUse& other : uses) expected |= clash(written, other);
    }
    const std::optional<OverlappingUses> pair = find_overlap(uses);
    ASSERT_EQ(pair.has_value(), expected);
    ASSERT_TRUE(!pair || clash(uses[pair->written], uses[pair->other]));
    found += expected ? 1 : 0;
  }
  EXPECT_GT(found, 200);
}

}  // namespace
}  // namespace spotweld::runtime
