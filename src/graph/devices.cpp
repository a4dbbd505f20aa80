#include "graph/devices.h"

#include <utility>

namespace spotweld {

Device device_of(const Graph& graph) {
  for (int id = 0; std::cmp_less(id, graph.value_count()); ++id) {
    if (const Device device = graph.type({id}).device; device != Device{}) return device;
  }
  return {};
}

Graph on_device(const Graph& graph, Device device) {
  Graph moved;
  std::vector<Value> renamed(graph.value_count());
  const auto rename = [&](std::vector<Value> values) {
    for (Value& value : values) value = renamed[value.id];
    return values;
  };
  const auto type_of = [&](Value value) {
    Type type = graph.type(value);
    if (type.layout) type.device = device;
    return type;
  };
  for (const Input& input : graph.inputs()) {
    renamed[input.value.id] = moved.add_input(input, type_of(input.value));
  }
  for (const Op& op : graph.ops()) {
    std::vector<Type> types;
    for (const Value result : op.results) types.push_back(type_of(result));
    std::vector<Graph> regions;
    for (const Graph& region : op.regions) regions.push_back(on_device(region, device));
    const Op& added = moved.add_op(op.kind, rename(op.operands), std::move(types), op.location, std::move(regions));
    for (size_t k = 0; k < op.results.size(); ++k) renamed[op.results[k].id] = added.results[k];
  }
  moved.set_outputs(rename(graph.outputs()));
  return moved;
}

}  // namespace spotweld
