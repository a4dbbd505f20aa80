// The memory planner: lays out buffers in one arena so that those alive at the same time never overlap.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "index/expr.h"

namespace spotweld {

struct Lifetime {
  Expr bytes = 0;
  int first = 0;  // The steps that use it, both included.
  int last = 0;
};

struct ArenaLayout {
  std::vector<Expr> offsets;
  Expr bytes = 0;
};

// Bytes may depend on sizes, and the layout then holds for all their values.
ArenaLayout plan_memory(std::span<const Lifetime> buffers);

}  // namespace spotweld
