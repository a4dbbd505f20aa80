#include "graph/rewrite.h"

#include <numeric>
#include <utility>

#include "graph/attributes.h"
#include "graph/text.h"
#include "graph/type_rules.h"

namespace spotweld {
namespace {

std::vector<Value> replace(Builder& builder, const Graph& from, const Op& op, std::vector<Value> operands,
                           const Rule& rule) {
  std::optional<std::vector<Value>> results = rule(builder, op, operands);
  if (!results) return copy_op(builder, from, op, std::move(operands));
  ensure(results->size() == op.results.size(), "a replacement has the wrong number of results");
  for (size_t k = 0; k < results->size(); ++k) {
    if ((*results)[k] == kDropped) continue;
    const Type& before = from.type(op.results[k]);
    const Type& after = builder.graph().type((*results)[k]);
    if (same_elements(before, after)) continue;
    const auto* call = op.as<op::Call>();
    fail(ErrorKind::Internal, "broken invariant: result {} of {} is {}, but its replacement is {}", k,
         call != nullptr ? call->name : op::name_of(op.kind), to_string(before), to_string(after));
  }
  return *std::move(results);
}

}  // namespace

Graph rewrite(const Graph& graph, std::span<const int> order, const Rule& rule) {
  Graph result;
  Builder builder(result);
  std::vector<Value> renamed(graph.value_count(), kDropped);
  const auto rename = [&](std::vector<Value> values) {
    for (Value& value : values) {
      value = renamed.at(value.id);
      ensure(value != kDropped, "a value that is still used was dropped or moved after its use");
    }
    return values;
  };
  for (const Input& input : graph.inputs()) {
    renamed[input.value.id] = result.add_input(input, graph.type(input.value));
  }
  for (const int position : order) {
    const Op& op = graph.ops().at(position);
    builder.set_location(op.location);
    try {
      const std::vector<Value> results = replace(builder, graph, op, rename(op.operands), rule);
      for (size_t k = 0; k < results.size(); ++k) renamed[op.results[k].id] = results[k];
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Internal) throw;
      fail(ErrorKind::Internal, "{}, at {}", error.what(), to_string(op.location));
    }
  }
  result.set_outputs(rename(graph.outputs()));
  return result;
}

Graph rewrite(const Graph& graph, const Rule& rule) {
  std::vector<int> order(graph.ops().size());
  std::iota(order.begin(), order.end(), 0);
  return rewrite(graph, order, rule);
}

std::vector<Value> copy_op(Builder& builder, const Graph& from, const Op& op, std::vector<Value> operands) {
  return builder.graph().add_op(op.kind, std::move(operands), from.types(op.results), op.location, op.regions).results;
}

}  // namespace spotweld
