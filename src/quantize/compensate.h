// Rounds one group of a weight's columns so that the layer's results change least (GPTQ).
#pragma once

#include <span>

namespace spotweld::quantize {

// `weights` is [group size, columns]. Each column becomes values that `encode` keeps as they are, chosen so that its
// change e has a small e^T `moments` e: its elements are rounded in turn, and each makes up for the errors before it.
// `moments` is [group size, group size], and positive definite.
void round_group(std::span<float> weights, std::span<const double> moments, int size, int bits);

}  // namespace spotweld::quantize
