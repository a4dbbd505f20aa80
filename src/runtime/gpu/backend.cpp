// Runs a plan's kernels on the host's stream, in the host's device memory.
#include <cstring>

#include "runtime/execution.h"
#include "runtime/gpu/queue.h"

namespace spotweld::runtime {
namespace {

std::byte* start_of(const std::shared_ptr<void>& memory) { return static_cast<std::byte*>(memory.get()); }

class GpuExecution final : public Execution {
 public:
  // `repeats` says that other calls launch the same kernels at the same sizes.
  GpuExecution(const Pass& pass, const std::shared_ptr<void>& arena, gpu::Queue& queue, bool repeats)
      : Execution(pass, start_of(arena), GuardPages::None), queue_(queue), repeats_(repeats) {}

 private:
  void launch(const LaunchRun& run, std::span<int64_t> nanoseconds) override {
    queue_.launch(std::span(pass_.schedule.launches).subspan(run.first_job, run.job_count), pass_.addresses,
                  pass_.sizes, repeats_, nanoseconds);
  }

  void read(int buffer, std::span<std::byte> to) override {
    if (is_in_host_memory(pass_.plan.buffers[buffer])) {
      std::memcpy(to.data(), pass_.addresses[buffer], to.size());
    } else {
      queue_.read(to.data(), pass_.addresses[buffer], to.size());
    }
  }

  void repeat() override { pass_.host.check_interrupt(); }

  gpu::Queue& queue_;
  bool repeats_;
};

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(const Plan& plan) : functions_(plan.kernels.size()) {}

  std::span<const KernelFunction> functions() const override { return functions_; }
  void load(const Plan& plan, const GpuPlace& place) const override { loaded_.load_all(plan, place); }

  Prepared prepare(const Pass& pass, std::span<const Slot> results) const override {
    gpu::Queue queue(pass.plan, loaded_, pass.host);
    queue.refuse_capture("is the first with these weights; call the program once before capturing");
    Prepared prepared{.device_memory = pass.host.borrow(pass.plan.prepared_bytes.value()), .stream = queue.stream()};
    place(results, pass, start_of(prepared.device_memory), GuardPages::None, prepared.memory);
    const std::shared_ptr<void> arena = pass.host.borrow(pass.sizes(pass.schedule.arena_bytes));
    GpuExecution(pass, arena, queue, false).run();
    prepared.ready = queue.mark();
    return prepared;
  }

  void run(const Pass& pass, const Prepared& prepared) const override {
    gpu::Queue queue(pass.plan, loaded_, pass.host);
    if (!pass.schedule.seeds.empty()) queue.refuse_capture("draws random numbers, which every replay would repeat");
    queue.wait_for(prepared.ready, prepared.stream);
    const int64_t bytes = pass.sizes(pass.schedule.arena_bytes);
    const std::shared_ptr<void> arena = bytes > 0 ? pass.host.borrow(bytes) : nullptr;
    GpuExecution(pass, arena, queue, pass.plan.sizes.empty()).run();
    try {
      queue.finish();
    } catch (...) {
      pass.host.abandon(pass.schedule.launches);
      throw;
    }
  }

 private:
  std::vector<KernelFunction> functions_;
  mutable gpu::LoadedSet loaded_;  // It has a lock of its own.
};

}  // namespace

std::unique_ptr<const Backend> gpu_backend(const Plan& plan) { return std::make_unique<GpuBackend>(plan); }

}  // namespace spotweld::runtime
