#include "runtime/waiting.h"

#include <gtest/gtest.h>

#include <vector>

namespace spotweld::runtime {
namespace {

// Each thread sleeps until it is its turn, so one lost wake-up would stop them all.
TEST(EventCount, LosesNoWakeUp) {
  constexpr int kThreads = 5;
  constexpr int kTurns = 500;
  EventCount event;
  std::atomic<int> turn = 0;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (int own = thread; own < kTurns; own += kThreads) {
        event.sleep_until([&] { return turn == own; });
        ++turn;
        event.notify();
      }
    });
  }
  threads.clear();
  EXPECT_EQ(turn, kTurns);
}

}  // namespace
}  // namespace spotweld::runtime
