// A graph that is edited in place, through handles that stay valid: the API on which users write passes.
//
// A misuse, such as a handle to an erased node, is a Value error. Between edits the graph may be broken; `finish` and
// `verify` then name the node at fault.
#pragma once

#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace spotweld {

struct NodeId {
  int id = -1;
  auto operator<=>(const NodeId&) const = default;
};

class Editor {
 public:
  enum class Role : uint8_t { Input, Op, Output };
  struct Node {
    Role role = Role::Op;
    std::string name;  // The user's for an input, else the operator's and a number.
    op::Kind kind;
    std::vector<Value> operands;
    std::vector<Value> results;
    std::vector<std::shared_ptr<Editor>> regions;
    Location location;
    bool constant = false;
  };

  explicit Editor(const Graph& graph);
  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;

  // The inputs, the ops in the order in which they run, and the output.
  std::vector<NodeId> nodes() const { return {order_.begin(), order_.end()}; }
  NodeId output() const { return order_.back(); }
  const Node& node(NodeId id) const { return entry(id).node; }
  const Type& type(Value value) const { return definition(value).type; }
  NodeId producer(Value value) const { return definition(value).producer; }
  std::vector<NodeId> users(Value value) const;  // Each once, oldest first.
  bool has_effect(NodeId id) const;

  Value add_input(std::string name, Type type, bool constant);
  // Inserts the ops of `body` with `arguments` for its inputs, and returns what stands for its outputs.
  std::vector<Value> insert(const Graph& body, std::span<const Value> arguments, NodeId before);
  // In every use but those from which `replacement` is computed.
  void replace(Value value, Value replacement);
  void set_operand(NodeId id, size_t position, Value value);
  void move(NodeId id, NodeId before);
  void erase(NodeId id);  // Of an op whose results nothing uses.

  // Whether each user of these nodes is one of them, or the output.
  bool is_leaf_subgraph(std::span<const NodeId> ids) const;
  // Copies ops, with their regions, in the graph's order. The copies use each other where the originals do, and the
  // originals' operands elsewhere. They are returned in the order of `ids`.
  std::vector<NodeId> clone_subgraph(std::span<const NodeId> ids, NodeId before);
  // Erases the ops on which no output and no effect depends, also in regions, and counts them.
  int remove_dead_code();

  Graph finish() const;
  void verify() const { finish(); }

 private:
  struct Entry {
    Node node;
    std::vector<Type> expected;  // The operands' types from which the results' were worked out.
    std::list<NodeId>::iterator place;
    bool erased = false;
  };
  struct Definition {
    Type type;
    NodeId producer;
    std::vector<NodeId> uses = {};  // One for each operand.
  };

  const Entry& entry(NodeId id) const;
  const Definition& definition(Value value) const;
  void require_op(NodeId id, const char* action) const;
  std::list<NodeId>::iterator place_before(NodeId before) const;
  NodeId add(Node node, const std::vector<Type>& result_types, std::list<NodeId>::iterator place);
  std::vector<Value> add_ops(const Graph& body, std::span<const Value> arguments, std::list<NodeId>::iterator place);
  std::vector<bool> ancestors_of(Value value) const;
  Value with_layout_of(Value value, Value like);
  void check_operands(const Entry& entry) const;
  std::string describe(NodeId id) const;

  std::vector<Entry> entries_;
  std::vector<Definition> definitions_;
  std::list<NodeId> order_;
};

}  // namespace spotweld
