// The stored form of a quantised weight, which is the same for every target. Its ops read only constants, so they run
// once, and a saved file holds their results.
#pragma once

#include "aten/tensor.h"

namespace spotweld::quantize {

// The size of the groups that `channels` are cut into, after padding.
int64_t group_size(int64_t channels);
// [..., channels] as [..., groups, group size], padded with zeros.
aten::Tensor in_groups(const aten::Tensor& x);

struct Weight {
  int bits = 8;
  aten::Tensor bytes;   // U8 [batch, columns, groups, bytes of a group], with the columns padded to whole strips.
  aten::Tensor scales;  // BF16 [batch, columns, groups].
};

// `matrix` is [batch, columns, taps, channels], and each tap has groups of its own. They are rotated as op::Quantize
// rotates activations.
Weight encode(const aten::Tensor& matrix, int bits);
// The F32 values [..., groups, group size] that some of a weight's `bytes` and `scales` stand for.
aten::Tensor decode(const Weight& part);

// The bytes of a Weight for an I8 matrix, which is neither rotated nor scaled.
aten::Tensor encode_integers(const aten::Tensor& matrix);

}  // namespace spotweld::quantize
