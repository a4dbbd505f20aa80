#include "graph/editor.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "graph/attributes.h"
#include "graph/text.h"
#include "graph/type_rules.h"

namespace spotweld {
namespace {

// "add" for "aten.add.Tensor".
std::string stem_of(const op::Kind& kind) {
  const auto* call = std::get_if<op::Call>(&kind);
  if (call == nullptr) return std::string(op::name_of(kind));
  const size_t start = call->name.find('.') + 1;
  return call->name.substr(start, call->name.find('.', start) - start);
}

// Whether what the op does depends on where that operand's elements lie.
bool shows_layout(const Editor::Node& node, size_t position) {
  const auto* call = std::get_if<op::Call>(&node.kind);
  return node.role == Editor::Role::Op && call != nullptr &&
         (std::ranges::count(call->aliases, static_cast<int>(position)) > 0 ||
          call->name.find("as_strided") != std::string::npos);
}

std::vector<Graph> finish_all(const std::vector<std::shared_ptr<Editor>>& regions) {
  std::vector<Graph> graphs;
  graphs.reserve(regions.size());
  for (const auto& region : regions) graphs.push_back(region->finish());
  return graphs;
}

}  // namespace

Editor::Editor(const Graph& graph) {
  std::vector<Value> inputs;
  for (const Input& input : graph.inputs()) {
    const Node made{.role = Role::Input, .name = input.name, .constant = input.constant};
    inputs.push_back(node(add(made, {graph.type(input.value)}, order_.end())).results[0]);
  }
  std::vector<Value> outputs = add_ops(graph, inputs, order_.end());
  add({.role = Role::Output, .name = "output", .operands = std::move(outputs)}, {}, order_.end());
}

const Editor::Entry& Editor::entry(NodeId id) const {
  const Entry& found = entries_.at(id.id);
  if (found.erased) fail(ErrorKind::Value, "the node '{}' has been erased", found.node.name);
  return found;
}

const Editor::Definition& Editor::definition(Value value) const {
  const Definition& found = definitions_.at(value.id);
  entry(found.producer);
  return found;
}

std::string Editor::describe(NodeId id) const {
  const Node& described = node(id);
  const auto* call = std::get_if<op::Call>(&described.kind);
  if (described.role != Role::Op || call == nullptr) return fmt::format("the node '{}'", described.name);
  return fmt::format("the node '{}' ({}, from {})", described.name, call->name, to_string(described.location));
}

void Editor::require_op(NodeId id, const char* action) const {
  if (node(id).role != Role::Op)
    fail(ErrorKind::Value, "cannot {} {}, which is an input or the output", action, describe(id));
}

std::list<NodeId>::iterator Editor::place_before(NodeId before) const {
  auto place = entry(before).place;
  while (node(*place).role == Role::Input) ++place;
  return place;
}

std::vector<NodeId> Editor::users(Value value) const {
  const std::set<NodeId> distinct(definition(value).uses.begin(), definition(value).uses.end());
  return {distinct.begin(), distinct.end()};
}

bool Editor::has_effect(NodeId id) const {
  const Node& asked = node(id);
  return asked.role == Role::Op && spotweld::has_effect({.kind = asked.kind, .regions = finish_all(asked.regions)});
}

NodeId Editor::add(Node node, const std::vector<Type>& result_types, std::list<NodeId>::iterator place) {
  const NodeId id{static_cast<int>(entries_.size())};
  std::vector<Type> expected;
  expected.reserve(node.operands.size());
  for (const Value operand : node.operands) expected.push_back(type(operand));
  for (const Value operand : node.operands) definitions_[operand.id].uses.push_back(id);
  node.results.clear();
  for (const Type& type : result_types) {
    node.results.push_back({static_cast<int>(definitions_.size())});
    definitions_.push_back({type, id});
  }
  if (node.role == Role::Op) node.name = fmt::format("{}_{}", stem_of(node.kind), id.id);
  entries_.push_back({std::move(node), std::move(expected), order_.insert(place, id)});
  return id;
}

std::vector<Value> Editor::add_ops(const Graph& body, std::span<const Value> arguments,
                                   std::list<NodeId>::iterator place) {
  std::vector<Value> renamed(body.value_count());
  const auto rename = [&](std::vector<Value> values) {
    for (Value& value : values) value = renamed[value.id];
    return values;
  };
  for (size_t k = 0; k < arguments.size(); ++k) renamed[body.inputs()[k].value.id] = arguments[k];
  for (const Op& op : body.ops()) {
    Node made{.kind = op.kind, .operands = rename(op.operands), .location = op.location};
    for (const Graph& region : op.regions) made.regions.push_back(std::make_shared<Editor>(region));
    const NodeId id = add(std::move(made), body.types(op.results), place);
    for (size_t k = 0; k < op.results.size(); ++k) renamed[op.results[k].id] = node(id).results[k];
  }
  return rename(body.outputs());
}

Value Editor::add_input(std::string name, Type type, bool constant) {
  const Node made{.role = Role::Input, .name = std::move(name), .constant = constant};
  return node(add(made, {std::move(type)}, place_before(order_.front()))).results[0];
}

std::vector<Value> Editor::insert(const Graph& body, std::span<const Value> arguments, NodeId before) {
  ensure(arguments.size() == body.inputs().size(), "what is inserted takes one argument for each input");
  for (size_t k = 0; k < arguments.size(); ++k) {
    ensure(same_elements(type(arguments[k]), body.type(body.inputs()[k].value)), "an argument has another type");
  }
  return add_ops(body, arguments, place_before(before));
}

std::vector<bool> Editor::ancestors_of(Value value) const {
  std::vector<bool> found(entries_.size());
  for (std::vector<Value> pending{value}; !pending.empty();) {
    const NodeId id = producer(pending.back());
    pending.pop_back();
    if (found[id.id]) continue;
    found[id.id] = true;
    pending.insert(pending.end(), node(id).operands.begin(), node(id).operands.end());
  }
  return found;
}

// Views and results keep the strides that they were traced with. The copy costs nothing once it is fused.
Value Editor::with_layout_of(Value value, Value like) {
  const Type wanted = type(like);
  if (!same_elements(type(value), wanted) || !wanted.layout || type(value).layout == wanted.layout ||
      std::ranges::count(wanted.layout->strides, Expr(0)) > 0) {
    return value;
  }
  const op::Call copy{
      .name = "aten.clone.default", .arguments = {{"self", {op::Argument::Operand{0}}}}, .aliases = {-1}};
  const NodeId source = producer(value);
  const Node made{.kind = copy, .operands = {value}, .location = node(source).location};
  return node(add(made, {wanted}, place_before(*std::next(entry(source).place)))).results[0];
}

void Editor::replace(Value value, Value replacement) {
  const std::vector<NodeId> candidates = users(value);
  const std::vector<bool> kept = ancestors_of(replacement);
  std::optional<Value> conformed;
  for (const NodeId user : candidates) {
    for (size_t k = 0; !kept[user.id] && k < node(user).operands.size(); ++k) {
      if (node(user).operands[k] != value) continue;
      const bool shows = shows_layout(node(user), k) || user == output() || !node(user).regions.empty();
      if (shows && !conformed) conformed = with_layout_of(replacement, value);
      set_operand(user, k, shows ? conformed.value_or(replacement) : replacement);
    }
  }
}

void Editor::set_operand(NodeId id, size_t position, Value value) {
  definition(value);
  if (position >= node(id).operands.size()) fail(ErrorKind::Value, "{} has no operand {}", describe(id), position);
  Value& operand = entries_[id.id].node.operands[position];
  std::vector<NodeId>& uses = definitions_[operand.id].uses;
  uses.erase(std::ranges::find(uses, id));
  definitions_[value.id].uses.push_back(id);
  operand = value;
}

void Editor::move(NodeId id, NodeId before) {
  require_op(id, "move");
  order_.splice(place_before(before), order_, entry(id).place);
}

void Editor::erase(NodeId id) {
  require_op(id, "erase");
  for (const Value result : node(id).results) {
    const std::vector<NodeId>& uses = definition(result).uses;
    if (!uses.empty()) fail(ErrorKind::Value, "cannot erase {}, because {} uses it", describe(id), describe(uses[0]));
  }
  for (const Value operand : node(id).operands) std::erase(definitions_[operand.id].uses, id);
  order_.erase(entry(id).place);
  entries_[id.id].erased = true;
}

bool Editor::is_leaf_subgraph(std::span<const NodeId> ids) const {
  std::set<NodeId> inside(ids.begin(), ids.end());
  inside.insert(output());
  const auto stays_inside = [&](Value result) {
    return std::ranges::all_of(definition(result).uses, [&](NodeId user) { return inside.contains(user); });
  };
  return std::ranges::all_of(ids, [&](NodeId id) { return std::ranges::all_of(node(id).results, stays_inside); });
}

std::vector<NodeId> Editor::clone_subgraph(std::span<const NodeId> ids, NodeId before) {
  const auto place = place_before(before);
  std::map<NodeId, Node> copies;
  for (const NodeId id : ids) {
    require_op(id, "clone");
    Node& copy = copies[id] = node(id);
    for (auto& region : copy.regions) region = std::make_shared<Editor>(region->finish());
  }
  std::map<Value, Value> renamed;
  std::map<NodeId, NodeId> clones;
  for (const NodeId id : nodes()) {
    if (!copies.contains(id)) continue;
    Node& copy = copies.at(id);
    for (Value& operand : copy.operands) operand = renamed.contains(operand) ? renamed.at(operand) : operand;
    std::vector<Type> types;
    for (const Value result : copy.results) types.push_back(type(result));
    const NodeId clone = clones[id] = add(copy, types, place);
    entries_[clone.id].expected = entries_[id.id].expected;
    for (size_t k = 0; k < types.size(); ++k) renamed[copy.results[k]] = node(clone).results[k];
  }
  std::vector<NodeId> result;
  for (const NodeId id : ids) result.push_back(clones.at(id));
  return result;
}

int Editor::remove_dead_code() {
  int removed = 0;
  const std::vector<NodeId> ids = nodes();
  for (auto id = ids.rbegin(); id != ids.rend(); ++id) {
    const auto is_used = [&](Value result) { return !definition(result).uses.empty(); };
    if (node(*id).role == Role::Op && std::ranges::none_of(node(*id).results, is_used) && !has_effect(*id)) {
      erase(*id);
      ++removed;
    } else {
      for (const auto& region : node(*id).regions) removed += region->remove_dead_code();
    }
  }
  return removed;
}

void Editor::check_operands(const Entry& entry) const {
  for (size_t k = 0; k < entry.expected.size(); ++k) {
    const Type& given = type(entry.node.operands[k]);
    const Type& expected = entry.expected[k];
    if (same_elements(given, expected) && given.form == expected.form &&
        (given.layout == expected.layout || !shows_layout(entry.node, k))) {
      continue;
    }
    fail(ErrorKind::Value, "it needs {} where it has '{}', which is {}", to_string(expected),
         node(producer(entry.node.operands[k])).name, to_string(given));
  }
}

Graph Editor::finish() const {
  Graph graph;
  std::vector<Value> renamed(definitions_.size());
  for (const NodeId id : order_) {
    const Node& current = node(id);
    std::vector<Type> types;
    for (const Value result : current.results) types.push_back(type(result));
    std::vector<Value> operands;
    std::vector<Value> results;
    try {
      for (const Value operand : current.operands) {
        operands.push_back(renamed[operand.id]);
        if (operands.back().id < 0)
          fail(ErrorKind::Value, "it uses '{}', which comes later", node(producer(operand)).name);
      }
      check_operands(entry(id));
      switch (current.role) {
        case Role::Input: results = {graph.add_input(current.name, types[0], current.constant)}; break;
        case Role::Output: graph.set_outputs(std::move(operands)); break;
        case Role::Op:
          std::vector<Graph> regions = finish_all(current.regions);
          result_types(graph, current.kind, operands, types, regions);
          results =
              graph.add_op(current.kind, std::move(operands), types, current.location, std::move(regions)).results;
      }
    } catch (const Error& error) {
      fail(ErrorKind::Value, "{} is broken: {}", describe(id), error.what());
    }
    for (size_t k = 0; k < results.size(); ++k) renamed[current.results[k].id] = results[k];
  }
  return graph;
}

}  // namespace spotweld
