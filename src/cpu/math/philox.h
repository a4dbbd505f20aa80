// Counter-based random bits: Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
#pragma once

#include <array>

#include "cpu/function.h"

namespace spotweld::cpu {

// Each I64 holds two of the generator's 32-bit words, the earlier one in its low half.
std::array<Vec, 2> philox(const Vec& key, const std::array<Vec, 2>& counter);

}  // namespace spotweld::cpu
