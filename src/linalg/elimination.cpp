// Cholesky and LU halve their matrix recursively, so nearly all of their work is in products.
#include "linalg/elimination.h"

#include <cmath>
#include <utility>

#include "linalg/products.h"

namespace spotweld::linalg {
namespace {

// Columns that are eliminated one by one.
constexpr int64_t kCholeskyPanel = 32;
constexpr int64_t kLuPanel = 8;
constexpr int64_t kSwappedColumnsPerTask = 16;

int64_t first_half(int64_t length, int64_t panel) { return pieces_of(length / 2, panel) * panel; }

template <class T>
void clear_upper(Matrix<T> a) {
  for (int64_t j = 1; j < a.columns; ++j) std::fill_n(&a(0, j), j, T{0});
}

template <class T>
void divide_column(Matrix<T> x, T divisor) {
  for (int64_t i = 0; i < x.rows; ++i) x.data[i] /= divisor;
}

// The first of equals.
template <class T>
int64_t largest_row(Matrix<T> x) {
  int64_t row = 0;
  T largest = std::abs(x.data[0]);
  for (int64_t i = 1; i < x.rows; ++i) {
    if (std::abs(x.data[i]) > largest) [[unlikely]] {
      largest = std::abs(x.data[i]);
      row = i;
    }
  }
  return row;
}

template <class T>
int64_t cholesky_by_halves(Matrix<T> a, Threads& threads) {
  const int64_t n = a.rows;
  if (n <= kCholeskyPanel) {
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t k = 0; k < j; ++k) subtract_multiple(&a(j, j), a(j, k), &a(j, k), n - j);
      if (!(a(j, j) > 0)) return j + 1;
      a(j, j) = std::sqrt(a(j, j));
      divide_column(a.block(j + 1, j, n - j - 1, 1), a(j, j));
    }
    return 0;
  }
  const int64_t half = first_half(n, kCholeskyPanel);
  const Matrix<T> top = a.block(0, 0, half, half);
  const Matrix<T> below = a.block(half, 0, n - half, half);
  if (const int64_t failed = cholesky_by_halves(top, threads)) return failed;
  solve_triangular(top, {}, below.transposed(), threads);
  add_product(a.from(half, half), T{-1}, below, below.transposed(), threads, /*lower=*/true);
  const int64_t failed = cholesky_by_halves(a.from(half, half), threads);
  return failed == 0 ? 0 : half + failed;
}

template <class T>
int32_t lu_by_columns(Matrix<T> a, Pivots pivots) {
  int32_t failed = 0;
  for (int32_t k = 0; k < pivots.rows; ++k) {
    const int64_t row = k + largest_row(a.from(k, k));
    pivots(k) = static_cast<int32_t>(row + 1);
    for (int64_t j = 0; j < a.columns; ++j) std::swap(a(k, j), a(row, j));
    const Matrix<T> below = a.block(k + 1, k, a.rows - k - 1, 1);
    if (a(k, k) != 0) {
      divide_column(below, a(k, k));
    } else if (failed == 0) {
      failed = k + 1;
    }
    for (int64_t j = k + 1; j < a.columns; ++j) subtract_multiple(&a(k, j) + 1, a(k, j), below.data, below.rows);
  }
  return failed;
}

// The rows of D's next block, and the row that is swapped with the last of them.
template <class T>
std::pair<int64_t, int64_t> choose_block(Matrix<T> a) {
  constexpr auto kThreshold = static_cast<T>(0.6403882032022076);  // (1 + sqrt(17)) / 8 bounds the growth best.
  if (a.rows == 1) return {1, 0};
  const int64_t row = 1 + largest_row(a.from(1, 0));
  const T own = std::abs(a(0, 0));
  const T in_column = std::abs(a(row, 0));
  if (!(own < kThreshold * in_column)) return {1, 0};
  T in_row = 0;
  for (int64_t k = 0; k < a.rows; ++k) {
    if (k != row) in_row = std::max(in_row, std::abs(k < row ? a(row, k) : a(k, row)));
  }
  if (own >= kThreshold * in_column * (in_column / in_row)) return {1, 0};
  return {std::abs(a(row, row)) >= kThreshold * in_row ? 1 : 2, row};
}

// Swaps two rows and the same two columns, in the lower triangle.
template <class T>
void swap_symmetric(Matrix<T> a, int64_t p, int64_t q) {
  const auto at = [&](int64_t i, int64_t j) -> T& { return a(std::max(i, j), std::min(i, j)); };
  for (int64_t k = 0; k < a.rows; ++k) {
    if (k != p && k != q) std::swap(at(p, k), at(q, k));
  }
  std::swap(a(p, p), a(q, q));
}

// Multiplies a row vector by the inverse of a block of D. Its element off the diagonal is the largest.
template <class T>
void divide_by_block(Matrix<T> block, Matrix<T> x) {
  if (block.rows == 1) {
    x(0, 0) /= block(0, 0);
    return;
  }
  const T first = block(0, 0) / block(1, 0);
  const T last = block(1, 1) / block(1, 0);
  const T determinant = (first * last - 1) * block(1, 0);
  const T left = x(0, 0);
  x(0, 0) = (last * left - x(0, 1)) / determinant;
  x(0, 1) = (first * x(0, 1) - left) / determinant;
}

}  // namespace

template <class T>
int32_t factor_cholesky(Matrix<T> a, Threads& threads) {
  const int64_t failed = cholesky_by_halves(a, threads);
  clear_upper(a);
  return static_cast<int32_t>(failed);
}

template <class T>
void swap_rows(Matrix<T> a, Pivots pivots, bool undo, Threads& threads) {
  if (a.empty()) return;
  threads.for_each(pieces_of(a.columns, kSwappedColumnsPerTask), 3 * pivots.rows * a.columns, [&](int64_t task) {
    const Matrix<T> part = a.column_range(task * kSwappedColumnsPerTask, kSwappedColumnsPerTask);
    for (int64_t j = 0; j < part.columns; ++j) {
      for (int64_t step = 0; step < pivots.rows; ++step) {
        const int64_t k = undo ? pivots.rows - 1 - step : step;
        std::swap(part(k, j), part(std::clamp<int64_t>(pivots(k), 1, a.rows) - 1, j));
      }
    }
  });
}

template <class T>
int32_t factor_lu(Matrix<T> a, Pivots pivots, Threads& threads) {
  if (pivots.rows <= kLuPanel) return lu_by_columns(a, pivots);
  const auto half = static_cast<int32_t>(first_half(pivots.rows, kLuPanel));
  const Pivots later = pivots.from(half, 0);
  const Matrix<T> right = a.from(0, half);
  const Matrix<T> below = a.block(half, 0, a.rows - half, half);
  const int32_t failed_first = factor_lu(a.column_range(0, half), pivots.row_range(0, half), threads);
  swap_rows(right, pivots.row_range(0, half), false, threads);
  solve_triangular(a.block(0, 0, half, half), {.unit = true}, right.row_range(0, half), threads);
  add_product(a.from(half, half), T{-1}, below, right.row_range(0, half), threads);
  const int32_t failed_later = factor_lu(a.from(half, half), later, threads);
  swap_rows(below, later, false, threads);
  for (int64_t k = 0; k < later.rows; ++k) later(k) += half;
  return failed_first != 0 || failed_later == 0 ? failed_first : half + failed_later;
}

template <class T>
void solve_lu(Matrix<T> lu, Pivots pivots, bool transpose, Matrix<T> b, Threads& threads) {
  const Matrix<T> factors = transpose ? lu.transposed() : lu;
  if (!transpose) swap_rows(b, pivots, false, threads);
  solve_triangular(factors, {.unit = !transpose}, b, threads);
  solve_triangular(factors, {.upper = true, .unit = transpose}, b, threads);
  if (transpose) swap_rows(b, pivots, true, threads);
}

template <class T>
int32_t factor_ldl(Matrix<T> a, Pivots pivots, Threads& threads) {
  int32_t failed = 0;
  const Zeros<T> undivided(a.rows, 2);
  for (int32_t k = 0; k < a.rows;) {
    const Matrix<T> rest = a.from(k, k);
    const std::pair<int64_t, int64_t> choice = choose_block(rest);
    const int64_t size = choice.first;
    swap_symmetric(rest, size - 1, choice.second);
    for (int64_t i = 0; i < size; ++i)
      pivots(k + i) = static_cast<int32_t>(k + choice.second + 1) * (size == 1 ? 1 : -1);
    if (size == 1 && !(std::abs(rest(0, 0)) > 0)) {
      if (failed == 0) failed = k + 1;
    } else {
      const Matrix<T> below = rest.block(size, 0, rest.rows - size, size);
      const int64_t n = below.rows;
      copy(below, undivided.block(0, 0, n, size), threads);
      for (int64_t i = 0; i < n; ++i) divide_by_block(rest.block(0, 0, size, size), below.row_range(i, 1));
      threads.for_each(n, n * n / 8, [&](int64_t j) {
        for (int64_t c = 0; c < size; ++c) {
          subtract_multiple(&rest(size + j, size + j), below(j, c), &undivided(j, c), n - j);
        }
      });
    }
    k += static_cast<int32_t>(size);
  }
  clear_upper(a);
  return failed;
}

template <class T>
bool solve_ldl(Matrix<T> ldl, Pivots pivots, Matrix<T> b, Threads& threads) {
  const int64_t n = ldl.rows;
  const auto size_at = [&](int64_t k) -> int64_t { return pivots(k) < 0 ? 2 : 1; };
  const auto row_at = [&](int64_t k) { return std::abs(int64_t{pivots(k)}) - 1; };
  for (int64_t k = 0; k < n; k += size_at(k)) {
    if (row_at(k) < 0 || row_at(k) >= n || (pivots(k) < 0 && (k + 1 == n || pivots(k + 1) != pivots(k)))) return false;
  }
  if (b.empty()) return true;
  threads.for_each(b.columns, n * n * b.columns / 4, [&](int64_t j) {
    const Matrix<T> x = b.column(j);
    for (int64_t k = 0; k < n; k += size_at(k)) {
      const int64_t size = size_at(k);
      std::swap(x(k + size - 1), x(row_at(k)));
      add_product(x.from(k + size, 0), T{-1}, ldl.from(k + size, k).column_range(0, size), x.row_range(k, size));
      divide_by_block(ldl.block(k, k, size, size), x.row_range(k, size).transposed());
    }
    for (int64_t end = n; end > 0; end -= size_at(end - 1)) {
      const int64_t size = size_at(end - 1);
      const Matrix<T> below = ldl.block(end, end - size, n - end, size);
      add_product(x.row_range(end - size, size), T{-1}, below.transposed(), x.from(end, 0));
      std::swap(x(end - 1), x(row_at(end - 1)));
    }
  });
  return true;
}

#define SPOTWELD_INSTANTIATE(T)                                         \
  template int32_t factor_cholesky(Matrix<T>, Threads&);                \
  template int32_t factor_lu(Matrix<T>, Pivots, Threads&);              \
  template void solve_lu(Matrix<T>, Pivots, bool, Matrix<T>, Threads&); \
  template int32_t factor_ldl(Matrix<T>, Pivots, Threads&);             \
  template bool solve_ldl(Matrix<T>, Pivots, Matrix<T>, Threads&);
SPOTWELD_INSTANTIATE(float)
SPOTWELD_INSTANTIATE(double)
#undef SPOTWELD_INSTANTIATE
template void swap_rows(Matrix<int32_t>, Pivots, bool, Threads&);

}  // namespace spotweld::linalg
