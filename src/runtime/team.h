// Runs consecutive launches, in one parallel region where threads pay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "plan/abi.h"
#include "runtime/host.h"

namespace spotweld::runtime {

// A launch with its sizes worked out.
struct Job {
  KernelFunction function = nullptr;
  int64_t tasks = 1;
  int64_t cycles = 0;
  int64_t first_argument = 0;  // Where its buffers start in Batch::arguments.
  int64_t scratch_offset = 0;
  int64_t grain = 1;
};

struct Batch {
  std::span<const Job> jobs;
  std::span<void* const> arguments;
  std::span<std::byte* const> scratch;  // One for each thread that may be used.
  std::span<int64_t> nanoseconds;       // If not empty, receives each job's time.
};

struct JobFault {
  size_t job = 0;
  int32_t number = 0;
};

// Whether threads would save these jobs more than starting them costs.
bool wants_threads(std::span<const Job> jobs);

// Runs the jobs in order, and stops after the first that faults.
std::optional<JobFault> run_batch(const Batch& batch, Host& host);
// Likewise, but one thread runs the shares of a team of `threads` in turn. A job's time is that of its longest share.
std::optional<JobFault> simulate_batch(const Batch& batch, int threads);

}  // namespace spotweld::runtime
