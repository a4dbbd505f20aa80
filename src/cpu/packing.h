// Graph-building steps shared by the plans for matmul, convolution and attention.
#pragma once

#include "cpu/layout_guess.h"
#include "cpu/target.h"
#include "graph/builder.h"

namespace spotweld::cpu {

std::vector<int> sequence(int begin, int end);
Value widen(Builder& builder, Value value);      // To the dtype of its arithmetic.
Value swap_last(Builder& builder, Value value);  // Transposes a batch of matrices.
// Dense, with the dimensions laid out in `order`.
Value pack_dense(Builder& builder, Value value, const std::vector<int>& order);
// [outer..., depth..., columns] as [outer..., panel, depth..., width].
Value pack_panels(Builder& builder, Value value, int outer, int width);

// Each appends a Dot, and what it needs, in place of the op.
Value plan_matmul(Builder& builder, LayoutGuesser& layouts, Value a, Value b, bool returned_along_rows,
                  const Target& target);
Value plan_convolution(Builder& builder, LayoutGuesser& layouts, const op::Convolution& convolution, Value input,
                       Value weight, const Shape& result, const Target& target);
// Appends the same op with a tile, on operands that lie as it needs them.
std::vector<Value> plan_attention(Builder& builder, LayoutGuesser& layouts, const Op& op, std::vector<Value> operands,
                                  const Target& target);

}  // namespace spotweld::cpu
