#include "loops/unroll_pairs.h"

#include "loops/analysis.h"
#include "loops/body_builder.h"
#include "loops/reindex.h"

namespace spotweld::loops {
namespace {

// Whether `var` has two values, which choose what is stored to neighbouring elements.
bool alternates(const Kernel& kernel, int var) {
  const auto chooses = [&](const Instr& instr) {
    return instr.is<ins::Holds>() && instr.index.vars().size() == 1 && instr.index.uses(VarKind::Loop, var);
  };
  const auto is_beside = [&](const Instr& instr) {
    return !instr.is<ins::Store>() || coefficient(instr.index, VarKind::Loop, var) == 1;
  };
  return kernel.extents[var] == 2 && std::ranges::any_of(kernel.body, chooses) &&
         std::ranges::all_of(kernel.body, is_beside);
}

}  // namespace

Kernel unroll_pair(Kernel kernel, int var) {
  kernel.extents.erase(kernel.extents.begin() + var);
  --kernel.parallel;
  BodyBuilder builder;
  for (const int64_t value : {0, 1}) {
    Coords vars = counters(VarKind::Loop, kernel.extents);
    vars.insert(vars.begin() + var, value);
    builder.splice(kernel.body, vars);
  }
  kernel.body = without_dead_code(builder.body());
  return normalize_loops(std::move(kernel));
}

Kernel unroll_pairs(Kernel kernel) {
  if (kernel.has_row() || kernel.tile || kernel.scatters || kernel.rank() < 2) return kernel;
  for (int var = 0; var < kernel.rank(); ++var) {
    if (alternates(kernel, var)) return unroll_pair(std::move(kernel), var);
  }
  return kernel;
}

}  // namespace spotweld::loops
