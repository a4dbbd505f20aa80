// Checks a graph against the contracts in ops.h.
#pragma once

#include "graph/graph.h"

namespace spotweld {

// Throws an Internal error that names the first faulty op and the user's line.
void verify(const Graph& graph);

}  // namespace spotweld
