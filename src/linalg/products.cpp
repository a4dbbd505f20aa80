#include "linalg/products.h"

#include <cmath>
#include <limits>

namespace spotweld::linalg {
namespace {

// A tile packs both its operands, which at this size adds about a tenth. Eigen's registers hold 24 rows of floats.
constexpr int64_t kTileRows = 192;
constexpr int64_t kTileColumns = 192;
constexpr int64_t kCopyTile = 16;           // Elements along each side: a cache line of floats.
constexpr int64_t kSubstitutedRows = 16;    // A larger triangle is halved, which makes most of the work a product.
constexpr int64_t kRightSidesPerTask = 96;  // Each task packs the triangle again.

// Works on as many columns of `b` at once as there are lanes.
template <class T>
void substitute(Matrix<T> a, Triangle triangle, Matrix<T> b) {
  if (triangle.upper) {
    a = a.reversed();
    b = b.reversed();
  }
  for (int64_t first = 0; first < b.columns; first += Lanes<T>::kCount) {
    const Matrix<T> part = b.column_range(first, Lanes<T>::kCount);
    T x[kSubstitutedRows][Lanes<T>::kCount];
    for (int64_t i = 0; i < b.rows; ++i) {
      Lanes<T>{}.store(x[i]);
      for (int64_t j = 0; j < part.columns; ++j) x[i][j] = part(i, j);
    }
    for (int64_t i = 0; i < b.rows; ++i) {
      Lanes<T> row;
      row.load(x[i]);
      for (int64_t k = 0; k < i; ++k) {
        Lanes<T> solved;
        solved.load(x[k]);
        row.values -= a(i, k) * solved.values;
      }
      if (!triangle.unit) row.values /= a(i, i);
      row.store(x[i]);
    }
    for (int64_t i = 0; i < b.rows; ++i) {
      for (int64_t j = 0; j < part.columns; ++j) part(i, j) = x[i][j];
    }
  }
}

template <class T>
void solve_by_halves(Matrix<T> a, Triangle triangle, Matrix<T> b, Threads& threads) {
  const int64_t n = a.rows;
  if (n <= kSubstitutedRows) return substitute(a, triangle, b);
  const int64_t count = pieces_of(n / 2, kSubstitutedRows) * kSubstitutedRows;
  const int64_t first = triangle.upper ? n - count : 0;
  const int64_t rest = triangle.upper ? 0 : count;
  const Matrix<T> solved = b.row_range(first, count);
  const Matrix<T> others = b.row_range(rest, n - count);
  solve_by_halves(a.block(first, first, count, count), triangle, solved, threads);
  add_product(others, T{-1}, a.block(rest, first, n - count, count), solved, threads);
  solve_by_halves(a.block(rest, rest, n - count, n - count), triangle, others, threads);
}

}  // namespace

template <class T>
void add_product(Matrix<T> c, T factor, Matrix<T> a, Matrix<T> b, Threads& threads, bool lower) {
  const int64_t down = pieces_of(c.rows, kTileRows);
  const int64_t tiles = down * pieces_of(c.columns, kTileColumns);
  if (tiles <= 1) return add_product(c, factor, a, b);
  threads.for_each(tiles, product_cycles(c.rows, c.columns, a.columns), [&](int64_t tile) {
    const int64_t i = tile % down * kTileRows;
    const int64_t j = tile / down * kTileColumns;
    if (lower && i + kTileRows <= j) return;
    add_product(c.row_range(i, kTileRows).column_range(j, kTileColumns), factor, a.row_range(i, kTileRows),
                b.column_range(j, kTileColumns));
  });
}

template <class T>
void copy(Matrix<T> from, Matrix<T> to, Threads& threads) {
  if (to.empty()) return;
  const bool straight = from.row_stride == 1 && to.row_stride == 1;
  threads.for_each(pieces_of(to.columns, kCopyTile), to.rows * to.columns, [&](int64_t strip) {
    const Matrix<T> source = from.column_range(strip * kCopyTile, kCopyTile);
    const Matrix<T> target = to.column_range(strip * kCopyTile, kCopyTile);
    if (straight) {
      for (int64_t j = 0; j < target.columns; ++j) std::copy_n(&source(0, j), to.rows, &target(0, j));
      return;
    }
    // By way of a tile, each cache line is touched once. Those of one tile may all share a set of the cache.
    T tile[kCopyTile][kCopyTile];
    for (int64_t first = 0; first < to.rows; first += kCopyTile) {
      const int64_t height = std::min(kCopyTile, to.rows - first);
      for (int64_t i = 0; i < height; ++i) {
        for (int64_t j = 0; j < target.columns; ++j) tile[j][i] = source(first + i, j);
      }
      for (int64_t j = 0; j < target.columns; ++j) {
        for (int64_t i = 0; i < height; ++i) target(first + i, j) = tile[j][i];
      }
    }
  });
}

template <class T>
void set_identity(Matrix<T> a) {
  for (int64_t j = 0; j < a.columns; ++j) {
    for (int64_t i = 0; i < a.rows; ++i) a(i, j) = i == j ? 1 : 0;
  }
}

template <class T>
T largest_magnitude(Matrix<T> a) {
  T largest = 0;
  for (int64_t j = 0; j < a.columns; ++j) {
    for (int64_t i = 0; i < a.rows; ++i) {
      if (std::abs(a(i, j)) <= largest) continue;
      if (std::isnan(a(i, j))) return std::numeric_limits<T>::infinity();
      largest = std::abs(a(i, j));
    }
  }
  return largest;
}

template <class T>
void solve_triangular(Matrix<T> a, Triangle triangle, Matrix<T> b, Threads& threads) {
  if (b.empty()) return;
  if (b.columns <= kRightSidesPerTask) return solve_by_halves(a, triangle, b, threads);
  const int64_t cycles = product_cycles(a.rows, b.columns, a.rows) + 4 * a.rows * b.columns;
  threads.for_each(pieces_of(b.columns, kRightSidesPerTask), cycles, [&](int64_t task) {
    Threads alone;
    solve_by_halves(a, triangle, b.column_range(task * kRightSidesPerTask, kRightSidesPerTask), alone);
  });
}

#define SPOTWELD_INSTANTIATE(T)                                                  \
  template void add_product(Matrix<T>, T, Matrix<T>, Matrix<T>, Threads&, bool); \
  template void copy(Matrix<T>, Matrix<T>, Threads&);                            \
  template void set_identity(Matrix<T>);                                         \
  template T largest_magnitude(Matrix<T>);                                       \
  template void solve_triangular(Matrix<T>, Triangle, Matrix<T>, Threads&);
SPOTWELD_INSTANTIATE(float)
SPOTWELD_INSTANTIATE(double)
#undef SPOTWELD_INSTANTIATE

}  // namespace spotweld::linalg
