#include "runtime/team.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <random>
#include <thread>

#include "runtime/eventually.h"
#include "runtime/float_mode.h"
#include "runtime/recording_host.h"

namespace spotweld::runtime {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// What is not atomic here lets ThreadSanitizer check that each job happens after the last.
struct Tally {
  std::vector<int> runs;  // Of each task.
  std::atomic<int64_t> done = 0;
  std::atomic<int64_t> resumed = 0;  // Calls.
  std::atomic<bool> began_early = false;
  std::atomic<bool> shared_scratch = false;
  std::atomic<bool> had_other_mode = false;
  FloatMode mode = float_mode();
  const Tally* previous = nullptr;
  int64_t faulty_task = -1;
  std::function<void()> pause;  // Within each call of the kernel.
};

struct Scratch {
  int users = 0;
  const Tally* last = nullptr;
};

int32_t count_tasks(void* const* buffers, int64_t begin, int64_t end, void* scratch, const void* const* /*routines*/,
                    int64_t resumes) {
  Tally& tally = *static_cast<Tally*>(buffers[0]);
  auto& [users, last] = *static_cast<Scratch*>(scratch);
  if (++users != 1 || (resumes != 0 && last != &tally)) tally.shared_scratch = true;
  last = &tally;
  tally.resumed.fetch_add(resumes, std::memory_order_relaxed);
  if (float_mode() != tally.mode) tally.had_other_mode = true;
  if (tally.previous != nullptr && std::ranges::count(tally.previous->runs, 0) > 0) tally.began_early = true;
  if (tally.pause) tally.pause();
  for (int64_t task = begin; task < end; ++task) ++tally.runs.at(task);
  tally.done.fetch_add(end - begin, std::memory_order_relaxed);
  --users;
  return begin <= tally.faulty_task && tally.faulty_task < end ? 3 : 0;
}

struct Size {
  int64_t tasks;
  int64_t cycles;
  int64_t grain = 1;
};

struct Jobs {
  explicit Jobs(const std::vector<Size>& sizes) : tallies(sizes.size()) {
    for (size_t i = 0; i < sizes.size(); ++i) {
      tallies[i].runs = std::vector<int>(sizes[i].tasks);
      tallies[i].previous = i > 0 ? &tallies[i - 1] : nullptr;
      jobs.push_back({count_tasks, sizes[i].tasks, sizes[i].cycles, static_cast<int64_t>(i), 0, sizes[i].grain});
      arguments.push_back(&tallies[i]);
    }
  }
  std::optional<JobFault> run(int threads, std::span<int64_t> nanoseconds = {}) {
    std::vector<Scratch> memory(threads);
    std::vector<std::byte*> scratch;
    scratch.reserve(threads);
    for (Scratch& one : memory) scratch.push_back(reinterpret_cast<std::byte*>(&one));
    return run_batch({jobs, arguments, scratch, nanoseconds}, host);
  }
  void expect_all_done() const {
    for (const Tally& tally : tallies) {
      EXPECT_FALSE(tally.began_early);
      EXPECT_FALSE(tally.shared_scratch);
      EXPECT_FALSE(tally.had_other_mode);
      EXPECT_EQ(std::ranges::count(tally.runs, 1), std::ssize(tally.runs));
    }
  }

  std::vector<Tally> tallies;
  std::vector<Job> jobs;
  std::vector<void*> arguments;
  RecordingHost host;
};

std::vector<Size> random_sizes(std::mt19937& random) {
  std::vector<Size> sizes(1 + random() % 6);
  for (Size& size : sizes) {
    const auto grain = static_cast<int64_t>(random() % 2 == 0 ? 1 : 1 + random() % 9);
    const auto grains = static_cast<int64_t>(random() % (1U << random() % 9)) / grain;
    size = {grains * grain, int64_t{1} << random() % 26, grain};
  }
  return sizes;
}

TEST(Team, TellsAKernelThatItsScratchIsAsItLeftIt) {
  Jobs jobs({{64, 1 << 24}, {64, 1 << 24}});
  jobs.run(2);
  jobs.expect_all_done();
  for (const Tally& tally : jobs.tallies) EXPECT_GT(tally.resumed, 0);
}

TEST(Team, RunsEveryTaskOnceAndEveryJobAfterTheLast) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    const unsigned most = round % 5 == 0 ? 40 : 4;
    Jobs jobs(random_sizes(random));
    jobs.host.team_limit = static_cast<int>(1 + random() % most);
    jobs.host.others_are_late = round % 4 == 0;
    ASSERT_FALSE(jobs.run(static_cast<int>(1 + random() % most)));
    jobs.expect_all_done();
  }
}

TEST(Team, ASimulatedOneRunsEveryShareInTurn) {
  Jobs jobs({{64, 1'000'000'000, 16}, {5, 10}});
  std::array<int, 2> calls = {};
  for (size_t job = 0; job < calls.size(); ++job) jobs.tallies[job].pause = [&calls, job] { ++calls[job]; };
  Scratch memory;
  const std::array scratch = {reinterpret_cast<std::byte*>(&memory)};
  std::array<int64_t, 2> nanoseconds = {};
  EXPECT_FALSE(simulate_batch({jobs.jobs, jobs.arguments, scratch, nanoseconds}, 16));
  jobs.expect_all_done();
  EXPECT_THAT(calls, ElementsAre(16, 1));
}

TEST(Team, RunsEveryTaskOnceWhileWorkersMoveBetweenCallers) {
  ThreadPool pool(20);
  std::vector<std::jthread> callers;
  for (const int rounding : {FE_TONEAREST, FE_UPWARD, FE_TOWARDZERO}) {
    callers.emplace_back([&pool, rounding] {
      std::fesetround(rounding);
      std::mt19937 random(rounding);
      for (int round = 0; round < 40; ++round) {
        Jobs jobs(random_sizes(random));
        jobs.host.shared_pool = &pool;
        // Others get to run in the middle of a job, however few cores there are.
        for (Tally& tally : jobs.tallies)
          tally.pause = [] { std::this_thread::sleep_for(std::chrono::microseconds(1)); };
        EXPECT_FALSE(jobs.run(static_cast<int>(1 + random() % 20)));
        jobs.expect_all_done();
      }
    });
  }
}

constexpr Size kLarge{64, 1'000'000'000};

// Its threads stay in the kernel until both its own and the other's are at least that many.
void meet(std::atomic<int>& own, const std::atomic<int>& other, int count) {
  ++own;
  EXPECT_TRUE(eventually([&] { return own >= count && other >= count; }));
}

// The second caller arrives while one thread of the first runs a long job, and the others sleep.
TEST(Team, TwoCallersEachGetSeveralThreads) {
  ThreadPool pool(8);
  Jobs first({kLarge, {1, 10}, kLarge});
  Jobs second({kLarge});
  first.host.shared_pool = second.host.shared_pool = &pool;
  std::array<std::atomic<pid_t>, 8> members{};
  std::atomic<int> arrived = 0;
  std::atomic<bool> others_sleep = false;
  std::atomic<int> in_first = 0;
  std::atomic<int> in_second = 0;
  first.tallies[0].pause = [&] {
    if (const int order = arrived++; order < 8) members.at(order) = gettid();
    EXPECT_TRUE(eventually([&] { return std::ranges::none_of(members, [](pid_t id) { return id == 0; }); }));
  };
  first.tallies[1].pause = [&] {
    const auto sleeps = [](pid_t member) { return member == gettid() || is_asleep(member); };
    EXPECT_TRUE(eventually([&] { return std::ranges::all_of(members, sleeps); }));
    others_sleep = true;
    EXPECT_TRUE(eventually([&] { return in_second >= 3; }));
  };
  first.tallies[2].pause = [&] { meet(in_first, in_second, 3); };
  second.tallies[0].pause = [&] { meet(in_second, in_first, 3); };
  std::jthread caller([&] { first.run(8); });
  EXPECT_TRUE(eventually([&] { return others_sleep.load(); }));
  second.run(8);
  caller.join();
  first.expect_all_done();
  second.expect_all_done();
}

TEST(Team, ThreadsThatJoinDuringAJobHelpWithIt) {
  struct GrowingHost : RecordingHost {
    std::atomic<int> inside = 0;
    void fork_join(int /*threads*/, TeamBody body, void* context) override {
      TeamSize size = 1;
      const std::jthread late([&] {
        EXPECT_TRUE(eventually([&] { return inside > 0; }));
        size = 2;
        body.run(context, 1, size);
      });
      body.run(context, 0, size);
    }
  } host;
  Jobs jobs({kLarge, kLarge});
  jobs.tallies[1].pause = [&] { meet(host.inside, host.inside, 2); };
  std::array<Scratch, 2> memory{};
  const std::array scratch{reinterpret_cast<std::byte*>(memory.data()), reinterpret_cast<std::byte*>(&memory[1])};
  run_batch({jobs.jobs, jobs.arguments, scratch}, host);
  jobs.expect_all_done();
}

TEST(Team, SharesOneRegionAmongConsecutiveJobs) {
  Jobs jobs({{1, 10}, {64, 1'000'000}, {1, 10}, {64, 1'000'000}, {1, 10}});
  std::vector<int64_t> nanoseconds(5);
  jobs.run(2, nanoseconds);
  EXPECT_THAT(jobs.host.events, ElementsAre("fork"));
  // Within the region, a thread that reads the clock late takes the next job's time for its own.
  const auto some = testing::Gt(0);
  EXPECT_THAT(nanoseconds, ElementsAre(some, some, testing::Ge(0), testing::Ge(0), some));
}

TEST(Team, KeepsShortJobsOnTheCallersThread) {
  Jobs jobs({{64, 1'000}, {1, 1'000'000}, {64, 7'000}});
  jobs.run(4);
  EXPECT_THAT(jobs.host.events, IsEmpty());
}

TEST(Team, LendsWorkersTheCallersFloatModeAndGivesThemTheirsBack) {
  // Its worker is older than the caller's mode, as a pool's is, and comes first, so that it takes every task.
  struct OldWorker : RecordingHost {
    void fork_join(int /*threads*/, TeamBody body, void* context) override {
      std::thread([&] {
        std::fesetround(FE_TONEAREST);
        const FloatMode own = float_mode();
        body.run(context, 1, TeamSize(2));
        EXPECT_EQ(float_mode(), own);
      }).join();
      body.run(context, 0, TeamSize(2));
    }
  } host;
  const KernelFunction note_mode = [](void* const* buffers, int64_t, int64_t, void*, const void* const*, int64_t) {
    *static_cast<FloatMode*>(buffers[0]) = float_mode();
    return 0;
  };
  FloatMode seen = 0;
  const std::vector<Job> jobs{{note_mode, 2, 1'000'000}};
  const std::vector<void*> arguments{&seen};
  const std::vector<std::byte*> scratch(2);
  const FloatMode usual = float_mode();
  std::fesetround(FE_UPWARD);
  const FloatMode callers = float_mode();
  run_batch({jobs, arguments, scratch}, host);
  std::fesetround(FE_TONEAREST);
  EXPECT_NE(callers, usual);
  EXPECT_EQ(seen, callers);
}

TEST(Team, StopsAfterTheFirstJobThatFaults) {
  for (const int threads : {1, 3, 12}) {
    for (size_t faulty = 0; faulty < 5; ++faulty) {
      Jobs jobs({{8, 10}, {12, 1'000'000}, {8, 10}, {12, 1'000'000}, {8, 10}});
      jobs.tallies[faulty].faulty_task = 7;
      const std::optional<JobFault> fault = jobs.run(threads);
      ASSERT_TRUE(fault);
      EXPECT_EQ(fault->job, faulty);
      EXPECT_EQ(fault->number, 2);
      for (size_t later = faulty + 1; later < 5; ++later) EXPECT_EQ(jobs.tallies[later].done, 0);
    }
  }
}

}  // namespace
}  // namespace spotweld::runtime
