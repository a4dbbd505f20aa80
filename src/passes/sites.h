// Single elements of a graph's values. A pass that follows them through views is blind to reshapes and broadcasts.
#pragma once

#include "graph/graph.h"

namespace spotweld {

// The element `coords` of a value that is no view.
struct Site {
  Value value;
  Coords coords;
  bool operator==(const Site&) const = default;
};

// Where the element `coords` of any value comes from.
Site site_at(const Graph& graph, Value value, Coords coords);
// Of an elementwise op.
Site operand_of(const Graph& graph, const Site& site, size_t position);

template <class Kind>
const Kind* kind_of(const Graph& graph, const Site& site) {
  const Op* op = graph.producer(site.value);
  return op != nullptr ? op->as<Kind>() : nullptr;
}
bool applies(const Graph& graph, const Site& site, Arith arith);

// Whether the element may change with the Dim variable `dim` of its coordinates.
bool changes_along(const Graph& graph, const Site& site, int dim);

}  // namespace spotweld
