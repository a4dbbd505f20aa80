#include <numeric>

#include "cpu/backend.h"
#include "cpu/packing.h"
#include "graph/rewrite.h"

namespace spotweld::cpu {

std::vector<int> sequence(int begin, int end) {
  std::vector<int> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

Value pack_dense(Builder& builder, Value value, const std::vector<int>& order) {
  const Shape shape = builder.shape(value);
  return builder.pack(value, dot(dims_of(shape), dense_strides(shape, order)));
}

Value pack_panels(Builder& builder, Value value, int outer, int width) {
  Shape shape = builder.shape(value);
  Coords coords = dims_of(shape);
  shape.insert(shape.begin() + outer, ceil_div(shape.back(), width));
  coords.insert(coords.begin() + outer, floor_div(coords.back(), width));
  shape.back() = width;
  coords.back() = mod(coords.back(), width);
  return builder.pack(value, linearize(coords, shape));
}

Value widen(Builder& builder, Value value) { return builder.cast(value, arithmetic_type(builder.dtype(value))); }

Graph plan_contractions(const Graph& graph, const Target& target) {
  LayoutGuesser layouts;
  return rewrite(graph, [&](Builder& builder, const Op& op, const std::vector<Value>& in) -> std::optional<std::vector<Value>> {
    if (op.is<op::Matmul>()) return {{plan_matmul(builder, layouts, in[0], in[1], target)}};
    const auto* convolution = op.as<op::Convolution>();
    if (convolution == nullptr) return std::nullopt;
    return {{plan_convolution(builder, layouts, *convolution, in[0], in[1], graph.type(op.results[0]).shape, target)}};
  });
}

}  // namespace spotweld::cpu
