#include "aten/linalg/unrolled.h"

#include <algorithm>

namespace spotweld::aten {
namespace {

// Stored with the batch innermost. What is computed from it is laid out likewise.
Tensor side_by_side(const Tensor& x) {
  const Shape shape = x.shape();
  const Coords dims = dims_of(shape);
  return x.with(x.builder().pack(x.value(), (dims[1] * shape[2] + dims[2]) * shape[0] + dims[0]));
}

Tensor row_of(const Tensor& x, int64_t i) { return x.slice(1, i, 1); }
Tensor column_of(const Tensor& x, int64_t j) { return x.slice(2, j, 1); }
Tensor entry_of(const Tensor& x, int64_t i, int64_t j) { return column_of(row_of(x, i), j); }
Tensor coordinate(const Tensor& x, int axis) { return positions(x, axis).to(DType::I32); }
Tensor int32(const Tensor& like, int64_t value) { return full(like.builder(), Scalar::of_int(DType::I32, value)); }

// The rows of `x` that `rows` chooses among those from `first` on.
Tensor chosen_rows(const Tensor& x, const Tensor& rows, int64_t first = 0) {
  Tensor chosen = row_of(x, first);
  for (int64_t i = first + 1; i < x.size(1).value(); ++i) chosen = where(eq(rows, i), row_of(x, i), chosen);
  return chosen;
}

// The number of the first pivot that has failed, or 0.
Tensor first_failure(const Tensor& failed) {
  Tensor info = int32(failed, 0);
  for (int64_t k = failed.size(1).value(); k-- > 0;) info = where(row_of(failed, k), int32(failed, k + 1), info);
  return info;
}

// Both operands lie side by side.
Tensor substituted(const Tensor& a, Triangle triangle, const Tensor& b) {
  const int64_t n = a.size(1).value();
  const auto at = [&](int64_t step) { return triangle.upper ? n - 1 - step : step; };
  std::vector<Tensor> solved;
  for (int64_t i = 0; i < n; ++i) {
    Tensor row = row_of(b, at(i));
    for (int64_t k = 0; k < i; ++k) row = fma(-entry_of(a, at(i), at(k)), solved[k], row);
    solved.push_back(triangle.unit ? row : row / entry_of(a, at(i), at(i)));
  }
  if (triangle.upper) std::ranges::reverse(solved);
  return concat(solved, 1);
}

// Applies reflection k, whose vector is `below` under the diagonal.
Tensor reflected(const Tensor& c, const Tensor& below, const Tensor& tau, int64_t k) {
  Tensor share = row_of(c, k);
  for (int64_t i = k + 1; i < c.size(1).value(); ++i) share = fma(row_of(below, i), row_of(c, i), share);
  share = -tau * share;
  const Tensor i = coordinate(c, 1);
  return where(i < k, c, where(eq(i, k), c + share, fma(below, share, c)));
}

}  // namespace

Cholesky unrolled_cholesky(const Tensor& a) {
  const Tensor stored = side_by_side(a);
  std::vector<Tensor> columns;
  for (int64_t j = 0; j < a.size(2).value(); ++j) {
    Tensor column = column_of(stored, j);
    for (const Tensor& earlier : columns) column = fma(-earlier, row_of(earlier, j), column);
    const Tensor root = sqrt(row_of(column, j));
    const Tensor i = coordinate(a, 1);
    columns.push_back(side_by_side(where(i > j, column / root, where(eq(i, j), root, 0))));
  }
  const Tensor lower = concat(columns, 2);
  return {lower, first_failure(~(diagonal_of(lower) > 0))};
}

Pivoted unrolled_lu(const Tensor& a) {
  const int64_t rows = a.size(1).value();
  const Tensor i = coordinate(a, 1);
  const Tensor j = coordinate(a, 2);
  Tensor factors = side_by_side(a);
  std::vector<Tensor> pivots;
  for (int64_t k = 0; k < std::min(rows, a.size(2).value()); ++k) {
    Tensor largest = abs(entry_of(factors, k, k));
    Tensor pivot = int32(a, k).expand(largest.shape());
    for (int64_t other = k + 1; other < rows; ++other) {
      const Tensor magnitude = abs(entry_of(factors, other, k));
      pivot = where(magnitude > largest, other, pivot);
      largest = where(magnitude > largest, magnitude, largest);
    }
    pivots.push_back(pivot + 1);
    if (k + 1 == rows) break;
    const Tensor top = side_by_side(chosen_rows(factors, pivot, k));
    const Tensor swapped = where(eq(i, pivot), row_of(factors, k), factors);
    const Tensor divisor = column_of(top, k);
    const Tensor multiple = column_of(swapped, k) / where(eq(divisor, 0), 1, divisor);
    const Tensor below = where(j > k, fma(-multiple, top, swapped), where(eq(j, k), multiple, swapped));
    factors = side_by_side(where(i > k, below, where(eq(i, k), top, factors)));
  }
  return {factors, side_by_side(concat(pivots, 1)), first_failure(eq(diagonal_of(factors), 0))};
}

// Follows each row through the swaps.
Tensor unrolled_pivoted_rows(const Tensor& pivots, const Expr& rows, bool inverse) {
  Tensor row = arange(pivots.builder(), rows).to(DType::I32).unsqueeze(1).expand({pivots.size(0), rows, 1});
  const int64_t count = pivots.empty() ? 0 : pivots.size(1).value();
  for (int64_t step = 0; step < count; ++step) {
    const int64_t k = inverse ? step : count - 1 - step;
    const Tensor other = row_of(pivots, k) - 1;
    row = where(eq(row, k), other, where(eq(row, other), k, row));
  }
  return row;
}

Tensor unrolled_lu_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b, bool transpose) {
  const Tensor rows = side_by_side(unrolled_pivoted_rows(pivots, b.size(1), transpose));
  const Tensor a = transpose ? transposed(side_by_side(factors)) : side_by_side(factors);
  Tensor x = side_by_side(b);
  if (!transpose) x = side_by_side(chosen_rows(x, rows).expand(b.shape()));
  x = side_by_side(substituted(a, {.unit = !transpose}, x));
  x = side_by_side(substituted(a, {.upper = true, .unit = transpose}, x));
  return transpose ? chosen_rows(x, rows) : x;
}

Tensor unrolled_solve_triangular(const Tensor& a, Triangle triangle, const Tensor& b) {
  return side_by_side(substituted(side_by_side(a), triangle, side_by_side(b)));
}

Reflections unrolled_qr(const Tensor& a) {
  const int64_t rows = a.size(1).value();
  const Tensor i = coordinate(a, 1);
  const Tensor j = coordinate(a, 2);
  Tensor factors = side_by_side(a);
  std::vector<Tensor> taus;
  for (int64_t k = 0; k < std::min(rows, a.size(2).value()); ++k) {
    const Tensor column = column_of(factors, k);
    const Tensor head = row_of(column, k);
    Tensor tail = literal(a, 0).expand(head.shape());
    for (int64_t other = k + 1; other < rows; ++other) tail = maximum(tail, abs(row_of(column, other)));
    // Scaled, so that no square overflows.
    const Tensor scale = maximum(tail, abs(head));
    Tensor squares = literal(a, 0);
    for (int64_t other = k; other < rows; ++other) {
      const Tensor scaled = row_of(column, other) / scale;
      squares = fma(scaled, scaled, squares);
    }
    const Tensor is_clear = eq(tail, 0);
    const Tensor image = side_by_side(where(is_clear, head, -copysign(scale * sqrt(squares), head)));
    taus.push_back(side_by_side(where(is_clear, 0, (image - head) / image)));
    const Tensor below = side_by_side(where(is_clear | (i <= k), column, column / (head - image)));
    const Tensor done = where(eq(j, k), where(eq(i, k), image, below), factors);
    factors = side_by_side(where(j > k, reflected(factors, below, taus.back(), k), done));
  }
  return {factors, concat(taus, 1)};
}

Tensor unrolled_apply_q(const Reflections& q, bool transpose, const Tensor& c) {
  const int64_t count = q.tau.size(1).value();
  const Tensor vectors = side_by_side(q.vectors);
  const Tensor tau = side_by_side(q.tau);
  Tensor result = side_by_side(c);
  for (int64_t step = 0; step < count; ++step) {
    const int64_t k = transpose ? step : count - 1 - step;
    result = side_by_side(reflected(result, column_of(vectors, k), row_of(tau, k), k));
  }
  return result;
}

}  // namespace spotweld::aten
