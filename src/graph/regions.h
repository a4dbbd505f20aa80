// Building and rewriting the regions of Branches and Loops.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "graph/builder.h"

namespace spotweld {

inline bool is_control(const Op& op) { return op.is<op::Branch>() || op.is<op::Loop>(); }

// The position of the operand that a Branch or Loop gives to its regions' input `position`.
constexpr size_t operand_for_input(size_t position) { return position + 1; }
// How many of its regions' first inputs change from one iteration to the next.
inline size_t changing_inputs(const Op& control) { return control.is<op::Loop>() ? control.results.size() : 0; }

// A region under construction. Its parameters come first, and then what it captures from the graph around it.
class Closure {
 public:
  explicit Closure(const Builder& outer) : outer_(&outer.graph()), builder_(region_) {
    builder_.set_location(outer.location());
  }
  Closure(const Closure&) = delete;
  Closure& operator=(const Closure&) = delete;

  Builder& builder() { return builder_; }
  Value add_parameter(const Type& type);
  // The region's value for one of the outer graph's. Constants, iotas and views are made again inside, so that what
  // crosses the boundary is in memory anyway, and passes see a weight's layout and that it is frozen.
  Value capture(Value outer);
  // The outer values that the region's last inputs stand for.
  const std::vector<Value>& captured() const { return captured_; }
  Graph finish(std::vector<Value> outputs);

 private:
  const Graph* outer_;
  Graph region_;
  Builder builder_;
  std::map<Value, Value> inner_;
  std::vector<Value> captured_;
};

// Appends the ops of `region`, on `arguments` in place of its inputs, and returns its outputs. An argument that nothing
// uses may be kDropped.
std::vector<Value> inline_region(Builder& builder, const Graph& region, const std::vector<Value>& arguments);

// Applies `pass` to the regions of every Branch and Loop, innermost first, and then to the graph.
Graph everywhere(const Graph& graph, const std::function<Graph(const Graph&)>& pass);

// Whether `accept` takes an op of the graph, or of a region within it.
bool any_op(const Graph& graph, const std::function<bool(const Op&)>& accept);

// What the op itself may raise, or null.
const Fault* fault_of(const Op& op);

// Whether the op may raise a fault or, being control flow, may never end.
bool may_fail(const Op& op);

// Whether it can be computed ahead of any call, given its operands: it cannot fault, and no size goes into it.
bool is_foldable(const Graph& graph, const Op& op);

}  // namespace spotweld
