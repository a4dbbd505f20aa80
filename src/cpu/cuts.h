// Where to cut a loop, so that each piece runs without the conditions that are settled in it.
#pragma once

#include <vector>

#include "loops/body.h"

namespace spotweld::cpu {

struct Cuts {
  std::vector<int64_t> ends;  // Of the pieces, in order. The last is the extent.
  int64_t copies = 1;         // How many times the kernel's code the pieces have together.
};

// For a variable of constant extent, at multiples of `lanes` next to where a condition changes, as at the border of a
// padded or concatenated tensor. With several lanes, also where an index bends, as in a reflection.
Cuts find_cuts(const loops::Kernel& kernel, int var, int lanes);

}  // namespace spotweld::cpu
