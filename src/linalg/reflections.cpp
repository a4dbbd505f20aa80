#include "linalg/reflections.h"

#include <cmath>
#include <limits>

#include "linalg/products.h"

namespace spotweld::linalg {
namespace {

constexpr int64_t kReflectionsPerBlock = 48;  // They are applied together, by products.
constexpr int64_t kMinBlocked = 9;            // Rows, reflections and columns. Fewer do not pay for a block.
constexpr int64_t kReflectedColumnsPerTask = 96;
constexpr int64_t kDeferredUpdates = 32;  // Of rank one. Each makes the next step's products with vectors longer.

template <class T>
T length_of(Matrix<T> x) {
  constexpr T kSafe = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();
  const T squares = dot(x.data, x.data, x.rows);
  if (squares > kSafe && std::isfinite(squares)) return std::sqrt(squares);
  const T largest = largest_magnitude(x);
  if (largest == 0) return 0;
  T scaled = 0;
  for (int64_t i = 0; i < x.rows; ++i) scaled += (x(i) / largest) * (x(i) / largest);
  return largest * std::sqrt(scaled);
}

// Finds the reflection that clears all but the first element of `x`, stores it there, and returns its tau.
template <class T>
T reflect(Matrix<T> x) {
  const T tail = length_of(x.from(1, 0));
  if (tail == 0) return 0;
  const T head = x(0);
  const T image = -std::copysign(std::hypot(head, tail), head);
  for (int64_t i = 1; i < x.rows; ++i) x.data[i] /= head - image;
  x(0) = image;
  return (image - head) / image;
}

// `v` is dense, and its first element counts as 1.
template <class T>
void apply_one(Matrix<T> v, T tau, Matrix<T> c) {
  for (int64_t j = 0; j < c.columns && tau != 0; ++j) {
    T* x = &c(0, j);
    const T share = tau * (x[0] + dot(v.data + 1, x + 1, v.rows - 1));
    x[0] -= share;
    subtract_multiple(x + 1, share, v.data + 1, v.rows - 1);
  }
}

// The product of a few reflections is I - V S V', with S upper triangular.
template <class T>
void apply_block(Matrix<T> reflections, Matrix<T> tau, bool transpose, Matrix<T> c, Threads& threads) {
  if (c.empty()) return;
  const int64_t count = tau.rows;
  const Zeros<T> v(c.rows, count);
  copy(reflections.column_range(0, count), v, threads);
  if (std::min(count, c.columns) < kMinBlocked) {
    for (int64_t step = 0; step < count; ++step) {
      const int64_t k = transpose ? step : count - 1 - step;
      apply_one(v.from(k, k), tau(k), c.from(k, 0));
    }
    return;
  }
  const Zeros<T> overlaps(count, count);
  const Zeros<T> s(count, count);
  for (int64_t k = 0; k < count; ++k) set_identity(v.block(0, k, k + 1, 1).reversed());
  add_product(overlaps, T{1}, v.transposed(), v);
  for (int64_t k = 0; k < count; ++k) {
    add_product(s.block(0, k, k, 1), -tau(k), s.block(0, 0, k, k), overlaps.block(0, k, k, 1));
    s(k, k) = tau(k);
  }
  const int64_t cycles = 2 * product_cycles(c.rows, c.columns, count);
  threads.for_each(pieces_of(c.columns, kReflectedColumnsPerTask), cycles, [&](int64_t task) {
    const Matrix<T> part = c.column_range(task * kReflectedColumnsPerTask, kReflectedColumnsPerTask);
    const Zeros<T> projected(count, part.columns);
    const Zeros<T> mixed(count, part.columns);
    add_product(projected, T{1}, v.transposed(), part);
    add_product(mixed, T{1}, transpose ? s.transposed() : Matrix<T>(s), projected);
    add_product(part, T{-1}, v, mixed);
  });
}

template <class T>
void factor_in_panels(Matrix<T> a, Matrix<T> tau, int64_t width, Threads& threads) {
  for (int64_t k = 0; k < tau.rows; k += width) {
    const Matrix<T> own = tau.row_range(k, width);
    const Matrix<T> panel = a.from(k, k).column_range(0, own.rows);
    if (width == 1) {
      own(0) = reflect(panel);
      apply_one(panel, own(0), a.from(k, k + 1));
    } else {
      factor_in_panels(panel, own, width == kReflectionsPerBlock ? width / 4 : 1, threads);
      apply_block(panel, own, true, a.from(k, k + own.rows), threads);
    }
  }
}

// A matrix under reduction. What remains of it is a - left right', since updates are deferred, to be made together.
template <class T>
struct Reduction {
  Matrix<T> a;
  Matrix<T> left;
  Matrix<T> right;

  Reduction transposed() const { return {a.transposed(), right, left}; }

  // Clears the column below `row`, and adds the update of the later columns as number `slot`. Returns tau.
  T clear_column(int64_t row, int64_t column, int64_t slot, Threads& threads) const {
    const Matrix<T> target = a.from(row, column).column(0);
    const Matrix<T> v = left.from(row, slot).column(0);
    const Matrix<T> y = right.from(column + 1, slot).column(0);
    const Matrix<T> earlier = left.from(row, 0).column_range(0, slot);
    for (int64_t i = 0; i < v.rows; ++i) v(i) = target(i);
    add_product(v, T{-1}, earlier, right.block(column, 0, 1, slot).transposed());
    const T tau = reflect(v);
    for (int64_t i = 0; i < v.rows; ++i) target(i) = v(i);
    v(0) = 1;
    std::fill_n(y.data, y.rows, T{0});
    const Zeros<T> overlaps(slot, 1);
    add_product(y, tau, a.from(row, column + 1).transposed(), v, threads);
    add_product(overlaps, T{1}, earlier.transposed(), v);
    add_product(y, -tau, right.from(column + 1, 0).column_range(0, slot), overlaps);
    return tau;
  }

  void catch_up(int64_t first, Threads& threads) const {
    add_product(a.from(first, first), T{-1}, left.from(first, 0), right.from(first, 0).transposed(), threads);
  }
};

}  // namespace

template <class T>
void factor_qr(Matrix<T> a, Matrix<T> tau, Threads& threads) {
  factor_in_panels(a, tau, tau.rows < 2 * kMinBlocked ? 1 : kReflectionsPerBlock, threads);
}

template <class T>
void apply_q(Matrix<T> reflections, Matrix<T> tau, bool transpose, Matrix<T> c, Threads& threads) {
  const int64_t blocks = pieces_of(tau.rows, kReflectionsPerBlock);
  for (int64_t step = 0; step < blocks; ++step) {
    const int64_t k = (transpose ? step : blocks - 1 - step) * kReflectionsPerBlock;
    apply_block(reflections.from(k, k), tau.row_range(k, kReflectionsPerBlock), transpose, c.from(k, 0), threads);
  }
}

// From the last block to the first, so the columns before each are still the identity's, which it leaves alone.
template <class T>
void form_q(Matrix<T> reflections, Matrix<T> tau, Matrix<T> q, Threads& threads) {
  set_identity(q);
  for (int64_t block = pieces_of(tau.rows, kReflectionsPerBlock); block-- > 0;) {
    const int64_t k = block * kReflectionsPerBlock;
    apply_block(reflections.from(k, k), tau.row_range(k, kReflectionsPerBlock), false, q.from(k, k), threads);
  }
}

template <class T>
void tridiagonalize(Matrix<T> a, Matrix<T> tau, Threads& threads) {
  const int64_t n = a.rows;
  const Zeros<T> left(n, std::min(kDeferredUpdates, 2 * n));
  const Zeros<T> right(n, left.columns);
  const Reduction<T> reduction{a, left, right};
  for (int64_t k = 0; k < n; ++k) {
    const int64_t slot = 2 * k % kDeferredUpdates;
    if (slot == 0 && k > 0) reduction.catch_up(k, threads);
    for (int64_t earlier = 0; earlier < slot; ++earlier) a(k, k) -= left(k, earlier) * right(k, earlier);
    if (k + 1 == n) break;
    tau(k) = reduction.clear_column(k + 1, k, slot, threads);
    // Reflecting from both sides subtracts v w' + w v'.
    const int64_t length = n - k - 1;
    const T* v = &left(k + 1, slot);
    T* w = &right(k + 1, slot);
    subtract_multiple(w, tau(k) / 2 * dot(v, w, length), v, length);
    std::copy_n(w, length, &left(k + 1, slot + 1));
    std::copy_n(v, length, &right(k + 1, slot + 1));
  }
}

template <class T>
void bidiagonalize(Matrix<T> a, Matrix<T> tau_q, Matrix<T> tau_p, Threads& threads) {
  const Zeros<T> left(a.rows, std::min(kDeferredUpdates, 2 * a.columns));
  const Zeros<T> right(a.columns, left.columns);
  const Reduction<T> reduction{a, left, right};
  for (int64_t k = 0; k < a.columns; ++k) {
    const int64_t slot = 2 * k % kDeferredUpdates;
    if (slot == 0 && k > 0) reduction.catch_up(k, threads);
    tau_q(k) = reduction.clear_column(k, k, slot, threads);
    if (k + 1 < a.columns) tau_p(k) = reduction.transposed().clear_column(k + 1, k, slot + 1, threads);
  }
}

#define SPOTWELD_INSTANTIATE(T)                                           \
  template void factor_qr(Matrix<T>, Matrix<T>, Threads&);                \
  template void apply_q(Matrix<T>, Matrix<T>, bool, Matrix<T>, Threads&); \
  template void form_q(Matrix<T>, Matrix<T>, Matrix<T>, Threads&);        \
  template void tridiagonalize(Matrix<T>, Matrix<T>, Threads&);           \
  template void bidiagonalize(Matrix<T>, Matrix<T>, Matrix<T>, Threads&);
SPOTWELD_INSTANTIATE(float)
SPOTWELD_INSTANTIATE(double)
#undef SPOTWELD_INSTANTIATE

}  // namespace spotweld::linalg
