// Products of two tensors that were quantised elsewhere, as torchao and PT2E write them. Either both are widened to
// I32, or both are dequantised, with scales and zero points that do not change along the sum. The bytes are then
// multiplied exactly, and the scales and zero points are applied to the sums.
#pragma once

#include <optional>

#include "aten/tensor.h"

namespace spotweld::quantize {

// Whether the graph has a product, and widens bytes.
bool may_multiply_bytes(const Graph& graph);

struct Factor {
  aten::Tensor tensor;
  bool is_frozen = false;
};

// Each gives nothing for other operands, or where the integer kernels would not be faster.
std::optional<aten::Tensor> matmul_of_bytes(const Factor& a, const Factor& b);
std::optional<aten::Tensor> convolution_of_bytes(const Factor& input, const aten::Tensor& weight,
                                                 const op::Convolution& attributes, const Shape& result);

}  // namespace spotweld::quantize
