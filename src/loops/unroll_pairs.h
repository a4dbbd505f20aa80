// Unrolls a loop that alternates between two formulas, as over the parts of complex numbers.
#pragma once

#include "loops/body.h"

namespace spotweld::loops {

// Each iteration then computes both, with what they share done once and no choice between them.
Kernel unroll_pairs(Kernel kernel);

}  // namespace spotweld::loops
