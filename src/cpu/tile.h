// Register tiles for contractions.
#pragma once

#include "cpu/target.h"
#include "graph/ops.h"

namespace spotweld::cpu {

constexpr int64_t kCacheWayBytes = 4096;  // Addresses this far apart share a set of the first-level cache.

struct TileChoice {
  op::Tile tile;
  double cycles = 0;  // For each step of the depth, over the whole result.
};

// The extent for which to shape vectors and tiles. One that sizes decide is taken to be long and round, since what is
// left at its end runs in narrower steps anyway.
int64_t ample_extent(const Expr& extent);

// The fastest tile for a result of `rows` by `columns`. `row_stride_bytes` separates the first operand's rows, or is 0
// if that is not known. Its width is a multiple of `width_multiple`, if that is more than a vector.
// The time is multiplied by `ragged_cost` if the last panel is narrower.
TileChoice choose_tile(int64_t rows, int64_t columns, DType dtype, int64_t row_stride_bytes, const Target& target,
                       int64_t width_multiple = 1, double ragged_cost = 1);

}  // namespace spotweld::cpu
