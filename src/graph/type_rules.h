// What each kind of op demands of its operands and attributes, and the types that it returns. The builder and the
// verifier share these rules.
#pragma once

#include <span>
#include <vector>

#include "graph/graph.h"

namespace spotweld {

// The result types of an op on values of `graph`. What operands and attributes leave open (a View's shape, a Cast's
// dtype, a Place's strides, all of a Call's types) is taken from `stated`. A broken contract is an Internal error.
std::vector<Type> result_types(const Graph& graph, const op::Kind& kind, std::span<const Value> operands,
                               std::span<const Type> stated, std::span<const Graph> regions = {});

// Throws an Internal error if no value can have this type.
void check_type(const Type& type);

// Whether the types have one dtype and shape, wherever their elements lie.
inline bool same_elements(const Type& a, const Type& b) { return a.dtype == b.dtype && a.shape == b.shape; }

}  // namespace spotweld
