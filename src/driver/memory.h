// The memory planner: lays out buffers in one arena so that those alive at the same time never overlap.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace spotweld {

struct Lifetime {
  int64_t bytes = 0;
  int first = 0;  // The steps that use it, both included.
  int last = 0;
};

struct ArenaLayout {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

ArenaLayout plan_memory(std::span<const Lifetime> buffers);

}  // namespace spotweld
