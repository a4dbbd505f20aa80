// Matmuls, convolutions and lookups over a quantised weight.
#pragma once

#include "quantize/weight.h"

namespace spotweld::quantize {

// x [batch..., m, k] times the transpose of w [batch..., n, k], whose batch dimensions may have size 1.
aten::Tensor linear(const aten::Tensor& x, const aten::Tensor& w, int bits);
// The same for w = stack[choices], where `stack` is [count, n, k] and `choices` is [batch...].
aten::Tensor chosen_linear(const aten::Tensor& x, const aten::Tensor& stack, const aten::Tensor& choices, int bits);
// As `linear`, for I8 operands, with the exact I32 sums.
aten::Tensor integer_linear(const aten::Tensor& x, const aten::Tensor& w);
aten::Tensor convolution(const aten::Tensor& input, const aten::Tensor& w, const op::Convolution& attributes,
                         const Shape& result, int bits);
aten::Tensor integer_convolution(const aten::Tensor& input, const aten::Tensor& w, const op::Convolution& attributes,
                                 const Shape& result);
// The rows of `table` at `index`, as F32 [index's shape..., columns].
aten::Tensor lookup(const aten::Tensor& table, const aten::Tensor& index, op::Addressing addressing, int bits);

}  // namespace spotweld::quantize
