// Finds from attention's mask which keys each query sees, so that a cache costs what it holds and not its capacity.
#pragma once

#include <functional>

#include "graph/builder.h"
#include "passes/sites.h"

namespace spotweld {

// The scores of attention that has been recognised.
struct Scores {
  Shape shape;                                   // [batch..., queries, keys]. Sites are in its Dim variables.
  Site score;                                    // What the softmax takes.
  std::function<bool(const Site&)> has_product;  // Whether a site is computed from the product of query and key.
  Value keys;                                    // Behind any views, as are the values.
  Value values;
  bool zero_if_masked = false;
};

// Whether keys or values are an argument, state or a new tensor that the graph updates, or an argument or state that is
// long beside the queries. `scores` is the shape of the scores.
bool is_cache(const Graph& graph, Value value, const Shape& scores);

// Appends the two spans of op::Attention, or returns nothing if all keys must be read. `renamed` has the builder's
// value for each of the graph's.
//
// Eager multiplies a hidden value by zero, so a NaN there spreads. That is kept, by reading everything, but for
// `is_causal`, where eager skips too, for flex_attention, whose purpose is to skip, and for a cache, whose hidden slots
// are unfilled or stale.
std::vector<Value> find_key_spans(const Graph& graph, const Scores& scores, Builder& builder,
                                  const std::vector<Value>& renamed);

}  // namespace spotweld
