#include "runtime/thread_pool.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <list>
#include <set>

#include "runtime/eventually.h"
#include "runtime/threads.h"

namespace spotweld::runtime {
namespace {

// An OpenMP library whose teams are new threads.
thread_local int openmp_thread = -1;
thread_local int openmp_size = 0;

template <int kLimit = kMaxThreads>
OpenMp fake_openmp() {
  const auto parallel = [](void (*body)(void*), void* context, unsigned threads, unsigned /*flags*/) {
    const int size = std::min(static_cast<int>(threads), kLimit);
    const auto run = [=](int thread) {
      openmp_thread = thread;
      openmp_size = size;
      body(context);
      openmp_thread = -1;
    };
    std::vector<std::jthread> team;
    for (int thread = 1; thread < size; ++thread) team.emplace_back(run, thread);
    run(0);
  };
  return {parallel, [] { return openmp_thread; }, [] { return openmp_size; }};
}

// A thread whose team stays open for as long as this lives.
class Caller {
 public:
  Caller(ThreadPool& pool, int threads, const OpenMp* openmp = nullptr, int most_threads = kMaxThreads)
      : thread_(
            [=, this, &pool] { pool.fork_join(openmp, threads, {.run = stay, .most_threads = most_threads}, this); }) {
    EXPECT_TRUE(eventually([&] { return present_ != 0; }));
  }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() { finished_ = true; }

  // Whether exactly the threads numbered below `count` come to be in the body at once.
  bool gets(int count) const {
    return eventually([&] { return size_ == count && present_ == (1U << count) - 1; });
  }
  int openmp_threads() const { return std::popcount(from_openmp_.load()); }
  pid_t thread_id(int thread) const { return ids_.at(thread); }

 private:
  static bool stay(void* context, int thread, const TeamSize& size) {
    Caller& self = *static_cast<Caller*>(context);
    const uint32_t bit = 1U << thread;
    self.ids_.at(thread) = gettid();
    if (openmp_thread >= 0) self.from_openmp_ |= bit;
    EXPECT_EQ(self.present_.fetch_or(bit) & bit, 0U);
    EXPECT_TRUE(eventually([&] {
      if (thread == 0) self.size_ = size.load();
      return self.finished_ || thread >= size;
    }));
    self.from_openmp_ &= ~bit;
    self.present_ &= ~bit;
    return self.finished_;
  }

  std::atomic<uint32_t> present_ = 0;
  std::atomic<uint32_t> from_openmp_ = 0;
  std::atomic<int> size_ = 0;
  std::atomic<bool> finished_ = false;
  std::array<std::atomic<pid_t>, 32> ids_{};
  std::jthread thread_;
};

TEST(ThreadPool, GivesALoneCallerWhatItAsksFor) {
  ThreadPool pool(4);
  for (const int threads : {1, 3, 2, 20, 3}) EXPECT_TRUE(Caller(pool, threads).gets(threads));
}

TEST(ThreadPool, IdleWorkersSleepAndComeBackToTheSameSeats) {
  constexpr int kThreads = 20;  // Three groups.
  ThreadPool pool(kThreads);
  const auto workers = [&] {
    const Caller caller(pool, kThreads);
    EXPECT_TRUE(caller.gets(kThreads));
    std::vector<pid_t> ids;
    for (int thread = 1; thread < kThreads; ++thread) ids.push_back(caller.thread_id(thread));
    return ids;
  };
  const std::vector<pid_t> first = workers();
  EXPECT_TRUE(eventually([&] { return std::ranges::all_of(first, is_asleep); }));
  EXPECT_EQ(workers(), first);
}

TEST(ThreadPool, MovesWorkersAsCallersComeAndGo) {
  ThreadPool pool(8);
  const Caller first(pool, 8);
  EXPECT_TRUE(first.gets(8));
  std::set<pid_t> workers;
  for (int thread = 1; thread < 8; ++thread) workers.insert(first.thread_id(thread));

  std::optional<Caller> second(std::in_place, pool, 8);
  EXPECT_TRUE(first.gets(4) && second->gets(4));
  for (int thread = 1; thread < 4; ++thread) EXPECT_TRUE(workers.contains(second->thread_id(thread)));
  std::optional<Caller> modest(std::in_place, pool, 2);
  EXPECT_TRUE(first.gets(3) && second->gets(3) && modest->gets(2));
  second.reset();
  EXPECT_TRUE(first.gets(6) && modest->gets(2));
  modest.reset();
  EXPECT_TRUE(first.gets(8));
}

TEST(ThreadPool, LeavesToOthersWhatATeamCannotUse) {
  ThreadPool pool(8);
  const Caller small(pool, 8, nullptr, /*most_threads=*/2);
  const Caller large(pool, 8);
  EXPECT_TRUE(small.gets(2) && large.gets(6));
}

TEST(ThreadPool, GivesEachCallerAllItAsksForWhileProcessorsLast) {
  ThreadPool pool(6);
  const Caller first(pool, 3);
  const Caller second(pool, 3);
  EXPECT_TRUE(first.gets(3) && second.gets(3));
}

TEST(ThreadPool, CallersWorkAloneIfTheyOutnumberTheProcessors) {
  ThreadPool pool(3);
  std::list<Caller> callers;
  for (int count = 0; count < 5; ++count) callers.emplace_back(pool, 3);
  for (const Caller& caller : callers) EXPECT_TRUE(caller.gets(1));
  while (callers.size() > 1) callers.pop_front();
  EXPECT_TRUE(callers.front().gets(3));
}

TEST(ThreadPool, UsesOpenMpWhileProcessorsLast) {
  ThreadPool pool(6);
  const OpenMp openmp = fake_openmp();
  const Caller first(pool, 3, &openmp);
  const Caller second(pool, 3, &openmp);
  EXPECT_TRUE(first.gets(3) && second.gets(3));
  EXPECT_EQ(first.openmp_threads(), 3);
  EXPECT_EQ(second.openmp_threads(), 3);
}

TEST(ThreadPool, OpenMpsThreadsGiveWayAndWorkersReplaceThem) {
  ThreadPool pool(6, /*truce=*/{});
  const OpenMp openmp = fake_openmp();
  {
    const Caller first(pool, 6, &openmp);
    EXPECT_TRUE(first.gets(6));
    {
      const Caller second(pool, 6, &openmp);
      EXPECT_TRUE(first.gets(3) && second.gets(3));
      EXPECT_EQ(second.openmp_threads(), 0);
    }
    EXPECT_TRUE(first.gets(6));
    EXPECT_EQ(first.openmp_threads(), 3);
  }
  const Caller later(pool, 6, &openmp);
  EXPECT_TRUE(later.gets(6));
  EXPECT_EQ(later.openmp_threads(), 6);
}

TEST(ThreadPool, StaysWithItsWorkersForAWhileAfterCallersCompete) {
  ThreadPool pool(4, std::chrono::hours(1));
  const OpenMp openmp = fake_openmp();
  {
    const Caller first(pool, 4, &openmp);
    const Caller second(pool, 4, &openmp);
  }
  const Caller later(pool, 4, &openmp);
  EXPECT_TRUE(later.gets(4));
  EXPECT_EQ(later.openmp_threads(), 0);
}

TEST(ThreadPool, KeepsToASmallerTeamThatOpenMpGrants) {
  ThreadPool pool(6);
  const OpenMp openmp = fake_openmp<2>();
  const Caller limited(pool, 6, &openmp);
  EXPECT_TRUE(limited.gets(2));
  const Caller other(pool, 6);
  EXPECT_TRUE(limited.gets(2) && other.gets(4));
}

// One bit for each thread of a team of the process's pool, or 0 if any is not OpenMP's but should be.
uint32_t members_of_team(int threads, const std::optional<OpenMp>& openmp = {}) {
  struct Meeting {
    int threads;
    bool wants_openmp;
    std::atomic<uint32_t> arrived = 0;
    std::atomic<bool> has_stranger = false;
  } meeting{threads, openmp.has_value()};
  const auto meet = [](void* context, int thread, const TeamSize& /*size*/) {
    Meeting& self = *static_cast<Meeting*>(context);
    if (self.wants_openmp && openmp_thread < 0) self.has_stranger = true;
    self.arrived |= 1U << thread;
    return eventually([&] { return std::popcount(self.arrived.load()) == self.threads; });
  };
  fork_join(openmp, threads, {.run = meet, .most_threads = threads}, &meeting);
  return meeting.has_stranger ? 0 : meeting.arrived.load();
}

TEST(Threads, BoundOpenMpThreadsAreNeverReplaced) {
  const auto within = [](void* members, int thread, const TeamSize& /*size*/) {
    OpenMp openmp = fake_openmp();
    openmp.binding = [] { return 1; };
    if (thread == 0) *static_cast<uint32_t*>(members) = members_of_team(3, openmp);
    return true;
  };
  uint32_t members = 0;
  fork_join(std::nullopt, kMaxThreads, {.run = within, .most_threads = 2}, &members);
  EXPECT_EQ(members, 7U);
}

TEST(Threads, AForkedChildGetsItsOwn) {
  EXPECT_EQ(members_of_team(2), 3U);
  EXPECT_EXIT(std::_Exit(static_cast<int>(members_of_team(2))), testing::ExitedWithCode(3), "");
}

}  // namespace
}  // namespace spotweld::runtime
