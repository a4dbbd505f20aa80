#include "runtime/threads.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

namespace spotweld::runtime {
namespace {

// One bit for each thread of the team. Each waits for all, so they must run at the same time.
uint32_t members_of_team(int threads) {
  std::atomic<uint32_t> members = 0;
  fork_join(
      std::nullopt, threads,
      [](void* shared, int thread, int size) {
        auto& arrived = *static_cast<std::atomic<uint32_t>*>(shared);
        arrived |= 1U << thread;
        while (arrived != (1U << size) - 1) std::this_thread::yield();
      },
      &members);
  return members;
}

TEST(Threads, ATeamHasTheSizeAskedForAwakeOrAsleep) {
  for (const int threads : {1, 3, 2, 5, 3}) {
    EXPECT_EQ(members_of_team(threads), (1U << threads) - 1);
    std::this_thread::sleep_for(std::chrono::milliseconds(threads % 2 * 2));
  }
}

TEST(Threads, ASecondCallerWorksAlone) {
  fork_join(
      std::nullopt, 2, [](void*, int thread, int) { EXPECT_TRUE(thread == 0 || members_of_team(3) == 1U); }, nullptr);
}

TEST(Threads, AForkedChildGetsItsOwn) {
  members_of_team(2);
  EXPECT_EXIT(std::_Exit(static_cast<int>(members_of_team(2))), testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace spotweld::runtime
