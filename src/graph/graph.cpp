#include "graph/graph.h"

#include <algorithm>
#include <utility>

#include "graph/schema.h"

namespace spotweld {

std::string to_string(const Location& location) {
  return location.file.empty() ? "an unknown line" : fmt::format("{}:{}", location.file, location.line);
}

bool has_effect(const Op& op) {
  const auto* call = op.as<op::Call>();
  if (op.is<op::Write>() || op.is<op::ReadSize>() || op.is<op::Require>()) return true;
  if (op.is<op::Start>() || op.is<op::Wait>() || (call != nullptr && call->effectful)) return true;
  // A region's writes to its inputs come out as results.
  const auto escapes = [](const Op& inner) {
    return has_effect(inner) && !(inner.is<op::Call>() && inner.as<op::Call>()->name == kCopyInto);
  };
  const bool runs_regions = is_higher_order(op) || op.is<op::Branch>() || op.is<op::Loop>();
  return runs_regions && std::ranges::any_of(op.regions, [&](const Graph& region) {
           return std::ranges::any_of(region.ops(), escapes);
         });
}

Value Graph::define(Type type, int op) {
  values_.push_back({std::move(type), op});
  return {static_cast<int>(values_.size()) - 1};
}

Value Graph::add_input(std::string name, Type type, bool constant) {
  inputs_.push_back({define(std::move(type), -1), std::move(name), constant});
  return inputs_.back().value;
}

Value Graph::add_input(Input like, Type type) {
  like.value = define(std::move(type), -1);
  return inputs_.emplace_back(std::move(like)).value;
}

const Op& Graph::add_op(op::Kind kind, std::vector<Value> operands, std::vector<Type> result_types, Location location,
                        std::vector<Graph> regions) {
  std::vector<Value> results;
  results.reserve(result_types.size());
  for (Type& type : result_types) results.push_back(define(std::move(type), static_cast<int>(ops_.size())));
  ops_.push_back({std::move(kind), std::move(operands), std::move(results), std::move(regions), std::move(location)});
  return ops_.back();
}

std::vector<Type> Graph::types(const std::vector<Value>& values) const {
  std::vector<Type> found;
  found.reserve(values.size());
  for (const Value value : values) found.push_back(type(value));
  return found;
}

const Op* Graph::producer(Value value) const {
  const int op = values_.at(value.id).op;
  return op < 0 ? nullptr : &ops_[op];
}

}  // namespace spotweld
