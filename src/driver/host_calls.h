// Turns the custom operators that a graph leaves to eager into calls of the functions of a saved file's host.
#pragma once

#include <string_view>

#include "graph/graph.h"
#include "weld/host_functions.h"

namespace spotweld {

bool is_custom_operator(std::string_view name);

// Adds each one to `calls`, unless an equal one is there, and gives it that position as its id.
Graph with_host_calls(const Graph& graph, std::vector<weld::HostCall>& calls);

}  // namespace spotweld
