// The graph passes that know no target. Each is defined in the file of its name.
#pragma once

#include "graph/graph.h"

namespace spotweld {

// Orders a graph of Calls into as few alternating native and eager regions as its dependencies and effects allow.
// Without `single_op_fusion`, a native region of one op between two eager regions becomes opaque too.
Graph partition(const Graph& graph, bool single_op_fusion);

// Computes ops on Constants where the result is exact, and drops ops that return an operand unchanged, bit for bit.
// Heavier work on constants is left to the plan's prepare steps.
Graph fold_constants(const Graph& graph);

// Replaces a product, elementwise ops, a softmax and a second product with one Attention, where nothing else uses what
// lies between them. It expects a graph without dead code, and leaves some.
Graph find_attention(const Graph& graph);

Graph eliminate_common_subexpressions(const Graph& graph);

Graph eliminate_dead_code(const Graph& graph);

}  // namespace spotweld
