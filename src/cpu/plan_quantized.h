// Prepares the ops of quantised products for the CPU's kernels.
#pragma once

#include "cpu/layout_guess.h"
#include "cpu/target.h"
#include "graph/builder.h"

namespace spotweld::cpu {

// Appends a Quantize whose groups are contiguous in memory.
std::vector<Value> plan_quantize(Builder& builder, LayoutGuesser& layouts, Value source);
// Appends the same op with a tile.
Value plan_quantized_dot(Builder& builder, op::QuantizedDot dot, std::vector<Value> operands, const Target& target);

}  // namespace spotweld::cpu
