#include "cpu/nest.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/cuts.h"

namespace spotweld::cpu {
namespace {

constexpr double kTaskCycles = 1000;       // Hides the divisions that turn a task's number into coordinates.
constexpr double kSizedTaskCycles = 4000;  // The same where they are by sizes, which no multiplication replaces.

void append(Axis& axis, int64_t start, int64_t end, int64_t width) {
  const int64_t steps = (end - start) / width;
  if (steps > 0) axis.stretches.push_back({start, steps, width});
  if (start + steps * width < end) axis.stretches.push_back({start + steps * width, 1, (end - start) % width});
}

// The outer axes each take their range of steps, and the rest all of theirs.
void nest(Emitter& emitter, std::span<const Axis> axes, const std::vector<std::pair<Expr, Expr>>& ranges,
          std::vector<Step>& steps, const NestBody& body) {
  const size_t depth = steps.size();
  if (depth == axes.size()) return body(steps);
  const auto [first, end] = depth < ranges.size() ? ranges[depth] : std::pair<Expr, Expr>(0, axes[depth].steps());
  for_each_step(emitter, axes[depth], first, end, [&](const Step& step) {
    steps.push_back(step);
    nest(emitter, axes, ranges, steps, body);
    steps.pop_back();
  });
}

}  // namespace

Expr Axis::steps() const {
  Expr count = 0;
  for (const Stretch& stretch : stretches) count = count + stretch.steps;
  return count;
}

Axis uniform_axis(const Expr& extent, int64_t width, int lanes) {
  Axis axis;
  if (extent.is_constant()) {
    append(axis, 0, extent.value(), width);
    return axis;
  }
  const Expr full = floor_div(extent, width);
  const Expr rest = mod(extent, width);
  if (full != 0) axis.stretches.push_back({0, full, width});
  if (rest == 0) return axis;
  axis.stretches.push_back({full * width, ceil_div(rest, lanes), lanes});
  if (mod(rest, lanes) != 0) axis.stretches.back().end = extent;
  return axis;
}

Axis ragged_axis(const Expr& extent, int64_t width) {
  if (extent.is_constant() || mod(extent, width) == 0) return uniform_axis(extent, width);
  return {{{0, ceil_div(extent, width), width, extent}}};
}

Axis halving_axis(const Expr& extent, int64_t width) {
  if (extent.is_constant()) return uniform_axis(extent, width);
  Axis axis;
  Expr start = 0;
  for (Expr rest = extent; width > 0; width = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(width - 1)))) {
    const Expr steps = floor_div(rest, width);
    if (steps != 0) axis.stretches.push_back({start, steps, width});
    start = start + steps * width;
    rest = mod(rest, width);
  }
  return axis;
}

Axis split_axis(const loops::Kernel& kernel, int var, int lanes, int unroll) {
  if (!kernel.extents[var].is_constant()) return uniform_axis(kernel.extents[var], int64_t{lanes} * unroll, lanes);
  const Cuts cuts = find_cuts(kernel, var, lanes);
  Axis axis;
  for (int64_t start = 0; const int64_t end : cuts.ends) {
    append(axis, start, end, int64_t{lanes} * unroll);
    start = end;
  }
  axis.specialized = std::ssize(cuts.ends) - cuts.copies;
  return axis;
}

std::vector<Step> vectors_of(const Step& step, int lanes) {
  std::vector<Step> vectors;
  for (int64_t done = 0; done < step.width; done += lanes) {
    vectors.push_back({step.start + done, std::min<int64_t>(lanes, step.width - done)});
  }
  vectors.back().missing = step.missing;
  return vectors;
}

void with_fitted_width(Emitter& emitter, const Step& step, int lanes, const std::function<void(const Step&)>& body) {
  if (step.missing == 0) return body(step);
  const Expr missing = emitter.name(step.missing);
  emitter.when_positive(1 - missing, [&] { body({step.start, step.width}); });
  for (int64_t dropped = 0; dropped < step.width; dropped += lanes) {
    const Expr rest = missing - dropped;
    emitter.when_positive(min(rest + (dropped == 0 ? 0 : 1), lanes - rest),
                          [&] { body({step.start, step.width - dropped, rest}); });
  }
}

void for_each_step(Emitter& emitter, const Axis& axis, const Expr& first, const Expr& end,
                   const std::function<void(const Step&)>& body) {
  Expr before = 0;
  for (const Stretch& stretch : axis.stretches) {
    const Expr from = max(first - before, 0);
    const Expr to = min(end - before, stretch.steps);
    const auto run = [&] {
      emitter.loop(from, to, {0, stretch.steps.range().hi - 1}, [&](const Expr& step) {
        const Expr start = step * stretch.width + stretch.start;
        body({start, stretch.width, stretch.end ? max(start + stretch.width - *stretch.end, 0) : 0});
      });
    };
    if (axis.stretches.size() == 1 && stretch.steps.range().lo > 0) return run();
    emitter.when_positive(to - from, run);
    before = before + stretch.steps;
  }
}

void for_each_step(Emitter& emitter, std::span<const Axis> axes, const NestBody& body) {
  std::vector<Step> steps;
  nest(emitter, axes, {}, steps, body);
}

Expr for_each_step_in_tasks(Emitter& emitter, std::span<const Axis> axes, double cycles_per_step,
                            const NestBody& body) {
  // A task takes one step of each outer axis, a chunk of the next, and all of the rest. Sizes may decide which is
  // which.
  const bool sized = std::ranges::any_of(axes, [](const Axis& axis) { return !axis.steps().is_constant(); });
  const double task_cycles = sized ? kSizedTaskCycles : kTaskCycles;
  size_t shared = axes.size();
  double cycles = cycles_per_step;
  for (; shared > 0; --shared) {
    const Expr steps = axes[shared - 1].steps();
    if (!steps.is_constant() || cycles * static_cast<double>(steps.value()) > task_cycles) break;
    cycles *= static_cast<double>(steps.value());
  }
  Shape chunks(shared);
  Shape counts(shared);
  Expr chunk = static_cast<int64_t>(std::ceil(task_cycles / cycles));
  for (size_t k = shared; k-- > 0;) {
    chunks[k] = chunk;
    counts[k] = ceil_div(axes[k].steps(), chunk);
    chunk = max(floor_div(chunk, max(axes[k].steps(), 1)), 1);
  }
  const Expr tasks = max(element_count(counts), 0);
  emitter.for_each_task(tasks, [&](const Expr& task) {
    std::vector<std::pair<Expr, Expr>> ranges;
    for (const Expr& coordinate : delinearize(task, counts)) {
      const Expr& length = chunks[ranges.size()];
      const Expr first = emitter.name(coordinate) * length;
      const bool single = sized && length == 1;
      ranges.emplace_back(first, single ? first + 1 : min(first + length, axes[ranges.size()].steps()));
    }
    std::vector<Step> steps;
    nest(emitter, axes, ranges, steps, body);
  });
  return tasks;
}

}  // namespace spotweld::cpu
