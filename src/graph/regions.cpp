#include "graph/regions.h"

#include <algorithm>
#include <utility>

#include "graph/attributes.h"
#include "graph/rewrite.h"

namespace spotweld {

Value Closure::add_parameter(const Type& type) {
  ensure(captured_.empty(), "a region's parameters come before what it captures");
  return region_.add_input("", {.dtype = type.dtype, .shape = type.shape});
}

Value Closure::capture(Value outer) {
  if (const auto known = inner_.find(outer); known != inner_.end()) return known->second;
  const Op* op = outer_->producer(outer);
  if (op != nullptr && (op->is<op::Constant>() || op->is<op::Iota>() || op->is<op::View>())) {
    std::vector<Value> operands;
    for (const Value operand : op->operands) operands.push_back(capture(operand));
    return inner_[outer] = copy_op(builder_, *outer_, *op, std::move(operands))[0];
  }
  const bool constant = op == nullptr && std::ranges::find(outer_->inputs(), outer, &Input::value)->constant;
  captured_.push_back(outer);
  return inner_[outer] = region_.add_input("", outer_->type(outer), constant);
}

Graph Closure::finish(std::vector<Value> outputs) {
  region_.set_outputs(std::move(outputs));
  return std::move(region_);
}

std::vector<Value> inline_region(Builder& builder, const Graph& region, const std::vector<Value>& arguments) {
  std::vector<Value> renamed(region.value_count(), kDropped);
  const auto rename = [&](std::vector<Value> values) {
    for (Value& value : values) value = renamed[value.id];
    return values;
  };
  for (size_t k = 0; k < region.inputs().size(); ++k) renamed[region.inputs()[k].value.id] = arguments.at(k);
  for (const Op& op : region.ops()) {
    const std::vector<Value> results = copy_op(builder, region, op, rename(op.operands));
    for (size_t k = 0; k < results.size(); ++k) renamed[op.results[k].id] = results[k];
  }
  return rename(region.outputs());
}

Graph everywhere(const Graph& graph, const std::function<Graph(const Graph&)>& pass) {
  if (std::ranges::none_of(graph.ops(), is_control)) return pass(graph);
  const auto rule = [&](Builder& builder, const Op& op,
                        const std::vector<Value>& operands) -> std::optional<std::vector<Value>> {
    if (!is_control(op)) return std::nullopt;
    std::vector<Graph> regions;
    regions.reserve(op.regions.size());
    for (const Graph& region : op.regions) regions.push_back(everywhere(region, pass));
    return builder.graph().add_op(op.kind, operands, graph.types(op.results), op.location, std::move(regions)).results;
  };
  return pass(rewrite(graph, rule));
}

bool any_op(const Graph& graph, const std::function<bool(const Op&)>& accept) {
  return std::ranges::any_of(graph.ops(), [&](const Op& op) {
    return accept(op) || std::ranges::any_of(op.regions, [&](const Graph& region) { return any_op(region, accept); });
  });
}

const Fault* fault_of(const Op& op) {
  const auto of = [](const op::Addressing& addressing) { return addressing.fault ? &*addressing.fault : nullptr; };
  if (const auto* gather = op.as<op::Gather>()) return of(gather->from);
  if (const auto* scatter = op.as<op::Scatter>()) return of(scatter->to);
  if (const auto* check = op.as<op::Check>()) return &check->fault;
  const auto* require = op.as<op::Require>();
  return require != nullptr ? &require->fault : nullptr;
}

bool may_fail(const Op& op) { return fault_of(op) != nullptr || is_control(op); }

bool is_foldable(const Graph& graph, const Op& op) {
  const bool is_pure = op.is<op::Constant>() || op.is<op::Iota>() || op.is<op::Elementwise>() || op.is<op::View>() ||
                       op.is<op::Pad>() || op.is<op::Concat>() || op.is<op::Reduce>() || op.is<op::Matmul>();
  return is_pure && !op::uses_sizes(op.kind) && std::ranges::all_of(op.results, [&](Value result) {
           return std::ranges::all_of(graph.type(result).shape, &Expr::is_constant);
         });
}

}  // namespace spotweld
