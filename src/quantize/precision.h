// Chooses how many bits each weight keeps.
#pragma once

#include "graph/graph.h"

namespace spotweld::quantize {

// A value that several weights go into keeps the most bits of any.
constexpr int kExact = 32;       // It changes from call to call, or is an exempt weight.
constexpr int kIndifferent = 0;  // A constant that is no weight matrix, such as a scale.

// For each input: 4, 8 or one of the above. Where 4 are asked for, embedding tables and the smallest matrices keep 8.
// Each of their weights carries more of the signal, and they add little to the bytes that a call reads.
std::vector<int> choose_bits(const Graph& graph);

}  // namespace spotweld::quantize
