#include "runtime/schedule.h"

#include <algorithm>
#include <map>
#include <utility>

#include "support/overloaded.h"

namespace spotweld::runtime {
namespace {

// Enough to be worth a new parallel region, which takes as long as touching a hundredth of it.
constexpr int64_t kMinSpentBytes = 4 << 20;

bool is_sized(const CompiledKernel& kernel) {
  return !kernel.tasks.is_constant() || !kernel.cycles.is_constant() || !kernel.scratch_bytes.is_constant() ||
         !kernel.grain.is_constant();
}

void add_sized(LaunchRun& run, int kernel) {
  const auto known = std::ranges::find(run.sized, kernel, &SizedKernel::kernel);
  (known != run.sized.end() ? *known : run.sized.emplace_back(SizedKernel{kernel, {}})).jobs.push_back(run.job_count);
}

// For each step, the tensors among the inputs that it is the last to use.
std::vector<std::vector<int>> last_uses_of_inputs(const Plan& plan, std::span<const Step> steps) {
  std::vector<bool> unseen(plan.buffers.size());
  for (const int input : plan.inputs) unseen[input] = plan.buffers[input].storage == Storage::Tensor;
  for (const std::vector<int>* kept : {&plan.outputs, &plan.written}) {
    for (const int buffer : *kept) unseen[buffer] = false;
  }
  const Overloaded buffers_of{
      [](const step::Launch& launch) { return launch.buffers; },
      [](const step::Opaque& call) { return call.operands; },
      [](const step::Alias& alias) { return std::vector{alias.base}; },
      [](const step::ReadSize& read) { return std::vector{read.buffer}; },
      [](const step::Start& start) { return std::vector{start.source, start.target}; },
      [](const auto&) { return std::vector<int>(); },
  };
  std::vector<std::vector<int>> uses(steps.size());
  for (size_t position = steps.size(); position-- > 0;) {
    for (const int buffer : std::visit(buffers_of, steps[position])) {
      if (unseen[buffer]) uses[position].push_back(buffer);
      unseen[buffer] = false;
    }
  }
  return uses;
}

}  // namespace

std::vector<Slot> slots_of(const Plan& plan, std::vector<int> buffers, Storage storage) {
  std::ranges::sort(buffers);
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  std::vector<Slot> slots;
  for (const int index : buffers) {
    const Buffer& buffer = plan.buffers[index];
    if (buffer.storage != storage) continue;
    slots.push_back({index, buffer.offset, element_count(buffer.shape) * byte_size(buffer.dtype)});
  }
  return slots;
}

Schedule make_schedule(const Plan& plan, std::span<const Step> steps, const Expr& arena_bytes,
                       std::span<const KernelFunction> functions, GuardPages guard) {
  Schedule schedule{.arena_bytes = arena_bytes};
  const auto scratch_of = [&](const step::Launch& launch) {
    const CompiledKernel& kernel = plan.kernels[launch.kernel];
    return is_sized(kernel) ? 0 : round_up(kernel.scratch_bytes.value(), kBufferAlignment);
  };
  LaunchRun run;
  std::vector<step::Release> releases;
  const auto end_run = [&] {
    if (run.job_count > 0) schedule.stages.emplace_back(run);
    schedule.wants_threads |= !run.sized.empty() || wants_threads(std::span(schedule.jobs).subspan(run.first_job));
    for (const step::Release& release : std::exchange(releases, {})) schedule.stages.emplace_back(release);
    run = {.first_job = schedule.jobs.size(), .first_argument = schedule.arguments.size()};
  };
  // A caller may have handed its inputs over, as a backward pass does. New results can then take their memory.
  std::vector<int> spent;
  int64_t spent_bytes = 0;
  const auto release_spent = [&] {
    if (spent_bytes < kMinSpentBytes || plan.architecture != 0) return;
    for (const int input : std::exchange(spent, {})) releases.push_back({input});
    spent_bytes = 0;
    end_run();
  };
  const Overloaded add{
      [&](const step::Launch& launch) {
        const CompiledKernel& kernel = plan.kernels[launch.kernel];
        if (kernel.builtin) end_run();  // It starts threads itself, so it is a run of its own.
        schedule.launches.push_back(launch);
        const bool sized = is_sized(kernel);
        if (sized) add_sized(run, launch.kernel);
        schedule.jobs.push_back({functions[launch.kernel], sized ? 0 : kernel.tasks.value(),
                                 sized ? 0 : kernel.cycles.value(), std::ssize(schedule.arguments), 0,
                                 sized ? 1 : kernel.grain.value()});
        schedule.arguments.insert(schedule.arguments.end(), launch.buffers.begin(), launch.buffers.end());
        schedule.scratch_bytes = std::max(schedule.scratch_bytes, scratch_of(launch));
        run.job_count += 1;
        run.argument_count += launch.buffers.size();
        run.cycles += schedule.jobs.back().cycles;
        if (!kernel.builtin) return;
        schedule.wants_threads = true;
        end_run();
      },
      [&](const step::Allocate& allocate) {
        release_spent();
        schedule.stages.emplace_back(allocate);
      },
      [&](const step::Alias& alias) { schedule.stages.emplace_back(alias); },
      [&](const step::Require& guard) { schedule.stages.emplace_back(guard); },
      [&](const step::Release& release) {
        releases.push_back(release);
        if (run.job_count == 0) end_run();
      },
      [&](const auto& after_launches) {
        end_run();
        schedule.stages.emplace_back(after_launches);
      },
  };
  std::map<size_t, int> labels;  // From a step that a jump goes to, to its stage.
  std::vector<int> selectors;
  for (const Step& any : steps) {
    const auto* jump = std::get_if<step::Jump>(&any);
    if (jump == nullptr) continue;
    for (const int target : jump->targets) labels[target] = 0;
    if (jump->selector >= 0) selectors.push_back(jump->selector);
  }
  const std::vector<std::vector<int>> last_uses = last_uses_of_inputs(plan, steps);
  for (size_t position = 0; position <= steps.size(); ++position) {
    if (labels.contains(position)) {
      end_run();
      labels[position] = static_cast<int>(schedule.stages.size());
    }
    if (position == steps.size()) break;
    std::visit(add, steps[position]);
    for (const int input : last_uses[position]) {
      spent.push_back(input);
      spent_bytes += estimate(element_count(plan.buffers[input].shape)) * byte_size(plan.buffers[input].dtype);
    }
  }
  end_run();
  for (Stage& stage : schedule.stages) {
    auto* jump = std::get_if<step::Jump>(&stage);
    if (jump != nullptr)
      std::ranges::transform(jump->targets, jump->targets.begin(), [&](int to) { return labels[to]; });
  }

  if (guard == GuardPages::After) {
    for (size_t i = 0; i < schedule.jobs.size(); ++i) {
      schedule.jobs[i].scratch_offset = schedule.scratch_bytes - scratch_of(schedule.launches[i]);
    }
  }
  selectors.insert(selectors.end(), schedule.arguments.begin(), schedule.arguments.end());
  schedule.arena = slots_of(plan, std::move(selectors), Storage::Arena);
  std::ranges::sort(schedule.arena, {}, [](const Slot& slot) { return slot.offset.hash(); });
  for (const Slot& list : slots_of(plan, schedule.arguments, Storage::Sizes))
    schedule.size_lists.push_back(list.buffer);
  for (const Slot& seed : slots_of(plan, schedule.arguments, Storage::Seed)) schedule.seeds.push_back(seed.buffer);
  return schedule;
}

}  // namespace spotweld::runtime
