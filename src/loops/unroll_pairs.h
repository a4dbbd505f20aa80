// Unrolls a loop that alternates between two formulas, as over the parts of complex numbers.
#pragma once

#include "loops/body.h"

namespace spotweld::loops {

// Each iteration then computes both, with what they share done once and no choice between them.
Kernel unroll_pairs(Kernel kernel);
// Writes out both values of `var`, in a kernel without a row.
Kernel unroll_pair(Kernel kernel, int var);

}  // namespace spotweld::loops
