// Loop nests: an axis cut into stretches of like steps, and a nest of axes cut into tasks.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cpu/emitter.h"

namespace spotweld::cpu {

// Steps that run the same code, each over `width` elements. With an `end`, the last may be cut short there.
struct Stretch {
  Expr start = 0;
  Expr steps = 1;
  int64_t width = 1;
  std::optional<Expr> end = std::nullopt;
};

struct Axis {
  std::vector<Stretch> stretches;
  int64_t specialized = 0;  // The copies of the kernel's code that are saved, since stretches need only parts of it.
  Expr steps() const;
  int64_t copies() const { return std::ssize(stretches) - specialized; }
};

// Steps of `width` elements, and a shorter one for what is left. If only the run knows how much that is, it is left to
// steps of `lanes`, which divides the width, and the last of those may be cut short.
Axis uniform_axis(const Expr& extent, int64_t width = 1, int lanes = 1);
// Likewise, but a rest that only the run knows is one step, cut short, with the same code as the others.
Axis ragged_axis(const Expr& extent, int64_t width);
// Likewise, but such a rest is taken in whole steps of falling powers of two.
Axis halving_axis(const Expr& extent, int64_t width);
// Like uniform_axis, but with stretches that end at the kernel's cuts along `var` (see cuts.h). The interior of a
// padded or concatenated tensor then runs with no masks.
Axis split_axis(const loops::Kernel& kernel, int var, int lanes, int unroll);

struct Step {
  Expr start;
  int64_t width = 1;
  Expr missing = 0;  // How many elements of the width turn out, at run time, to lie past the end. Never all.
  Expr count() const { return width - missing; }
};
// The vectors of a step: where each starts, and how many of its lanes are active. Only the last may lack elements.
std::vector<Step> vectors_of(const Step& step, int lanes);
// Runs `body` on the step without the vectors that it lacks altogether. Each number of them has code of its own.
void with_fitted_width(Emitter& emitter, const Step& step, int lanes, const std::function<void(const Step&)>& body);

// Runs steps [first, end) of the axis.
void for_each_step(Emitter& emitter, const Axis& axis, const Expr& first, const Expr& end,
                   const std::function<void(const Step&)>& body);
using NestBody = std::function<void(const std::vector<Step>&)>;
// Runs every combination of steps, the first axis outermost.
void for_each_step(Emitter& emitter, std::span<const Axis> axes, const NestBody& body);
// The same, shared out as tasks that are each worth dispatching. Returns their number.
Expr for_each_step_in_tasks(Emitter& emitter, std::span<const Axis> axes, double cycles_per_step, const NestBody& body);

}  // namespace spotweld::cpu
