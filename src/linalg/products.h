// Products and other basic work on matrices, of which the factorisations are made.
#pragma once

#include <cstring>

#include "linalg/matrix.h"

namespace spotweld::linalg {

// c += factor * a * b, on the calling thread. Eigen computes it, and no other file includes Eigen. `c` has a stride
// of 1.
template <class T>
void add_product(Matrix<T> c, T factor, Matrix<T> a, Matrix<T> b);

// The same in tiles. With `lower`, elements above the diagonal may be left out.
template <class T>
void add_product(Matrix<T> c, T factor, Matrix<T> a, Matrix<T> b, Threads& threads, bool lower = false);

template <class T>
void copy(Matrix<T> from, Matrix<T> to, Threads& threads);

// Ones on the diagonal, and zeros elsewhere.
template <class T>
void set_identity(Matrix<T> a);

// Infinite if an element is not finite.
template <class T>
T largest_magnitude(Matrix<T> a);

struct Triangle {
  bool upper = false;
  bool unit = false;  // The diagonal counts as ones.
};

// Replaces `b`, which has a stride of 1, with the solution of a x = b. Only that triangle of `a` is read.
template <class T>
void solve_triangular(Matrix<T> a, Triangle triangle, Matrix<T> b, Threads& threads);

// Roughly, for Threads::for_each.
constexpr int64_t product_cycles(int64_t rows, int64_t columns, int64_t depth) {
  return rows * std::max<int64_t>(columns, 4) * depth / 12;
}

// Several vector registers, whose operations overlap.
template <class T>
struct Lanes {
  static constexpr int64_t kCount = 128 / sizeof(T);
  using Vector [[gnu::vector_size(128)]] = T;
  Vector values;

  void load(const T* from) { std::memcpy(&values, from, sizeof(values)); }
  void store(T* to) const { std::memcpy(to, &values, sizeof(values)); }
};

template <class T>
T dot(const T* x, const T* y, int64_t length) {
  T total = 0;
  int64_t i = 0;
  if (length >= 2 * Lanes<T>::kCount) {
    Lanes<T> sums{};
    for (Lanes<T> a, b; i + Lanes<T>::kCount <= length; i += Lanes<T>::kCount) {
      a.load(x + i);
      b.load(y + i);
      sums.values += a.values * b.values;
    }
    for (int64_t lane = 0; lane < Lanes<T>::kCount; ++lane) total += sums.values[lane];
  }
  for (; i < length; ++i) total += x[i] * y[i];
  return total;
}

// y -= factor * x.
template <class T>
void subtract_multiple(T* __restrict y, T factor, const T* __restrict x, int64_t length) {
  for (int64_t i = 0; i < length; ++i) y[i] -= factor * x[i];
}

}  // namespace spotweld::linalg
