#include "cpu/plan_quantized.h"

#include "cpu/micro_kernel.h"
#include "cpu/packing.h"
#include "cpu/tile.h"

namespace spotweld::cpu {

std::vector<Value> plan_quantize(Builder& builder, LayoutGuesser& layouts, Value source) {
  const int rank = builder.graph().type(source).rank();
  if (layouts.guess(builder.graph(), source).stride(rank - 1) != 1)
    source = pack_dense(builder, source, sequence(0, rank));
  return builder.quantize(source);
}

Value plan_quantized_dot(Builder& builder, op::QuantizedDot dot, std::vector<Value> operands, const Target& target) {
  Shape outer = builder.shape(operands[2]);
  outer.resize(outer.size() - dot.group_axes);
  const int64_t rows = outer.size() > 1 ? ample_extent(outer.end()[-2]) : 1;
  dot.tile =
      tile_for(choose_micro_kernel({dot.bits, operands.size() > 3}, target), rows, ample_extent(outer.back()), target);
  return builder.quantized_dot(std::move(operands), dot);
}

}  // namespace spotweld::cpu
