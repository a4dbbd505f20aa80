#include <gtest/gtest.h>

#include "runtime/mapping.h"
#include "runtime/workspace.h"

namespace spotweld::runtime {
namespace {

constexpr int64_t kMegabyte = 1 << 20;

void write_at(const Mapping& memory, int64_t offset) { *static_cast<volatile std::byte*>(memory.data() + offset) = {}; }

TEST(MappingDeathTest, EndsOrStartsAtItsGuardPage) {
  const Mapping after(100, GuardPages::After);
  const Mapping before(100, GuardPages::Before);
  write_at(after, 99);
  write_at(before, 0);
  EXPECT_DEATH(write_at(after, 100), "");
  EXPECT_DEATH(write_at(before, -1), "");
}

TEST(MappingDeathTest, CannotBeWrittenOnceExecutable) {
  Mapping code(100);
  code.make_executable();
  EXPECT_DEATH(write_at(code, 0), "");
}

TEST(Mapping, ThrowsWhenThereIsNoMemory) { EXPECT_THROW(Mapping(int64_t{1} << 60), std::bad_alloc); }

TEST(Workspace, IsReusedByLaterCallsAndNotByConcurrentOnes) {
  WorkspacePool pool;
  const std::byte* first = Workspace(pool, 4 * kMegabyte).data();
  const Workspace again(pool, kMegabyte);
  const Workspace concurrent(pool, kMegabyte);
  EXPECT_EQ(again.data(), first);
  EXPECT_NE(concurrent.data(), first);
}

TEST(Workspace, GrowsInPlaceOfASmallerOne) {
  WorkspacePool pool;
  for (int64_t megabytes = 1; megabytes <= 8; ++megabytes) {
    const Workspace workspace(pool, megabytes * kMegabyte);
    workspace.data()[megabytes * kMegabyte - 1] = {};
  }
  EXPECT_EQ(pool.idle_bytes(), 8 * kMegabyte);
}

TEST(Workspace, ShrinksOnceItsSizeIsNoLongerNeeded) {
  WorkspacePool pool(std::chrono::seconds(0));
  for (const int64_t megabytes : {8, 1}) const Workspace workspace(pool, megabytes * kMegabyte);
  EXPECT_EQ(pool.idle_bytes(), kMegabyte);
}

}  // namespace
}  // namespace spotweld::runtime
