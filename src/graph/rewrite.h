// Editing: a pass builds a new graph from the old one, op by op.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "graph/builder.h"

namespace spotweld {

// Given an op of the old graph and its operands in the new one, appends what replaces it and returns the new results,
// or returns nullopt to have it copied. The builder is already set to the op's location.
using Rule = std::function<std::optional<std::vector<Value>>(Builder&, const Op&, const std::vector<Value>&)>;

// A result that a rule may leave out, because nothing uses it. All others keep their dtype and shape.
constexpr Value kDropped = {};

// An Internal error inside the rule is rethrown with the op's location added.
Graph rewrite(const Graph& graph, const Rule& rule);
// Takes only the ops at the positions in `order`, in that order.
Graph rewrite(const Graph& graph, std::span<const int> order, const Rule& rule);

// Appends a copy of `op`, an op of `from`, that uses other operands.
std::vector<Value> copy_op(Builder& builder, const Graph& from, const Op& op, std::vector<Value> operands);

}  // namespace spotweld
