// Divides a kernel's row into passes. A pass ends where a later instruction needs the result of a reduction or a sort.
#pragma once

#include <vector>

#include "loops/body.h"

namespace spotweld::cpu {

struct RowPass {
  std::vector<loops::Id> invariants;  // Emitted before the loop.
  std::vector<loops::Id> restored;    // Read from scratch memory, where an earlier pass saved them.
  std::vector<loops::Id> scans;
  std::vector<loops::Id> reductions;  // Reduce and Sort.
  std::vector<loops::Id> effects;     // Stores and checks.
  std::vector<loops::Id> saved;
  int64_t cost = 0;
};

struct RowPasses {
  std::vector<RowPass> passes;
  std::vector<loops::Id> effects;  // Those that happen once for each row, after the passes.
};

// A value that several passes need is saved if it comes from a scan or, with `keep_rows`, is costly to compute again.
RowPasses plan_row_passes(const loops::Kernel& kernel, bool keep_rows);

}  // namespace spotweld::cpu
