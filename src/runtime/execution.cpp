#include "runtime/execution.h"

#include <algorithm>
#include <utility>

#include "support/overloaded.h"

namespace spotweld::runtime {

void place(std::span<const Slot> slots, const Pass& pass, std::byte* arena, GuardPages guard,
           std::vector<Mapping>& guarded) {
  const Slot* last = nullptr;
  for (const Slot& slot : slots) {
    if (guard != GuardPages::None) {
      pass.addresses[slot.buffer] = guarded.emplace_back(pass.sizes(slot.bytes), guard).data();
    } else {
      const bool repeats = last != nullptr && last->offset == slot.offset;
      pass.addresses[slot.buffer] = repeats ? pass.addresses[last->buffer] : arena + pass.sizes(slot.offset);
    }
    last = &slot;
  }
}

Execution::Execution(const Pass& pass, std::byte* arena, GuardPages guard)
    : pass_(pass), seeds_(pass.schedule.seeds.size()) {
  place(pass.schedule.arena, pass, arena, guard, guarded_);
  for (size_t i = 0; i < seeds_.size(); ++i) {
    seeds_[i] = pass.host.draw_seed();
    pass.addresses[pass.schedule.seeds[i]] = &seeds_[i];
  }
  for (const int buffer : pass.schedule.size_lists) pass.addresses[buffer] = pass.sizes.values.data();
}

void Execution::run() {
  try {
    while (next_stage_ < pass_.schedule.stages.size()) perform(pass_.schedule.stages[next_stage_++]);
  } catch (...) {
    leave_kernels();
    pass_.host.abandon(std::span(pass_.schedule.launches).first(begun_));
    throw;
  }
}

void Execution::perform(const Stage& stage) {
  if (!std::holds_alternative<LaunchRun>(stage) && !std::holds_alternative<step::Jump>(stage)) leave_kernels();
  Host& host = pass_.host;
  std::visit(Overloaded{
                 [&](const LaunchRun& run) { launch_run(run); },
                 [&](const step::Jump& step) { jump(step); },
                 [&](const step::ReadSize& step) { read_size(step); },
                 [&](const step::Require& guard) { pass_.sizes.require(guard); },
                 [&](const step::Allocate& allocate) { pass_.addresses[allocate.buffer] = host.allocate(allocate); },
                 [&](const step::Alias& alias) { pass_.addresses[alias.buffer] = host.alias(alias); },
                 [&](const step::Opaque& call) { host.call(call, pass_.addresses); },
                 [&](const step::Start& start) { host.start(start); },
                 [&](const step::Wait& wait) { host.wait(wait); },
                 [&](const step::Release& release) { host.release(release); },
             },
             stage);
}

void Execution::launch_run(const LaunchRun& run) {
  ended_ = std::exchange(begun_, std::max(begun_, run.first_job + run.job_count));
  const std::span<int64_t> times = pass_.nanoseconds;
  launch(run, times.empty() ? times : times.subspan(run.first_job, run.job_count));
}

void Execution::raise(size_t position, int32_t number) {
  const step::Launch& launch = pass_.schedule.launches[position];
  ensure(number >= 0 && number < std::ssize(launch.faults), "a kernel reported a fault that its launch does not list");
  begun_ = std::max(ended_, position + 1);
  throw Error(launch.faults[number].kind, launch.faults[number].message);
}

// The first element of a Bool or I64 buffer.
int64_t Execution::element_of(int buffer) {
  int64_t value = 0;
  read(buffer, std::as_writable_bytes(std::span(&value, 1)).first(byte_size(pass_.plan.buffers[buffer].dtype)));
  return value;
}

void Execution::jump(const step::Jump& jump) {
  const int64_t choice = jump.selector >= 0 ? element_of(jump.selector) : 0;
  const size_t target = jump.targets[std::min<uint64_t>(choice, jump.targets.size() - 1)];
  if (target < std::exchange(next_stage_, target)) repeat();
}

void Execution::read_size(const step::ReadSize& read) {
  const int64_t value = element_of(read.buffer);
  const Range range = pass_.plan.sizes[read.size].range;
  if (value < range.lo || value > range.hi) {
    fail(read.fault.kind, "{}: {} is not between {} and {}", read.fault.message, value, range.lo, range.hi);
  }
  pass_.sizes.values[read.size] = value;
}

}  // namespace spotweld::runtime
