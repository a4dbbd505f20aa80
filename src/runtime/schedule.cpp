#include "runtime/schedule.h"

#include <algorithm>
#include <utility>

#include "support/overloaded.h"

namespace spotweld::runtime {

std::vector<Slot> slots_of(const Plan& plan, std::vector<int> buffers, Storage storage) {
  std::ranges::sort(buffers);
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  std::vector<Slot> slots;
  for (const int index : buffers) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.storage != storage) continue;
    slots.push_back({index, buffer.offset.value(), element_count(buffer.shape).value() * byte_size(buffer.dtype)});
  }
  return slots;
}

Schedule make_schedule(const Plan& plan, std::span<const Step> steps, int64_t arena_bytes,
                       std::span<const KernelFunction> functions, GuardPages guard) {
  Schedule schedule{.arena_bytes = arena_bytes};
  const auto scratch_of = [&](const step::Launch& launch) {
    return round_up(plan.kernels[launch.kernel].scratch_bytes.value(), kBufferAlignment);
  };
  LaunchRun run;
  std::vector<step::Release> releases;
  const auto end_run = [&] {
    if (run.job_count > 0) schedule.stages.emplace_back(run);
    schedule.wants_threads |= wants_threads(std::span(schedule.jobs).subspan(run.first_job));
    for (const step::Release& release : std::exchange(releases, {})) schedule.stages.emplace_back(release);
    run = {.first_job = schedule.jobs.size(), .first_argument = schedule.arguments.size()};
  };
  const Overloaded add{
      [&](const step::Launch& launch) {
        const CompiledKernel& kernel = plan.kernels[launch.kernel];
        schedule.launches.push_back(launch);
        schedule.jobs.push_back(
            {functions[launch.kernel], kernel.tasks.value(), kernel.cycles.value(), std::ssize(schedule.arguments)});
        schedule.arguments.insert(schedule.arguments.end(), launch.buffers.begin(), launch.buffers.end());
        schedule.scratch_bytes = std::max(schedule.scratch_bytes, scratch_of(launch));
        run.job_count += 1;
        run.argument_count += launch.buffers.size();
        run.cycles += kernel.cycles.value();
      },
      [&](const step::Allocate& allocate) { schedule.stages.emplace_back(allocate); },
      [&](const step::Alias& alias) { schedule.stages.emplace_back(alias); },
      [&](const step::Opaque& call) {
        end_run();
        schedule.stages.emplace_back(call);
      },
      [&](const step::Release& release) {
        releases.push_back(release);
        if (run.job_count == 0) end_run();
      },
  };
  for (const Step& any : steps) std::visit(add, any);
  end_run();

  if (guard == GuardPages::After) {
    for (size_t i = 0; i < schedule.jobs.size(); ++i) {
      schedule.jobs[i].scratch_offset = schedule.scratch_bytes - scratch_of(schedule.launches[i]);
    }
  }
  schedule.arena = slots_of(plan, schedule.arguments, Storage::Arena);
  for (const Slot& seed : slots_of(plan, schedule.arguments, Storage::Seed)) schedule.seeds.push_back(seed.buffer);
  return schedule;
}

}  // namespace spotweld::runtime
