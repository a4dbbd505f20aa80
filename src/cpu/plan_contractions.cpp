#include <algorithm>
#include <numeric>

#include "cpu/backend.h"
#include "cpu/packing.h"
#include "cpu/plan_chosen.h"
#include "cpu/plan_quantized.h"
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

Value swap_last(Builder& builder, Value value) {
  std::vector<int> order = sequence(0, builder.graph().type(value).rank());
  std::swap(order[order.size() - 1], order[order.size() - 2]);
  return builder.permute(value, order);
}

Graph plan_contractions(const Graph& graph, const Target& target) {
  LayoutGuesser layouts;
  const std::vector<bool> returned = returned_along_rows(graph);
  return rewrite(
      graph, [&](Builder& builder, const Op& op, const std::vector<Value>& in) -> std::optional<std::vector<Value>> {
        if (op.is<op::Matmul>()) {
          if (const std::optional<Value> product = plan_chosen_product(builder, in[0], in[1], target))
            return {{*product}};
          return {{plan_matmul(builder, layouts, in[0], in[1], returned[op.results[0].id], target)}};
        }
        if (op.is<op::Attention>()) return plan_attention(builder, layouts, op, in, target);
        if (op.is<op::Quantize>()) return plan_quantize(builder, layouts, in[0]);
        if (const auto* dot = op.as<op::QuantizedDot>()) return {{plan_quantized_dot(builder, *dot, in, target)}};
        const auto* convolution = op.as<op::Convolution>();
        if (convolution == nullptr) return std::nullopt;
        return {
            {plan_convolution(builder, layouts, *convolution, in[0], in[1], graph.type(op.results[0]).shape, target)}};
      });
}

}  // namespace spotweld::cpu
