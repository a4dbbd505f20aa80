// A dead primitive's fault goes with it, unless `keep_faults` has given that a check of its own.
#include <algorithm>
#include <vector>

#include "graph/regions.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

struct Liveness {
  std::vector<bool> values;
  std::vector<int> ops;  // Their positions, ascending.
};

// Any operator that gives a tensor may raise, but for a view that eager makes. Lowering shows whether a native one can.
bool may_raise_in_eager(const Graph& graph, const Op& op) {
  const auto* call = op.as<op::Call>();
  if (call == nullptr) return false;
  if (call->opaque && std::ranges::any_of(call->aliases, [](int operand) { return operand >= 0; })) return false;
  return std::ranges::any_of(op.results, [&](Value result) { return graph.type(result).form != Form::Number; });
}

Liveness find_live(const Graph& graph, const std::vector<Value>& outputs) {
  Liveness live{std::vector<bool>(graph.value_count(), false), {}};
  for (const Value output : outputs) live.values[output.id] = true;
  for (int position = static_cast<int>(graph.ops().size()) - 1; position >= 0; --position) {
    const Op& op = graph.ops()[position];
    const auto is_live = [&](Value result) -> bool { return live.values[result.id]; };
    if (!has_effect(op) && !may_raise_in_eager(graph, op) && std::ranges::none_of(op.results, is_live)) continue;
    live.ops.push_back(position);
    for (const Value operand : op.operands) live.values[operand.id] = true;
  }
  std::ranges::reverse(live.ops);
  return live;
}

// The first `fixed` items, and of the others those that `keep` marks.
template <class T>
std::vector<T> select(const std::vector<T>& items, const std::vector<bool>& keep, size_t fixed = 0) {
  std::vector<T> kept;
  for (size_t k = 0; k < items.size(); ++k) {
    if (k < fixed || keep[k - fixed]) kept.push_back(items[k]);
  }
  return kept;
}

// Marks the inputs that the region needs for `outputs`, and tells whether any is new.
bool mark_inputs(const Graph& region, const std::vector<Value>& outputs, std::vector<bool>& marks) {
  const Liveness live = find_live(region, outputs);
  const std::vector<bool> before = marks;
  for (size_t k = 0; k < marks.size(); ++k) marks[k] = marks[k] || live.values[region.inputs()[k].value.id];
  return marks != before;
}

Graph with_inputs(const Graph& region, const std::vector<bool>& keep) {
  Graph result;
  std::vector<Value> arguments;
  for (size_t k = 0; k < keep.size(); ++k) {
    const Input& input = region.inputs()[k];
    arguments.push_back(keep[k] ? result.add_input(input, region.type(input.value)) : kDropped);
  }
  Builder builder(result);
  result.set_outputs(inline_region(builder, region, arguments));
  return result;
}

// A Branch or Loop without the results, state and operands that nothing needs.
std::vector<Value> trim(Builder& builder, const Graph& graph, const Op& op, const std::vector<Value>& operands,
                        const Liveness& live) {
  std::vector<bool> results;
  for (const Value result : op.results) results.push_back(live.values[result.id]);
  const size_t flags = op.is<op::Loop>() ? 1 : 0;
  std::vector<Graph> regions = op.regions;
  while (op.is<op::Loop>() && mark_inputs(regions[0], select(regions[0].outputs(), results, flags), results)) {
  }
  std::vector<bool> inputs = op.is<op::Loop>() ? results : std::vector<bool>();
  inputs.resize(operands.size() - 1);
  for (Graph& region : regions) {
    region.set_outputs(select(region.outputs(), results, flags));
    region = eliminate_dead_code(region);
    mark_inputs(region, region.outputs(), inputs);
  }
  for (Graph& region : regions) region = with_inputs(region, inputs);
  const Op& trimmed = builder.graph().add_op(op.kind, select(operands, inputs, 1),
                                             select(graph.types(op.results), results), op.location, std::move(regions));
  std::vector<Value> renamed;
  renamed.reserve(results.size());
  auto next = trimmed.results.begin();
  for (const bool kept : results) renamed.push_back(kept ? *next++ : kDropped);
  return renamed;
}

}  // namespace

Graph eliminate_dead_code(const Graph& graph) {
  const Liveness live = find_live(graph, graph.outputs());
  Graph result = rewrite(graph, live.ops, [&](Builder& builder, const Op& op, const std::vector<Value>& operands) {
    return is_control(op) ? std::optional(trim(builder, graph, op, operands, live)) : std::nullopt;
  });
  if (std::ranges::none_of(result.ops(), is_control)) return result;
  return rewrite(result, find_live(result, result.outputs()).ops, [](auto&&...) { return std::nullopt; });
}

}  // namespace spotweld
