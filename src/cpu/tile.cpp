#include "cpu/tile.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace spotweld::cpu {
namespace {

constexpr int kMaxVectors = 4;
constexpr int kMaxRows = 14;
constexpr int64_t kRoundExtent = 192;  // A multiple of the width and the height of every good tile.
constexpr int64_t kCacheWays = 8;      // Of the first-level cache, at least.

// Two multiply-adds and two loads issue in a cycle, a multiply-add takes four, and the second-level cache delivers a
// vector in two. Loads also cost a little when they are not the limit.
double step_cycles(int64_t rows, int64_t vectors) {
  const auto loads = static_cast<double>(rows + vectors);
  return std::max({static_cast<double>(rows * vectors) / 2, loads / 2, 4.0, 2.0 * static_cast<double>(vectors)}) +
         0.08 * loads;
}

}  // namespace

int64_t ample_extent(const Expr& extent) {
  return extent.is_constant() ? extent.value() : std::clamp<int64_t>(extent.range().hi, 2, kRoundExtent);
}

TileChoice choose_tile(int64_t rows, int64_t columns, DType dtype, int64_t row_stride_bytes, const Target& target,
                       int64_t width_multiple, double ragged_cost) {
  const int lanes = target.vector_bytes() / static_cast<int>(byte_size(dtype));
  const int64_t all_vectors = ceil_div(columns, lanes).value();
  const int64_t sets = row_stride_bytes == 0 ? kMaxRows : kCacheWayBytes / std::gcd(row_stride_bytes, kCacheWayBytes);
  TileChoice best{{}, std::numeric_limits<double>::infinity()};
  for (int vectors = 1; vectors <= std::min<int64_t>(kMaxVectors, all_vectors); ++vectors) {
    if (vectors * lanes % width_multiple != 0) continue;
    // The second operand's vectors and one broadcast need registers too.
    const int64_t by_registers = (target.vector_registers() - vectors - 1) / vectors;
    for (int height = 1; height <= std::min({by_registers, int64_t{kMaxRows}, sets * kCacheWays, rows}); ++height) {
      const int64_t full = all_vectors / vectors;
      const int64_t rest = all_vectors % vectors;
      const double cycles =
          (rest == 0 ? 1 : ragged_cost) * static_cast<double>(ceil_div(rows, height).value()) *
          (static_cast<double>(full) * step_cycles(height, vectors) + (rest == 0 ? 0 : step_cycles(height, rest)));
      if (cycles < best.cycles) best = {{height, vectors * lanes}, cycles};
    }
  }
  return best;
}

}  // namespace spotweld::cpu
