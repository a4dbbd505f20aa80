// The tensor graph: a functional program in SSA form, with ops in an order in which they can run.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "graph/ops.h"

namespace spotweld {

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda } kind = Kind::Cpu;
  int index = 0;
  bool operator==(const Device&) const = default;
};

enum class Form : uint8_t {
  Tensor,
  Number,  // A Python bool, int or float known only at run time: a 0-d Bool, I64 or F64 that promotes weakly.
  Object,  // Anything else that the host holds, such as a sparse tensor. Only opaque Calls use it.
};

// Where the elements of a tensor of the host's lie in its storage, in elements.
struct Layout {
  std::vector<Expr> strides;
  Expr offset = 0;
  // The last dimension has a real and an imaginary part, and the host sees a complex tensor without that dimension.
  bool complex = false;
  bool operator==(const Layout&) const = default;
};

struct Type {
  DType dtype = DType::F32;
  Shape shape = {};
  // Present for tensors that are inputs or results of Place, Alias and Call. The compiler lays out all others.
  std::optional<Layout> layout = std::nullopt;
  Form form = Form::Tensor;
  // Of an input or a Call's result. Primitives work on the device that their graph is compiled for.
  Device device = {};
  int rank() const { return static_cast<int>(shape.size()); }
  bool empty() const { return element_count(shape) == 0; }
  bool operator==(const Type&) const = default;
};

// The user's file and line.
struct Location {
  std::string file;
  int line = 0;
  bool operator==(const Location&) const = default;
};
std::string to_string(const Location& location);  // "model.py:12", or "an unknown line".

// A value of one graph. Ids are dense, so passes keep facts about values in vectors.
struct Value {
  int id = -1;
  auto operator<=>(const Value&) const = default;
};

class Graph;

// How deep regions may nest, and the lists in a Call's argument.
constexpr int kMaxNesting = 32;

struct Op {
  op::Kind kind;
  std::vector<Value> operands;
  std::vector<Value> results;
  std::vector<Graph> regions;  // Closed graphs: what they use from outside arrives as operands.
  Location location;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&kind);
  }
  template <class Kind>
  bool is() const {
    return std::holds_alternative<Kind>(kind);
  }
};

// Whether the op does more than compute its results. Passes keep such ops, and their order among themselves.
// (A Random's place in that order is its stream, so it may move, or die.)
bool has_effect(const Op& op);

struct Input {
  Value value;
  std::string name;
  bool constant = false;  // Its data is the same in every call, so work that needs only constants is done once.
  int bits = 0;           // If not 0, the products and lookups that read this constant may round it to so many bits.
};

class Graph {
 public:
  Value add_input(std::string name, Type type, bool constant = false);
  Value add_input(Input like, Type type);  // With the name and attributes of an input of another graph.
  void set_bits(size_t input, int bits) { inputs_.at(input).bits = bits; }
  // Appends an op as it is. Builder works out result types and simplifies.
  const Op& add_op(op::Kind kind, std::vector<Value> operands, std::vector<Type> result_types, Location location = {},
                   std::vector<Graph> regions = {});
  void set_outputs(std::vector<Value> outputs) { outputs_ = std::move(outputs); }

  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<Op>& ops() const { return ops_; }
  const std::vector<Value>& outputs() const { return outputs_; }
  size_t value_count() const { return values_.size(); }
  // References stay valid only until the graph next grows.
  const Type& type(Value value) const { return values_.at(value.id).type; }
  std::vector<Type> types(const std::vector<Value>& values) const;
  const Op* producer(Value value) const;  // Null for an input.

 private:
  struct Definition {
    Type type;
    int op = -1;
  };
  Value define(Type type, int op);

  std::vector<Definition> values_;
  std::vector<Input> inputs_;
  std::vector<Op> ops_;
  std::vector<Value> outputs_;
};

}  // namespace spotweld
