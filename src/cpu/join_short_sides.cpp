// A transpose moves square tiles, which a short side would leave half empty: the 9 taps of a filter, say. Such a
// variable is joined with the one that continues it in memory. The other accesses then divide, but once for each line.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/schedule.h"
#include "loops/analysis.h"
#include "loops/reindex.h"

namespace spotweld::cpu {
namespace {

using loops::Kernel;

constexpr int64_t kMaxShortSide = 63;  // A longer one wastes at most a fifth of its tiles.

Kernel join(const Kernel& kernel, int outer, int inner) {
  const Expr& side = kernel.extents[inner];
  Shape extents = kernel.extents;
  extents[inner] = side * extents[outer];
  extents.erase(extents.begin() + outer);
  Coords vars = counters(VarKind::Loop, extents);
  vars.insert(vars.begin() + outer, 0);
  vars[outer] = floor_div(vars[inner], side);
  vars[inner] = mod(vars[inner], side);
  return reindex(kernel, std::move(extents), kernel.parallel - 1, vars);
}

void join_sides(Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target) {
  for (Kernel& stage : kernel.stages) join_sides(stage, buffers, target);
  const auto is_short = [&](const Expr& extent) {
    return extent.is_constant() && extent.value() <= kMaxShortSide && extent.value() % (target.vector_bytes() / 4) != 0;
  };
  if (kernel.has_row() || kernel.scatters || kernel.rank() < 3 || std::ranges::none_of(kernel.extents, is_short) ||
      !std::ranges::all_of(kernel.extents, &Expr::is_constant) || !transposes(kernel)) {
    return;
  }
  for (const loops::Access& access : accesses(kernel)) {
    const auto inner = std::ranges::find(access.strides, 1) - access.strides.begin();
    if (inner == kernel.rank() || !is_short(kernel.extents[inner])) continue;
    const auto outer = std::ranges::find(access.strides, kernel.extents[inner].value()) - access.strides.begin();
    if (outer == kernel.rank() || outer == inner) continue;
    Kernel joined = join(kernel, static_cast<int>(outer), static_cast<int>(inner));
    const Schedule schedule = choose_schedule(joined, buffers, target);
    if (schedule.family == Family::Transposed && schedule.cycles < choose_schedule(kernel, buffers, target).cycles)
      kernel = std::move(joined);
    return;
  }
}

}  // namespace

loops::Program join_short_sides(loops::Program program, const Target& target) {
  for (loops::Task& task : program.tasks) {
    if (auto* kernel = std::get_if<Kernel>(&task)) join_sides(*kernel, program.buffers, target);
  }
  return program;
}

}  // namespace spotweld::cpu
