// Recognises weights that were quantised elsewhere: floats that a few elementwise ops compute from a tensor of bytes.
// A product computes them as it goes, so that no float copy is stored.
#pragma once

#include "graph/graph.h"

namespace spotweld {

// The values from the bytes, which are an input of the graph, to `value`. Empty if `value` is no such weight. Anything
// else that goes into it, such as scales and zero points, is much smaller than the bytes.
std::vector<Value> dequantization_of(const Graph& graph, Value value);

// For each value, whether it is a step of a dequantisation that a Dot reads with no Pack between.
std::vector<bool> find_dequantized_in_products(const Graph& graph);

// Up to this many rows, a product without a tile dequantises each weight again for each row.
constexpr int64_t kMaxUntiledRows = 3;

}  // namespace spotweld
