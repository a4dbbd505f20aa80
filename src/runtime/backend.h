// What differs between devices when a plan runs: how its code is loaded, where its memory comes from, and how a kernel
// is launched.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/host.h"
#include "runtime/schedule.h"
#include "runtime/sizes.h"

namespace spotweld::runtime {

// What the prepare steps computed from one set of constant inputs.
struct Prepared {
  std::vector<Mapping> memory;
  std::vector<void*> addresses;  // Of the Prepared buffers, in the order in which the prepare steps first use them.
  // On a GPU, the memory is the host's, and holds the results once `stream` has passed the event `ready`.
  std::shared_ptr<void> device_memory = {};
  std::shared_ptr<void> ready = {};
  void* stream = nullptr;
};

// One pass through a schedule: a call, or the prepare steps. Executable::run explains the members.
struct Pass {
  const Plan& plan;
  const Schedule& schedule;
  std::span<void*> addresses;
  Sizes& sizes;
  Host& host;
  std::span<int64_t> nanoseconds = {};
};

// It serves the one plan that it was made for, on any number of threads at once.
class Backend {
 public:
  virtual ~Backend() = default;

  // For each kernel, what this process calls, or null if it runs elsewhere.
  virtual std::span<const KernelFunction> functions() const = 0;
  virtual GuardPages guard_pages() const { return GuardPages::None; }
  // Does the loading that the first call would have to.
  virtual void load(const Plan& /*plan*/, const GpuPlace& /*place*/) const {}
  // Gives `results` memory that lasts, and runs the prepare steps.
  virtual Prepared prepare(const Pass& pass, std::span<const Slot> results) const = 0;
  virtual void run(const Pass& pass, const Prepared& prepared) const = 0;
};

std::unique_ptr<const Backend> cpu_backend(const Plan& plan, GuardPages guard);
std::unique_ptr<const Backend> gpu_backend(const Plan& plan);

}  // namespace spotweld::runtime
