#include "cpu/sliding.h"

#include <algorithm>

#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

namespace ins = loops::ins;

constexpr int kBodySteps = 4;          // They halve the loads of a window of 3, and their sums still fit in registers.
constexpr int64_t kMaxRowSteps = 8;    // Two multiply-adds issue in a cycle, and each takes four.
constexpr int64_t kMaxTaps = 13;       // A wider window is unrolled in equal parts.
constexpr int64_t kMaxStepCost = 120;  // Vector instructions in the body, which each step repeats.

// The length of the fewest equal parts that are no longer than `most`.
int even_part(int64_t extent, int64_t most) {
  return static_cast<int>(ceil_div(extent, ceil_div(extent, most)).value());
}

// One sum, minimum or maximum, which may take its row in any order.
bool has_plain_row(const loops::Kernel& kernel) {
  const auto is_reduce = [](const loops::Instr& instr) { return instr.is<ins::Reduce>(); };
  const std::vector<loops::VarSet> depends = dependences(kernel);
  const std::optional<Id> reduce = loops::find<ins::Reduce>(kernel);
  if (has_ordered_row(kernel) || std::ranges::count_if(kernel.body, is_reduce) != 1) return false;
  for (Id id = reduce.value() + 1; id < std::ssize(kernel.body); ++id) {
    if ((depends[id] & row_vars(kernel)) != 0) return false;
  }
  return kernel.body[*reduce].index == 0;
}

}  // namespace

std::optional<Sliding> find_sliding_row(const loops::Kernel& kernel, const Schedule& schedule, const Target& target) {
  if (!has_plain_row(kernel) || cost_of(kernel.body) > kMaxStepCost) return std::nullopt;
  // Each step keeps a result and an element in registers, and one more holds a weight.
  const int64_t most = std::min<int64_t>(kMaxRowSteps, (target.vector_registers() - 1) / 2);
  std::optional<Sliding> window;
  std::optional<Sliding> standing;
  for (const loops::Access& load : accesses(kernel)) {
    if (load.writes || load.index.uses(VarKind::Value)) continue;
    for (int var = 0; var < kernel.parallel; ++var) {
      if (var == schedule.lane_var || !kernel.extents[var].is_constant() || kernel.extents[var] == 0) continue;
      const int steps = even_part(kernel.extents[var].value(), most);
      const int64_t step = load.strides[var];
      for (int tap_var = kernel.parallel; tap_var < kernel.rank(); ++tap_var) {
        const int64_t tap = load.strides[tap_var];
        if (!kernel.extents[tap_var].is_constant() || kernel.extents[tap_var] == 0 || tap == 0) continue;
        const int taps = even_part(kernel.extents[tap_var].value(), kMaxTaps);
        if (step == 0 && load.strides[schedule.lane_var] != 0) standing = {var, steps, kernel.rank() - 1, 1};
        // Neighbours share at least half of their elements.
        if (step != 0 && step % tap == 0 && 2 * (step / tap) <= taps) window = {var, steps, tap_var, taps};
      }
    }
  }
  return window ? window : standing;
}

std::optional<Sliding> find_sliding_body(const loops::Kernel& kernel, int var) {
  if (!kernel.extents[var].is_constant()) return std::nullopt;
  Coords next = counters(VarKind::Loop, kernel.extents);
  next[var] = next[var] + 1;
  const bool overlaps = std::ranges::any_of(kernel.body, [&](const loops::Instr& load) {
    if (!load.is<ins::Load>() || !load.index.uses(VarKind::Loop, var)) return false;
    const Expr shifted = substitute(load.index, VarKind::Loop, next);
    return std::ranges::any_of(kernel.body, [&](const loops::Instr& other) {
      return other.buffer == load.buffer && other.is<ins::Load>() && other.index == shifted;
    });
  });
  return overlaps ? std::optional(Sliding{var, kBodySteps}) : std::nullopt;
}

}  // namespace spotweld::cpu
