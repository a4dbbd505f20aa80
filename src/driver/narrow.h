// Specialises a graph for some of its dynamic sizes, so that one trace gives variants with kernels of their own.
#pragma once

#include <span>

#include "graph/graph.h"

namespace spotweld {

struct Narrowing {
  size_t input = 0;
  size_t dim = 0;
  Range range;
  int64_t example = 0;  // The size to tune for.
};

// `graph` is of Calls, and each of those dimensions is a constant or a size variable. None if the graph serves no such
// sizes.
std::optional<Graph> narrowed(const Graph& graph, std::span<const Narrowing> narrowings);

}  // namespace spotweld
