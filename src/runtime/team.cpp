#include "runtime/team.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <limits>
#include <utility>
#include <vector>

#include "runtime/float_mode.h"
#include "runtime/pieces.h"
#include "runtime/routines.h"
#include "runtime/waiting.h"

namespace spotweld::runtime {
namespace {

// Cycles of shareable work that pay for a parallel region: several times a fork and join of threads that are awake.
constexpr int64_t kCyclesPerRegion = 30'000;
// Cycles that pay for one more thread within a region: several times a barrier and the cache lines that move with it.
constexpr int64_t kCyclesPerThread = 3'000;
// Cycles in the smallest piece of a share that is claimed alone: a hundred times the claim's cache miss.
constexpr int64_t kCyclesPerChunk = 15'000;
// How long a thread polls for the next job before it sleeps: long enough that waking it adds little to the wait.
constexpr std::chrono::microseconds kTurnPatience(2'000);
// Pauses after which a thread looks for a share that nobody has begun: about as long as the smallest shares take.
constexpr int kSpinsBeforeHelping = 50;

int64_t useful_threads(const Job& job) {
  return std::max<int64_t>(1, std::min(job.tasks, job.cycles / kCyclesPerThread));
}
bool is_shared(const Job& job) { return useful_threads(job) > 1; }

// Generated code lacks the type marks that Clang's sanitizer looks for in front of a function.
#if defined(__clang__)
__attribute__((no_sanitize("function")))
#endif
int32_t
call_kernel(KernelFunction kernel, void* const* buffers, int64_t begin, int64_t end, void* scratch, bool resumes) {
  return kernel(buffers, begin, end, scratch, routine_table(), resumes ? 1 : 0);
}

template <class T>
struct alignas(kIsolation) Isolated {
  std::atomic<T> value{};
};

// Runs the jobs of a batch, alone or with other threads.
//
// A shared job's pieces form one share for each thread of the team, and it ends when they are done, whoever did them.
// So a thread that is still waking up, or has gone to another team, holds nobody up. The thread that ends a job runs
// any unshared jobs that follow, and announces the next shared one.
class Team {
 public:
  explicit Team(const Batch& batch) : batch_(batch), ends_(batch.nanoseconds.size()) {
    if (!ends_.empty()) start_ = Clock::now();
  }

  void add_times() const {
    Clock::time_point last = start_;
    for (size_t job = 0; job < ends_.size(); ++job) {
      const Clock::time_point end = std::max(ends_[job], last);
      batch_.nanoseconds[job] += std::chrono::nanoseconds(end - std::exchange(last, end)).count();
    }
  }

  void run_alone(size_t begin, size_t end, int thread = 0) {
    for (size_t job = begin; job < end && !faulted_by(job); ++job) {
      run_tasks(job, 0, batch_.jobs[job].tasks, thread);
      tick(job);
    }
  }

  void simulate(int threads) {
    cut(0, batch_.jobs.size(), threads);
    for (size_t job = 0; job < batch_.jobs.size() && !faulted_by(job); ++job) {
      const Turn turn{static_cast<uint32_t>(job), threads_for(job, threads)};
      Clock::duration longest{};
      for (int share = 0; share < turn.shares; ++share) {
        const Clock::time_point start = Clock::now();
        run_pieces(job, start_of_share(turn, share), start_of_share(turn, share + 1), 0);
        longest = std::max(longest, Clock::now() - start);
      }
      batch_.nanoseconds[job] += std::chrono::nanoseconds(longest).count();
    }
  }

  // The first and the last of these jobs are shared.
  void run_together(size_t begin, size_t end, Host& host) {
    if (faulted_by(begin)) return;
    begin_ = begin;
    end_ = end;
    callers_mode_ = float_mode();
    const int threads = static_cast<int>(batch_.scratch.size());
    cut(begin, end, threads);
    for (size_t job = begin; job < end; ++job) seats_ = std::max(seats_, threads_for(job, threads));
    groups_ = std::vector<Group>(groups_of(seats_));
    announce(begin, seats_, /*announcer_counts=*/false);
    const TeamBody body{
        .run = [](void* team, int thread,
                  const TeamSize& size) { return static_cast<Team*>(team)->work(thread, size); },
        .shrunk = [](void* team) { static_cast<Team*>(team)->wake_sleepers(); },
        .most_threads = seats_,
    };
    host.fork_join(threads, body, this);
    tick(end - 1);
  }

  std::optional<JobFault> fault() const {
    const uint64_t fault = first_fault_.value.load(std::memory_order_relaxed);
    if (fault == kNoFault) return std::nullopt;
    return JobFault{.job = fault >> 32, .number = static_cast<int32_t>(fault) - 1};
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr uint64_t kNoFault = std::numeric_limits<uint64_t>::max();

  // The job that is running, or `end_`.
  struct alignas(8) Turn {
    uint32_t job = 0;
    int shares = 0;
  };

  // Threads with adjacent numbers, and their shares. A thread waits on its own group's line, and only the last to
  // finish a group's pieces touches a line that all groups share.
  struct alignas(kIsolation) Group {
    std::atomic<Turn> turn;
    std::atomic<int64_t> done = 0;  // Pieces of this turn.
    EventCount next_turn;
    Isolated<int64_t> all_claimed{-1};  // A job in which these shares have nothing left to steal.
    // The first piece of each share that nobody has claimed. Pieces are numbered through all jobs, so a thread that
    // lags behind finds none.
    std::array<Isolated<int64_t>, kGroupSize> cursors;
  };

  struct Member {
    int thread;
    const TeamSize& size;
    Group& group;
    Turn turn;
    int64_t earlier_pieces = 0;  // Of the jobs before this turn.
    bool has_begun = false;      // On this turn's job.

    bool is_dismissed() const { return thread >= size; }
    bool is_behind() const { return group.turn.load().job != turn.job; }
  };

  // The fewest and the most pieces in one claim.
  struct Claims {
    int64_t least;
    int64_t most;
  };

  static int groups_of(int threads) { return (threads + kGroupSize - 1) / kGroupSize; }
  int threads_for(size_t job, int threads) const {
    const int64_t useful = std::min(useful_threads(batch_.jobs[job]), pieces(job).count());
    return static_cast<int>(std::clamp<int64_t>(useful, 1, threads));
  }

  void cut(size_t begin, size_t end, int threads) {
    pieces_.reserve(end - begin);
    for (const Job& job : batch_.jobs.subspan(begin, end - begin)) {
      pieces_.emplace_back(job, static_cast<int>(std::min<int64_t>(threads, useful_threads(job))));
    }
  }
  const Pieces& pieces(size_t job) const { return pieces_[job - begin_]; }

  bool faulted_by(size_t job) const { return first_fault_.value.load(std::memory_order_relaxed) >> 32 <= job; }

  void tick(size_t job) {
    if (!ends_.empty()) ends_[job] = Clock::now();
  }

  void run_tasks(size_t index, int64_t begin, int64_t end, int thread, bool resumes = false) {
    if (begin >= end) return;
    const Job& job = batch_.jobs[index];
    const int32_t status = call_kernel(job.function, batch_.arguments.data() + job.first_argument, begin, end,
                                       batch_.scratch[thread] + job.scratch_offset, resumes);
    if (status == 0) return;
    const uint64_t fault = index << 32 | static_cast<uint32_t>(status);
    uint64_t first = kNoFault;
    while (fault < first && !first_fault_.value.compare_exchange_weak(first, fault, std::memory_order_relaxed)) {
    }
  }

  void run_pieces(size_t job, int64_t begin, int64_t end, int thread, bool resumes = false) {
    run_tasks(job, pieces(job).first_task(begin), pieces(job).first_task(end), thread, resumes);
  }

  bool work(int thread, const TeamSize& size) {
    if (thread >= seats_) return true;
    const FloatModeScope mode(callers_mode_);  // Or a result would depend on which thread took its task.
    Member self{thread, size, groups_[thread / kGroupSize], {.job = static_cast<uint32_t>(begin_)}};
    while (!self.is_dismissed()) {
      const Turn turn = self.group.turn.load(std::memory_order_acquire);
      if (turn.job == end_) return true;
      for (size_t job = self.turn.job; job < turn.job; ++job) self.earlier_pieces += pieces(job).count();
      self.turn = turn;
      self.has_begun = false;
      share(self);
      if (turn.job + 1 == end_) return !self.is_dismissed();  // The join waits for the last job.
      self.group.next_turn.wait_until([&] { return self.is_behind() || self.is_dismissed(); }, kTurnPatience);
    }
    return false;
  }

  // Each thread starts on its own contiguous share, which tends to be the data that it wrote in the last job. One that
  // has joined since the job began has no share, and only steals.
  void share(Member& self) {
    const Job& job = batch_.jobs[self.turn.job];
    const int64_t full_team = threads_for(self.turn.job, seats_);
    if (self.thread >= full_team) return;
    const int64_t chunks = job.cycles / kCyclesPerChunk;
    const bool whole = chunks < int64_t{2} * self.turn.shares;
    // A small team claims no more at once than a full one would, which leaves work for threads that join it.
    const int64_t count = pieces(self.turn.job).count();
    const Claims claims{whole ? count : std::max<int64_t>(1, count / chunks), count / (2 * full_team) + 1};
    if (self.thread < self.turn.shares && !take(self, self.thread, claims)) return;
    // The others have claimed their whole shares, unless they are late, and looking would cost them a cache miss.
    if (whole && spin_until([&] { return self.is_behind(); }, kSpinsBeforeHelping)) return;
    steal(self, claims);
  }

  void steal(Member& self, const Claims& claims) {
    const int groups = groups_of(self.turn.shares);
    for (int hop = 0; hop < groups; ++hop) {
      const int group = (self.thread / kGroupSize + hop) % groups;
      std::atomic<int64_t>& all_claimed = groups_[group].all_claimed.value;
      if (groups > 1 && all_claimed.load(std::memory_order_relaxed) == self.turn.job) continue;
      const int first = group * kGroupSize;
      const int count = std::min(kGroupSize, self.turn.shares - first);
      for (int step = 1; step <= count; ++step) {
        if (!take(self, first + (self.thread + step) % count, claims)) return;
      }
      if (groups > 1) all_claimed.store(self.turn.job, std::memory_order_relaxed);
    }
  }

  int64_t start_of_share(const Turn& turn, int share) const {
    return pieces(turn.job).count() * std::min(share, turn.shares) / turn.shares;
  }

  // Runs what is left of one share. Claims halve that: there are few of them, yet the threads finish together. False if
  // this thread should take no more of the job.
  bool take(Member& self, int share, const Claims& claims) {
    const int group = share / kGroupSize;
    std::atomic<int64_t>& cursor = groups_[group].cursors[share % kGroupSize].value;
    const int64_t start = start_of_share(self.turn, share);
    const int64_t end = start_of_share(self.turn, share + 1);
    int64_t taken = 0;
    int64_t from = start;
    for (int64_t seen = cursor.load(std::memory_order_relaxed);;) {
      from = std::max(seen - self.earlier_pieces, start);
      if (from >= end || self.is_dismissed()) break;
      const int64_t to = std::min(end, from + std::max(claims.least, std::min(claims.most, (end - from) / 2)));
      if (!cursor.compare_exchange_weak(seen, self.earlier_pieces + to, std::memory_order_relaxed)) continue;
      run_pieces(self.turn.job, from, to, self.thread, std::exchange(self.has_begun, true));
      taken += to - from;
      seen = cursor.load(std::memory_order_relaxed);
    }
    if (taken > 0 && count_pieces(self.turn, group, taken)) {
      end_turn(self);
      return false;
    }
    return from >= end;
  }

  // True if these pieces were the last that the turn was waiting for.
  bool count_pieces(const Turn& turn, int group, int64_t count) {
    const int64_t total = start_of_share(turn, (group + 1) * kGroupSize) - start_of_share(turn, group * kGroupSize);
    std::atomic<int64_t>& done = groups_[group].done;
    if (done.fetch_add(count, std::memory_order_acq_rel) + count < total) return false;
    done.store(0, std::memory_order_relaxed);
    return groups_.size() == 1 || count_part();
  }

  bool count_part() { return parts_left_.value.fetch_sub(1, std::memory_order_acq_rel) == 1; }

  void end_turn(const Member& self) {
    size_t job = self.turn.job;
    do {
      tick(job);
      size_t next = job + 1;
      while (next < end_ && !is_shared(batch_.jobs[next])) ++next;
      run_alone(job + 1, next, self.thread);
      job = faulted_by(next - 1) ? end_ : next;
      announce(job, self.size.load(std::memory_order_relaxed), /*announcer_counts=*/true);
    } while (job != end_ && groups_.size() > 1 && count_part());
  }

  // With several groups, announcing counts as a part of the turn. Or the first groups could finish the job and announce
  // the next, and a slow announcer would then overwrite that in the last groups.
  void announce(size_t job, int team_size, bool announcer_counts) {
    const Turn turn{static_cast<uint32_t>(job), job == end_ ? 0 : threads_for(job, std::min(team_size, seats_))};
    if (groups_.size() > 1)
      parts_left_.value.store(groups_of(turn.shares) + (announcer_counts ? 1 : 0), std::memory_order_relaxed);
    for (Group& group : groups_) group.turn.store(turn, std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    wake_sleepers();
  }

  void wake_sleepers() {
    for (Group& group : groups_) group.next_turn.notify();
  }

  Isolated<uint64_t> first_fault_{kNoFault};  // The job in the high half, and its status in the low.
  Isolated<int> parts_left_;                  // Of this turn, if there are several groups.
  const Batch& batch_;
  size_t begin_ = 0;
  size_t end_ = 0;
  int seats_ = 1;  // The most threads that any of these jobs can use.
  FloatMode callers_mode_ = 0;
  std::vector<Pieces> pieces_;  // Of the jobs from `begin_` on.
  std::vector<Group> groups_;
  Clock::time_point start_;
  std::vector<Clock::time_point> ends_;  // Of each job, if they are timed.
};

}  // namespace

bool wants_threads(std::span<const Job> jobs) {
  int64_t cycles = 0;
  return std::ranges::any_of(
      jobs, [&](const Job& job) { return is_shared(job) && (cycles += job.cycles) >= kCyclesPerRegion; });
}

std::optional<JobFault> run_batch(const Batch& batch, Host& host) {
  Team team(batch);
  size_t end = 0;
  if (batch.scratch.size() > 1 && wants_threads(batch.jobs)) {
    size_t begin = 0;
    while (!is_shared(batch.jobs[begin])) ++begin;
    end = batch.jobs.size();
    while (!is_shared(batch.jobs[end - 1])) --end;
    team.run_alone(0, begin);
    team.run_together(begin, end, host);
  }
  team.run_alone(end, batch.jobs.size());
  team.add_times();
  return team.fault();
}

std::optional<JobFault> simulate_batch(const Batch& batch, int threads) {
  Team team(batch);
  team.simulate(threads);
  return team.fault();
}

}  // namespace spotweld::runtime
