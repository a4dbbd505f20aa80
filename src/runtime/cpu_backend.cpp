// Runs a plan's kernels in this process, on the host's threads.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "runtime/builtins.h"
#include "runtime/execution.h"
#include "runtime/host_threads.h"
#include "runtime/loader.h"

namespace spotweld::runtime {
namespace {

constexpr int64_t kScratchSpacing = 4096;  // Bytes: prefetchers stay within a page, and so off other threads' scratch.
constexpr int64_t kCyclesPerIteration = 100;         // The least that a turn of a loop takes.
constexpr int64_t kCyclesPerClockReading = 200'000;  // A thousand times what reading the clock takes.
// Too short for a person to notice, and long beside the 5 ms for which a Python host may have to wait for its lock.
constexpr std::chrono::milliseconds kInterruptInterval(50);

int thread_count(const Pass& pass) { return pass.schedule.wants_threads ? std::max(1, pass.host.thread_count()) : 1; }

// The arena, and then each thread's scratch.
int64_t workspace_bytes(const Pass& pass, int threads, GuardPages guard) {
  if (guard != GuardPages::None) return 0;
  return round_up(pass.sizes(pass.schedule.arena_bytes), kScratchSpacing) +
         threads * round_up(pass.schedule.scratch_bytes, kScratchSpacing);
}

class CpuExecution final : public Execution {
 public:
  CpuExecution(const Pass& pass, std::byte* workspace, int threads, GuardPages guard)
      : Execution(pass, workspace, guard),
        guard_(guard),
        is_profiled_(pass.host.is_profiled()),
        scratch_(threads),
        scratch_bytes_(pass.schedule.scratch_bytes),
        arguments_(pass.schedule.arguments.size()) {
    spread_scratch(workspace + workspace_bytes(pass, 0, guard));
  }

 private:
  void spread_scratch(std::byte* memory) {
    for (int64_t thread = 0; thread < std::ssize(scratch_); ++thread) {
      scratch_[thread] = guard_ == GuardPages::None ? memory + thread * round_up(scratch_bytes_, kScratchSpacing)
                                                    : guarded_.emplace_back(scratch_bytes_, guard_).data();
    }
  }

  void reserve_scratch(int64_t bytes) {
    if (bytes <= scratch_bytes_) return;
    scratch_bytes_ = bytes;
    const int64_t total = guard_ == GuardPages::None ? std::ssize(scratch_) * round_up(bytes, kScratchSpacing) : 0;
    spread_scratch(more_scratch_.emplace(pass_.host.workspaces(), total).data());
  }

  // Fills `sized_jobs_` with the run's jobs at the present sizes, and returns the cycles of the sized ones.
  int64_t size_jobs(const LaunchRun& run, std::span<const Job> jobs) {
    sized_jobs_.assign(jobs.begin(), jobs.end());
    const auto scratch_of = [&](int kernel) {
      return round_up(pass_.sizes(pass_.plan.kernels[kernel].scratch_bytes), kBufferAlignment);
    };
    int64_t total_cycles = 0;
    int64_t scratch_bytes = 0;
    for (const SizedKernel& sized : run.sized) {
      const int64_t tasks = pass_.sizes(pass_.plan.kernels[sized.kernel].tasks);
      const int64_t cycles = pass_.sizes(pass_.plan.kernels[sized.kernel].cycles);
      const int64_t grain = pass_.sizes(pass_.plan.kernels[sized.kernel].grain);
      scratch_bytes = std::max(scratch_bytes, scratch_of(sized.kernel));
      for (const size_t job : sized.jobs) {
        sized_jobs_[job].tasks = tasks;
        sized_jobs_[job].cycles = cycles;
        sized_jobs_[job].grain = grain;
        total_cycles += cycles;
      }
    }
    reserve_scratch(scratch_bytes);
    for (size_t job = 0; guard_ == GuardPages::After && job < jobs.size(); ++job) {
      sized_jobs_[job].scratch_offset =
          scratch_bytes_ - scratch_of(pass_.schedule.launches[run.first_job + job].kernel);
    }
    return total_cycles;
  }

  // A loop of one run does this only once.
  void set_up(const LaunchRun& run) {
    for (size_t i = run.first_argument; i < run.first_argument + run.argument_count; ++i) {
      arguments_[i] = pass_.addresses[pass_.schedule.arguments[i]];
    }
    jobs_ = std::span(pass_.schedule.jobs).subspan(run.first_job, run.job_count);
    cycles_ = run.cycles;
    if (!run.sized.empty()) {
      cycles_ += size_jobs(run, jobs_);
      jobs_ = sized_jobs_;
    }
  }

  void launch(const LaunchRun& run, std::span<int64_t> times) override {
    if (std::exchange(last_run_, &run) != &run) set_up(run);
    unclocked_cycles_ += cycles_;
    const auto run_jobs = [&](size_t first, size_t count) {
      const Batch batch{jobs_.subspan(first, count), arguments_, scratch_,
                        times.empty() ? times : times.subspan(first, count)};
      std::optional<KernelsOnly> scope;
      if (!looping_) scope.emplace(pass_.host, cycles_);
      if (jobs_[first].function == nullptr) return run_builtin(run, times);
      const int simulated = times.empty() ? 0 : pass_.host.simulated_threads();
      const auto fault = simulated > 0 ? simulate_batch(batch, simulated) : run_batch(batch, pass_.host);
      if (fault) raise(run.first_job + first + fault->job, fault->number);
    };
    if (!is_profiled_) return run_jobs(0, jobs_.size());
    looping_.reset();
    for (size_t job = 0; job < jobs_.size(); ++job) {
      const int kernel = pass_.schedule.launches[run.first_job + job].kernel;
      pass_.host.profile(pass_.plan.kernels[kernel].name, [&] { run_jobs(job, 1); });
    }
  }

  void run_builtin(const LaunchRun& run, std::span<int64_t> times) {
    const auto start = times.empty() ? std::chrono::steady_clock::time_point() : std::chrono::steady_clock::now();
    HostThreads threads(pass_.host, scratch_);
    call_builtin(pass_.plan.kernels[pass_.schedule.launches[run.first_job].kernel],
                 std::span(arguments_).subspan(run.first_argument, run.argument_count), pass_.sizes, threads);
    if (!times.empty()) times[0] += std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  }

  void read(int buffer, std::span<std::byte> to) override {
    std::memcpy(to.data(), pass_.addresses[buffer], to.size());
  }

  // The host is left alone for all of a loop, but for a chance to interrupt it now and then.
  void repeat() override {
    unclocked_cycles_ += kCyclesPerIteration;
    if (unclocked_cycles_ >= kCyclesPerClockReading) {
      unclocked_cycles_ = 0;
      if (const auto now = std::chrono::steady_clock::now(); now >= next_interrupt_check_) {
        next_interrupt_check_ = now + kInterruptInterval;
        looping_.reset();
        pass_.host.check_interrupt();
      }
    }
    if (!looping_) looping_.emplace(pass_.host, std::numeric_limits<int64_t>::max());
  }

  void leave_kernels() override { looping_.reset(); }

  GuardPages guard_;
  bool is_profiled_;
  std::vector<std::byte*> scratch_;  // For each thread.
  int64_t scratch_bytes_;
  std::optional<Workspace> more_scratch_;  // Once a sized kernel needs more than the others.
  std::vector<void*> arguments_;
  std::vector<Job> sized_jobs_;
  const LaunchRun* last_run_ = nullptr;  // The one that `arguments_`, `jobs_` and `cycles_` are set up for.
  std::span<const Job> jobs_;
  int64_t cycles_ = 0;
  int64_t unclocked_cycles_ = 0;
  std::chrono::steady_clock::time_point next_interrupt_check_;
  std::optional<KernelsOnly> looping_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Plan& plan, GuardPages guard) : code_(runtime::load(plan.kernels)), guard_(guard) {}

  std::span<const KernelFunction> functions() const override { return code_.functions; }
  GuardPages guard_pages() const override { return guard_; }

  Prepared prepare(const Pass& pass, std::span<const Slot> results) const override {
    Prepared prepared;
    const int64_t bytes = guard_ == GuardPages::None ? pass.plan.prepared_bytes.value() : 0;
    place(results, pass, prepared.memory.emplace_back(bytes).data(), guard_, prepared.memory);
    // Not from the pool, which would keep memory that only this one run needs.
    const int threads = thread_count(pass);
    const Mapping workspace(workspace_bytes(pass, threads, guard_));
    CpuExecution(pass, workspace.data(), threads, guard_).run();
    return prepared;
  }

  void run(const Pass& pass, const Prepared& /*prepared*/) const override {
    const int threads = thread_count(pass);
    const Workspace workspace(pass.host.workspaces(), workspace_bytes(pass, threads, guard_));
    CpuExecution(pass, workspace.data(), threads, guard_).run();
  }

 private:
  LoadedCode code_;
  GuardPages guard_;
};

}  // namespace

std::unique_ptr<const Backend> cpu_backend(const Plan& plan, GuardPages guard) {
  return std::make_unique<CpuBackend>(plan, guard);
}

}  // namespace spotweld::runtime
