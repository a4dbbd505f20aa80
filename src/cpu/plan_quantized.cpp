#include "cpu/plan_quantized.h"

#include "cpu/micro_kernel.h"
#include "cpu/packing.h"
#include "cpu/tile.h"
#include "graph/repeats.h"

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
  int64_t rows = outer.size() > 1 ? ample_extent(outer.end()[-2]) : 1;
  // AMX takes all rows that share their weights together, such as those of a small image.
  if (target.amx) {
    const int last = static_cast<int>(outer.size()) - 1;
    const Shape weights = builder.shape(without_repeats(builder, operands[1], 0, last));
    Expr all = 1;
    for (int dim = 0; dim < last; ++dim) all = all * (weights[dim] == 1 ? outer[dim] : 1);
    if (ample_extent(all) >= min_amx_rows(dot.bits)) rows = ample_extent(all);
  }
  dot.tile = tile_for({dot.bits, operands.size() > 3}, rows, ample_extent(outer.back()), target);
  return builder.quantized_dot(std::move(operands), dot);
}

}  // namespace spotweld::cpu
