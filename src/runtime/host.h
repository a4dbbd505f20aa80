// All that the runtime needs from outside. A Host serves one call, and holds that call's tensors and objects. It
// evaluates shapes, strides and offsets with the call's Sizes, at the time when it is asked.
#pragma once

#include <cstdint>
#include <span>

#include "plan/plan.h"
#include "runtime/workspace.h"

namespace spotweld::runtime {

// Runs once on each of `size` threads, all at the same time. The caller's thread is number 0.
using TeamBody = void (*)(void* context, int thread, int size);

class Host {
 public:
  virtual ~Host() = default;

  // These two return the address of the new tensor's first element.
  virtual void* allocate(const step::Allocate& allocate) = 0;
  virtual void* alias(const step::Alias& alias) = 0;
  // Sets addresses[b] for each result b that kernels or Alias steps use, which must have its buffer's layout.
  virtual void call(const step::Opaque& call, std::span<void*> addresses) = 0;
  virtual void release(const step::Release& release) = 0;
  virtual int64_t draw_seed() = 0;
  virtual WorkspacePool& workspaces() = 0;
  // Called many times a second while a loop runs. It throws to end the call.
  virtual void check_interrupt() {}

  // Asked at most once in a call, and only if the plan has work for several threads.
  virtual int thread_count() = 0;
  // The team may be smaller than asked for.
  virtual void fork_join(int threads, TeamBody body, void* context) = 0;
  // Between these two, only kernels run and only fork_join and workspaces are called, for roughly `cycles` on one core.
  virtual void enter_kernels(int64_t cycles) = 0;
  virtual void leave_kernels() = 0;
};

}  // namespace spotweld::runtime
