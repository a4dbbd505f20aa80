// Loop nests: an axis cut into stretches of like steps, and a nest of axes cut into tasks.
#pragma once

#include <functional>
#include <vector>

#include "cpu/emitter.h"

namespace spotweld::cpu {

// Steps that run the same code, each over `width` elements.
struct Stretch {
  int64_t start = 0;
  int64_t steps = 1;
  int64_t width = 1;
};

struct Axis {
  std::vector<Stretch> stretches;
  int64_t steps() const;
};

// Steps of `width` elements, and a shorter one for what is left.
Axis uniform_axis(int64_t extent, int64_t width = 1);
// Like uniform_axis, but with stretches that end near where the kernel's conditions on `var` change, at multiples of
// `lanes`. The interior of a padded or concatenated tensor then runs with no masks.
Axis split_axis(const loops::Kernel& kernel, int var, int lanes, int unroll);

struct Step {
  Expr start;
  int64_t width = 1;
};
// The vectors of a step: where each starts, and how many of its lanes are active.
std::vector<Step> vectors_of(const Step& step, int lanes);

// Runs steps [first, end) of the axis.
void for_each_step(Emitter& emitter, const Axis& axis, const Expr& first, const Expr& end,
                   const std::function<void(const Step&)>& body);
using NestBody = std::function<void(const std::vector<Step>&)>;
// Runs every combination of steps, the first axis outermost.
void for_each_step(Emitter& emitter, std::span<const Axis> axes, const NestBody& body);
// The same, shared out as tasks that are each worth dispatching. Returns their number.
int64_t for_each_step_in_tasks(Emitter& emitter, std::span<const Axis> axes, double cycles_per_step,
                               const NestBody& body);

}  // namespace spotweld::cpu
