// The walk through a schedule's stages, which is the same on every device. Each back end adds its launches.
#pragma once

#include "runtime/backend.h"

namespace spotweld::runtime {

// Gives each slot its address: within `arena`, or against a guard page of its own, which `guarded` then holds.
void place(std::span<const Slot> slots, const Pass& pass, std::byte* arena, GuardPages guard,
           std::vector<Mapping>& guarded);

class Execution {
 public:
  Execution(const Execution&) = delete;
  Execution& operator=(const Execution&) = delete;
  virtual ~Execution() = default;

  void run();

 protected:
  Execution(const Pass& pass, std::byte* arena, GuardPages guard);

  // `nanoseconds` is empty, or receives the time of each of the run's launches.
  virtual void launch(const LaunchRun& run, std::span<int64_t> nanoseconds) = 0;
  // Copies the start of a buffer to this process's memory, once the launches so far have ended.
  virtual void read(int buffer, std::span<std::byte> to) = 0;
  // Comes between two iterations of a loop.
  virtual void repeat() = 0;
  // Comes before the host is called.
  virtual void leave_kernels() {}

  // Throws a fault of the schedule's launch at `position`. None of the run's later launches may have begun.
  [[noreturn]] void raise(size_t position, int32_t number);

  const Pass pass_;
  std::vector<Mapping> guarded_;

 private:
  int64_t element_of(int buffer);
  void perform(const Stage& stage);
  void launch_run(const LaunchRun& run);
  void jump(const step::Jump& jump);
  void read_size(const step::ReadSize& read);

  std::vector<int64_t> seeds_;
  size_t next_stage_ = 0;
  // The launches before these positions may have ended, and may have begun.
  size_t ended_ = 0;
  size_t begun_ = 0;
};

}  // namespace spotweld::runtime
