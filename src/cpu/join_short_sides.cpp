// A short loop that is contiguous in memory would leave vectors half empty: the 9 taps of a filter, say, or the 4
// channels of a group. Such a variable is joined with the one that continues it, or else unrolled.
#include <algorithm>
#include <array>

#include "cpu/backend.h"
#include "cpu/schedule.h"
#include "loops/analysis.h"
#include "loops/reindex.h"
#include "loops/unroll_pairs.h"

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

bool is_short(const Expr& extent, int lanes) {
  return extent.is_constant() && extent.value() <= kMaxShortSide && extent.value() % lanes != 0;
}

// A transpose moves square tiles. Its other accesses then divide, but once for each line.
std::optional<Kernel> with_longer_tile_side(const Kernel& kernel, int lanes) {
  if (kernel.has_row() || kernel.rank() < 3 || !std::ranges::all_of(kernel.extents, &Expr::is_constant) ||
      !transposes(kernel)) {
    return std::nullopt;
  }
  for (const loops::Access& access : accesses(kernel)) {
    const auto inner = std::ranges::find(access.strides, 1) - access.strides.begin();
    if (inner == kernel.rank() || !is_short(kernel.extents[inner], lanes)) continue;
    const auto outer = std::ranges::find(access.strides, kernel.extents[inner].value()) - access.strides.begin();
    if (outer != kernel.rank() && outer != inner) return join(kernel, static_cast<int>(outer), static_cast<int>(inner));
  }
  return std::nullopt;
}

// If the last parallel variable divides a vector, a load that only one of the two moves is a fixed shuffle.
std::optional<Kernel> with_whole_vectors(const Kernel& kernel, int lanes) {
  const int inner = kernel.parallel - 1;
  if (inner < 1 || !is_short(kernel.extents[inner], lanes) || !kernel.extents[inner - 1].is_constant())
    return std::nullopt;
  const int64_t side = kernel.extents[inner].value();
  const auto suits = [&](const loops::Instr& instr) {
    const auto slopes = std::pair(coefficient(instr.index, VarKind::Loop, inner - 1).value_or(-1),
                                  coefficient(instr.index, VarKind::Loop, inner).value_or(-1));
    const auto are = [&](int64_t along_outer, int64_t along_inner) {
      return slopes == std::pair(along_outer, along_inner);
    };
    if (are(0, 0) || (instr.buffer >= 0 && are(side, 1))) return true;
    return instr.is<loops::ins::Load>() && !instr.index.uses(VarKind::Value) &&
           (are(1, 0) || are(0, 1) || are(side, 0));
  };
  if (lanes % side != 0 || !std::ranges::all_of(kernel.body, suits)) return std::nullopt;
  return join(kernel, inner - 1, inner);
}

// Two streams that are interleaved become a pair of stores, with vectors along the streams.
std::optional<Kernel> with_paired_stores(const Kernel& kernel) {
  const int inner = kernel.rank() - 1;
  const auto is_beside = [&](const loops::Instr& instr) {
    return !instr.is<loops::ins::Store>() || coefficient(instr.index, VarKind::Loop, inner) == 1;
  };
  if (kernel.has_row() || inner < 1 || kernel.extents[inner] != 2 || !std::ranges::all_of(kernel.body, is_beside))
    return std::nullopt;
  return unroll_pair(kernel, inner);
}

void join_sides(Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target) {
  for (Kernel& stage : kernel.stages) join_sides(stage, buffers, target);
  const int lanes = target.vector_bytes() / 4;
  if (kernel.tile || kernel.scatters || !kernel.stages.empty() || has_ordered_row(kernel) ||
      element_count(kernel.extents) == 0 ||
      std::ranges::none_of(kernel.extents, [&](const Expr& extent) { return is_short(extent, lanes); })) {
    return;
  }
  std::optional<double> least;
  const auto consider = [&](std::optional<Kernel>& other, Family family) {
    if (!other) return;
    if (!least) least = choose_schedule(kernel, buffers, target).cycles;
    const Schedule schedule = choose_schedule(*other, buffers, target);
    if (schedule.family != family || schedule.cycles >= *least) return;
    least = schedule.cycles;
    kernel = std::move(*other);
  };
  std::array others = {with_longer_tile_side(kernel, lanes), with_whole_vectors(kernel, lanes),
                       with_paired_stores(kernel)};
  consider(others[0], Family::Transposed);
  consider(others[1], Family::AcrossRows);
  consider(others[2], Family::AcrossRows);
}

}  // namespace

loops::Program join_short_sides(loops::Program program, const Target& target) {
  for (loops::Task& task : program.tasks) {
    if (auto* kernel = std::get_if<Kernel>(&task)) join_sides(*kernel, program.buffers, target);
  }
  return program;
}

}  // namespace spotweld::cpu
