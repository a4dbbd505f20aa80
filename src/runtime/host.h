// All that the runtime needs from outside. A Host serves one call, and holds that call's tensors and objects. It
// evaluates shapes, strides and offsets with the call's Sizes, at the time when it is asked.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "plan/plan.h"
#include "runtime/team_body.h"
#include "runtime/workspace.h"

namespace spotweld::runtime {

// What PyTorch's users may ask of the libraries. The defaults are PyTorch's.
struct GpuSettings {
  bool matmul_tf32 = false;
  bool convolution_tf32 = true;
  bool deterministic = false;
};

struct GpuPlace {
  int device = 0;
  void* stream = nullptr;
  GpuSettings settings = {};
};

class Host {
 public:
  virtual ~Host() = default;

  // These two return the address of the new tensor's first element.
  virtual void* allocate(const step::Allocate& allocate) = 0;
  virtual void* alias(const step::Alias& alias) = 0;
  // Sets addresses[b] for each result b that kernels or Alias steps use, which must have its buffer's layout.
  virtual void call(const step::Opaque& call, std::span<void*> addresses) = 0;
  virtual void release(const step::Release& release) = 0;
  // The host keeps both tensors alive for as long as a collective may touch them, even if the call ends before `wait`.
  virtual void start(const step::Start& start) {
    fail(ErrorKind::Unsupported, "{} needs torch.distributed, so a saved program cannot run it", start.name);
  }
  virtual void wait(const step::Wait& /*wait*/) {}
  virtual int64_t draw_seed() = 0;
  virtual WorkspacePool& workspaces() = 0;
  // Called many times a second while a loop runs. It throws to end the call.
  virtual void check_interrupt() {}
  // Told when an error ends the call. Only these launches may have run, in whole or in part.
  virtual void abandon(std::span<const step::Launch> /*begun*/) noexcept {}
  // While a profiler listens, a CPU's launches run one at a time, each within a call of `profile`.
  virtual bool is_profiled() { return false; }
  virtual void profile(const std::string& /*kernel*/, const std::function<void()>& launch) { launch(); }
  // If positive, a timed call predicts its launches' times on this many threads, with one.
  virtual int simulated_threads() { return 0; }

  // Only GPU plans ask for these two. The host's tensors are then on that device, and ready in that stream's order.
  virtual GpuPlace gpu() { broken_invariant("this host has no GPU"); }
  // Device memory at a multiple of 256. It may be dropped while work on the stream still uses it.
  virtual std::shared_ptr<void> borrow(int64_t /*bytes*/) { broken_invariant("this host has no GPU"); }

  // Asked at most once in a call, and only if the plan has work for several threads.
  virtual int thread_count() = 0;
  // The team may be smaller than asked for.
  virtual void fork_join(int threads, TeamBody body, void* context) = 0;
  // Between these two, only kernels run and only fork_join and workspaces are called, for roughly `cycles` on one core.
  virtual void enter_kernels(int64_t cycles) = 0;
  virtual void leave_kernels() = 0;
};

class KernelsOnly {
 public:
  KernelsOnly(Host& host, int64_t cycles) : host_(&host) { host.enter_kernels(cycles); }
  KernelsOnly(const KernelsOnly&) = delete;
  KernelsOnly& operator=(const KernelsOnly&) = delete;
  ~KernelsOnly() { host_->leave_kernels(); }

 private:
  Host* host_;
};

}  // namespace spotweld::runtime
