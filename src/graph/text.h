// The text form of a graph, for dumps, tests and cache keys.
#pragma once

#include <string>
#include <string_view>

#include "graph/graph.h"

namespace spotweld {

// Loses nothing but, when asked, the locations.
std::string to_string(const Graph& graph, bool with_locations = true);
// Malformed text is a Value error that gives the line.
Graph parse_graph(std::string_view text);

}  // namespace spotweld
