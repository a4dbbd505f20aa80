// Shapes, strides and the coordinates that go with them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "index/expr.h"

namespace spotweld {

using Shape = std::vector<Expr>;
using Coords = std::vector<Expr>;

constexpr size_t kMaxRank = 64;  // As in PyTorch's own kernels.

Expr element_count(std::span<const Expr> shape);
// At least 1, and exact for a constant that is. For choices that affect only speed.
inline int64_t likely_extent(const Expr& extent) { return std::max<int64_t>(estimate(extent), 1); }
// One variable for each dimension, numbered from `first`.
Coords counters(VarKind kind, std::span<const Expr> shape, int first = 0);
inline Coords dims_of(std::span<const Expr> shape) { return counters(VarKind::Dim, shape); }

std::vector<Expr> row_major_strides(std::span<const Expr> shape);
// Dense strides for dimensions laid out in `order`, outermost first.
std::vector<Expr> dense_strides(std::span<const Expr> shape, std::span<const int> order);
Expr dot(std::span<const Expr> coords, std::span<const Expr> strides);
// A position in row-major order, and back. `delinearize` assumes that the position is in range.
Expr linearize(std::span<const Expr> coords, std::span<const Expr> shape);
Coords delinearize(const Expr& position, std::span<const Expr> shape);

std::string to_string(std::span<const Expr> list);  // As in "[2, 3]".

}  // namespace spotweld
