// The host of one call of a saved program.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/host.h"
#include "runtime/openmp.h"
#include "runtime/sizes.h"
#include "weld/host_functions.h"
#include "weld/tensor.h"

namespace spotweld::weld {

// The seeds that follow from one. Its copies draw from the same sequence, and may do so at the same time.
class SeedSequence {
 public:
  SeedSequence();  // Starts somewhere that the system picks.
  explicit SeedSequence(uint64_t seed) { restart(seed); }

  void restart(uint64_t seed);
  int64_t operator()() const;

 private:
  std::shared_ptr<std::atomic<uint64_t>> next_ = std::make_shared<std::atomic<uint64_t>>();
};

// What the one who calls a program may lend it.
struct Caller {
  int threads = 0;                             // 0 for runtime::default_thread_count().
  std::optional<runtime::OpenMp> openmp = {};  // Without it, the threads are Spotweld's own.
  std::function<int64_t()> draw_seed = {};     // Without it, seeds come from the system.
  std::function<void()> check_interrupt = {};  // Called now and then during a loop. It throws to end the call.
  // For a GPU. Without them, the call goes to the default stream of its arguments' device, with the driver's memory.
  std::optional<runtime::GpuPlace> place = {};
  std::function<std::shared_ptr<void>(int64_t bytes)> borrow = {};
  FindFunction find_function = {};
};

// `source` is in the CPU's memory or that GPU's. The copy has its layout.
Tensor copy_to_gpu(const Tensor& source, const Caller& caller, const runtime::GpuPlace& place);

class Call final : public runtime::Host {
 public:
  Call(const Plan& plan, const runtime::Sizes& sizes, const Caller& caller, runtime::WorkspacePool& workspaces,
       const runtime::GpuPlace& place);

  // For a plan with Opaque steps. Raises a Guard error unless the caller has a function for each.
  void expect(std::span<const HostCall> calls);

  std::span<void*> addresses() { return addresses_; }
  Tensor tensor(int buffer) const;
  void* bind(int buffer, Tensor tensor);
  // For an input that has its buffer's layout and device. Kernels write to it only if the plan says so.
  void lend(int buffer, const std::byte* data) { addresses_[buffer] = const_cast<std::byte*>(data); }
  std::span<const step::Launch> abandoned() const { return abandoned_; }

  // A tensor of the plan's device, laid out like `source`, which is in the CPU's memory or that device's.
  Tensor copy_to_device(const Tensor& source);

  void* allocate(const step::Allocate& allocate) override;
  void* alias(const step::Alias& alias) override;
  void call(const step::Opaque& call, std::span<void*> addresses) override;
  void release(const step::Release& release) override { tensors_[release.buffer].reset(); }
  int64_t draw_seed() override;
  void check_interrupt() override;
  void abandon(std::span<const step::Launch> begun) noexcept override { abandoned_ = begun; }
  runtime::WorkspacePool& workspaces() override { return workspaces_; }
  runtime::GpuPlace gpu() override { return place_; }
  std::shared_ptr<void> borrow(int64_t bytes) override;
  int thread_count() override;
  void fork_join(int threads, runtime::TeamBody body, void* context) override;
  void enter_kernels(int64_t /*cycles*/) override {}
  void leave_kernels() override {}

 private:
  const HostCall& described(const step::Opaque& call) const;

  const Plan& plan_;
  const runtime::Sizes& sizes_;
  const Caller& caller_;
  runtime::WorkspacePool& workspaces_;
  runtime::GpuPlace place_;
  std::vector<std::optional<Tensor>> tensors_;  // None for one that was lent.
  std::vector<void*> addresses_;
  std::span<const step::Launch> abandoned_;
  std::span<const HostCall> calls_;
};

}  // namespace spotweld::weld
