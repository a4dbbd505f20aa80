// The text form of a graph, for dumps, tests and cache keys.
//
//   size s0 in [2, 512]
//   input %0: f32[s0, 8]{8, 1} name="x"
//   %1: f32[8, s0] = view %0 [d1, d0] @ "model.py":12
//   %2: f32[8] = reduce %1 sum [1]
//   %3: f32[8]{1} = call %2 "aten.add.Tensor" (self=$0, other=1.5, alpha=1) id=4 opaque
//   return %3
//
// A type is [number|object] dtype[sizes]{strides; offset} on cuda:0, with the parts that apply. An op is its results,
// name, operands, the attributes listed in attributes.h, its location and its regions in braces. In a Gather's or
// Scatter's map `_` is the next index operand, and in a Call's arguments `$0` is an operand and `^0` a region. When
// parsing, a value's name may be any word, and `#` starts a comment.
#pragma once

#include <string>
#include <string_view>

#include "graph/graph.h"

namespace spotweld {

// Loses nothing but, when asked, the locations.
std::string to_string(const Graph& graph, bool with_locations = true);
std::string to_string(const Type& type);
// Malformed text, a rank above kMaxRank and nesting deeper than kMaxNesting are Value errors that give the line. The
// graph is not verified.
Graph parse_graph(std::string_view text);

}  // namespace spotweld
