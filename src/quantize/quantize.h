// Rewrites products and lookups of frozen weights to use 8 or 4 bits.
#pragma once

#include "graph/rewrite.h"

namespace spotweld::quantize {

// Whether an input of the graph asks for fewer bits.
bool is_requested(const Graph& graph);

bool has_quantized_products(const Graph& graph);

// Quantises the weights that come from inputs with `bits`, and the activations that they multiply, wherever that is
// faster. The choices depend on the weights' shapes alone, so all targets and sizes share one packed copy. Products of
// I8 tensors with frozen I8 weights reach the same kernels, and stay exact.
Graph quantize_weights(const Graph& graph);
// The rule that rewrites the graph's ops so.
Rule quantizing_rule(const Graph& graph);

}  // namespace spotweld::quantize
