#include "cpu/nest.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

constexpr double kTaskCycles = 1000;  // Hides the divisions that turn a task's number into coordinates.
constexpr size_t kMaxCuts = 4;        // Each repeats the body's code.
constexpr int64_t kMaxCutBodyCost = 200;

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

int64_t Axis::steps() const {
  int64_t count = 0;
  for (const Stretch& stretch : stretches) count += stretch.steps;
  return count;
}

Axis uniform_axis(int64_t extent, int64_t width) {
  Axis axis;
  append(axis, 0, extent, width);
  return axis;
}

Axis split_axis(const loops::Kernel& kernel, int var, int lanes, int unroll) {
  const int64_t extent = kernel.extents[var].value();
  std::set<int64_t> cuts;
  for (const loops::Instr& instr : kernel.body) {
    const int64_t slope = coefficient(instr.index, VarKind::Loop, var).value_or(0);
    if (!instr.is<loops::ins::Holds>() || instr.index.vars().size() != 1 || slope == 0) continue;
    // The first value for which the condition differs from that for the one before.
    const Expr change =
        slope > 0 ? ceil_div(-instr.index.offset(), slope) : floor_div(instr.index.offset(), -slope) + 1;
    cuts.insert(floor_div(change, lanes).value() * lanes);
    cuts.insert(ceil_div(change, lanes).value() * lanes);
  }
  std::erase_if(cuts, [&](int64_t cut) { return cut <= 0 || cut >= extent; });
  if (cuts.size() > kMaxCuts || cost_of(kernel.body) > kMaxCutBodyCost) cuts.clear();
  cuts.insert(extent);
  Axis axis;
  int64_t start = 0;
  for (const int64_t cut : cuts) {
    append(axis, start, cut, int64_t{lanes} * unroll);
    start = cut;
  }
  return axis;
}

std::vector<Step> vectors_of(const Step& step, int lanes) {
  std::vector<Step> vectors;
  for (int64_t done = 0; done < step.width; done += lanes) {
    vectors.push_back({step.start + done, std::min<int64_t>(lanes, step.width - done)});
  }
  return vectors;
}

void for_each_step(Emitter& emitter, const Axis& axis, const Expr& first, const Expr& end,
                   const std::function<void(const Step&)>& body) {
  int64_t before = 0;
  for (const Stretch& stretch : axis.stretches) {
    const Expr from = max(first - before, 0);
    const Expr to = min(end - before, stretch.steps);
    const auto run = [&] {
      emitter.loop(from, to, {0, stretch.steps - 1},
                   [&](const Expr& step) { body({step * stretch.width + stretch.start, stretch.width}); });
    };
    if (axis.stretches.size() == 1) return run();
    emitter.when_positive(to - from, run);
    before += stretch.steps;
  }
}

void for_each_step(Emitter& emitter, std::span<const Axis> axes, const NestBody& body) {
  std::vector<Step> steps;
  nest(emitter, axes, {}, steps, body);
}

int64_t for_each_step_in_tasks(Emitter& emitter, std::span<const Axis> axes, double cycles_per_step,
                               const NestBody& body) {
  // A task takes one step of each outer axis, a chunk of the next, and all of the rest.
  size_t shared = axes.size();
  double cycles = cycles_per_step;
  while (shared > 0 && cycles * static_cast<double>(axes[shared - 1].steps()) <= kTaskCycles) {
    cycles *= static_cast<double>(axes[--shared].steps());
  }
  const auto chunk = static_cast<int64_t>(std::ceil(kTaskCycles / cycles));
  Shape counts;
  for (const Axis& axis : axes.first(shared)) counts.emplace_back(axis.steps());
  if (shared > 0) counts.back() = ceil_div(counts.back(), chunk);
  const int64_t tasks = element_count(counts).value();
  emitter.for_each_task(tasks, [&](const Expr& task) {
    std::vector<std::pair<Expr, Expr>> ranges;
    for (const Expr& coordinate : delinearize(task, counts)) {
      const int64_t length = ranges.size() + 1 == shared ? chunk : 1;
      const Expr first = emitter.name(coordinate) * length;
      ranges.emplace_back(first, min(first + length, axes[ranges.size()].steps()));
    }
    std::vector<Step> steps;
    nest(emitter, axes, ranges, steps, body);
  });
  return tasks;
}

}  // namespace spotweld::cpu
