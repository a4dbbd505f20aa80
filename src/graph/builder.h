// Appends primitives to a graph and works out their types.
//
// It simplifies as it goes: a view of a view is one view, and an identity view or cast is its operand. An op with an
// empty result, or one that would read an empty operand, becomes a Constant (with a Check where it must fault), so
// later stages loop over nothing only where a size may be zero. A call that breaks an op's contract is an Internal
// error.
#pragma once

#include <utility>
#include <vector>

#include "graph/graph.h"

namespace spotweld {

// In nodes. Composed maps can double in size with each view, so past this a view is stacked on the one before.
constexpr int64_t kMaxMapComplexity = 200;

class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(&graph) {}

  Graph& graph() const { return *graph_; }
  void set_location(Location location) { location_ = std::move(location); }
  const Location& location() const { return location_; }
  // Copies, because the graph moves its own as it grows.
  Shape shape(Value value) const { return graph_->type(value).shape; }
  DType dtype(Value value) const { return graph_->type(value).dtype; }

  Value constant(Scalar value, Shape shape = {});
  Value undefined(DType dtype, Shape shape);
  Value iota(Shape shape, Expr value);
  Value random(Shape shape, int64_t stream);

  Value apply(Arith arith, std::vector<Value> operands);  // Any but Cast, Bitcast and Frexp.
  Value cast(Value source, DType to);
  Value bitcast(Value source, DType to);
  std::pair<Value, Value> frexp(Value source);
  Value check(Value value, Value ok, Fault fault);

  Value view(Value source, Shape shape, Coords map);
  Value reshape(Value source, Shape shape);  // Where sizes decide, the caller vouches for the number of elements.
  Value permute(Value source, const std::vector<int>& order);  // Result dimension k is source dimension order[k].
  Value broadcast(Value source, Shape shape);                  // Aligns trailing dimensions, as NumPy does.
  Value slice(Value source, int axis, const Expr& start, const Expr& length, const Expr& step = 1);
  // A negative amount crops.
  Value pad(Value source, const std::vector<Expr>& before, const std::vector<Expr>& after, Scalar fill);
  Value concat(const std::vector<Value>& parts, int axis);

  Value reduce(op::Reduction kind, Value source, std::vector<int> axes);  // Sum, Prod, Min or Max.
  std::pair<Value, Value> arg_reduce(op::Reduction kind, Value source, std::vector<int> axes);
  Value dot(Value a, Value b, std::vector<int> axes, std::optional<op::Tile> tile = std::nullopt);
  std::vector<Value> scan(std::vector<Value> sources, op::Scan scan, Graph combine);
  Value codelet(std::vector<Value> sources, Graph body);
  Value sort(Value keys, op::Sort sort);
  Value search(Value boundaries, Value values, bool right);
  Value gather(Value source, std::vector<Value> indices, op::Addressing from);
  Value scatter(Value base, Value updates, std::vector<Value> indices, op::Scatter scatter);
  Value matmul(Value a, Value b);
  Value convolution(Value input, Value weight, op::Convolution convolution);
  // None of these three takes an empty operand.
  std::vector<Value> attention(std::vector<Value> operands, op::Attention attention, Graph score);
  std::vector<Value> quantize(Value source);
  Value quantized_dot(std::vector<Value> operands, op::QuantizedDot dot);

  // `result` gives a convolution its shape and a matmul its dtype.
  std::vector<Value> library(op::Library library, std::vector<Value> operands, const Type& result = {});

  std::vector<Value> branch(Value index, std::vector<Value> operands, std::vector<Graph> arms);
  std::vector<Value> loop(Value go, std::vector<Value> state, const std::vector<Value>& operands, Graph body);

  Value pack(Value source, Expr address);
  Value place(Value source, std::vector<Expr> strides, bool complex = false);
  Value alias(Value base, const Type& type, Expr byte_offset);
  void write(Value input, Value value);
  // Has the program raise `fault` unless low <= high. If both are constants, it is thrown now.
  void require(const Expr& low, const Expr& high, const Fault& fault);
  void require_equal(const Expr& a, const Expr& b, const Fault& fault);

 private:
  struct Draft;
  Draft draft(op::Kind kind, std::vector<Value> operands, const Type& stated = {},
              std::vector<Graph> regions = {}) const;
  std::vector<Value> append(Draft op);
  // If an operand or the result is empty, appends Constants instead: `fill` for the first result, else zeros.
  std::vector<Value> append_unless_empty(Draft op, std::optional<Scalar> fill = std::nullopt);
  void require_target(const op::Addressing& addressing, const Shape& target, const Shape& domain);
  Value filled(Scalar value, const Type& like);
  std::vector<Value> reduction(op::Reduce reduce, std::vector<Value> operands);

  Graph* graph_;
  Location location_;
};

// The result of a reduction over no elements. For ArgMin and ArgMax, the value.
Scalar identity_of(op::Reduction kind, DType dtype);

}  // namespace spotweld
