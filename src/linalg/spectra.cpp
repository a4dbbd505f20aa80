// Reflections reduce the matrix to a band, and rotations make that diagonal. The rotations of the vectors are most of
// the work. They are queued, and each thread then runs the queue on strips of rows that stay in its cache.
#include "linalg/spectra.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "linalg/iteration.h"
#include "linalg/products.h"
#include "linalg/reflections.h"

namespace spotweld::linalg {
namespace {

constexpr int64_t kMaxQueuedRotations = 8192;  // 128 KiB for floats, beside a strip in the second-level cache.
constexpr int64_t kCyclesPerRotation = 8;      // Of one strip.
// Beyond this, eager divides and conquers, which gives its vectors other signs.
constexpr int64_t kMaxSideWithEagersSigns = 25;

template <class T>
constexpr double kRoundoff = std::numeric_limits<T>::epsilon() / 2;

template <class T>
class RotatedVectors final : public Rotated {
 public:
  RotatedVectors(Matrix<T> vectors, Threads& threads)
      : vectors_(vectors),
        threads_(threads),
        strips_(kWidth * vectors.columns, pieces_of(vectors.rows, kWidth)),
        queue_(std::min(kMaxQueuedRotations, 4 * vectors.columns * vectors.columns), 1) {
    for (int64_t s = 0; s < strips_.columns; ++s) copy(vectors.row_range(s * kWidth, kWidth), strip(s), threads);
  }

  void rotate(int64_t x, int64_t y, Rotation rotation) override {
    if (vectors_.empty()) return;
    queue_(queued_++) = {static_cast<int32_t>(x), static_cast<int32_t>(y), static_cast<T>(rotation.c),
                         static_cast<T>(rotation.s)};
    if (queued_ == queue_.rows) run_queue();
  }

  // Stores vector order(j) as column j, negated if `signs` has a negative element for it.
  void finish(Matrix<int64_t> order, Matrix<double> signs = {}) {
    if (vectors_.empty()) return;
    run_queue();
    for (int64_t j = 0; j < vectors_.columns; ++j) {
      const T sign = !signs.empty() && signs(order(j)) < 0 ? -1 : 1;
      for (int64_t s = 0; s < strips_.columns; ++s) {
        const Matrix<T> part = strip(s).column(order(j));
        for (int64_t i = 0; i < part.rows; ++i) vectors_(s * kWidth + i, j) = sign * part.data[i];
      }
    }
  }

 private:
  static constexpr int64_t kWidth = Lanes<T>::kCount;
  struct Queued {
    int32_t x;
    int32_t y;
    T c;
    T s;
  };

  Matrix<T> strip(int64_t s) const {
    return {strips_.column(s).data, std::min(kWidth, vectors_.rows - s * kWidth), vectors_.columns, 1, kWidth};
  }

  // Within a sweep, each rotation takes one vector from the one before, so that stays in registers.
  void run_queue() {
    threads_.for_each(strips_.columns, kCyclesPerRotation * queued_ * strips_.columns, [&](int64_t s) {
      T* const memory = strip(s).data;
      const Queued* const end = queue_.data + queued_;
      for (const Queued* next = queue_.data; next != end;) {
        int64_t held = next->x;
        Lanes<T> x;
        x.load(memory + held * kWidth);
        for (; next != end && next->x == held; ++next) {
          const Queued turn = *next;
          Lanes<T> y;
          y.load(memory + turn.y * kWidth);
          Lanes<T>{turn.c * x.values + turn.s * y.values}.store(memory + held * kWidth);
          x.values = turn.c * y.values - turn.s * x.values;
          held = turn.y;
        }
        x.store(memory + held * kWidth);
      }
    });
    queued_ = 0;
  }

  Matrix<T> vectors_;
  Threads& threads_;
  Zeros<T> strips_;  // One in each column.
  Zeros<Queued> queue_;
  int64_t queued_ = 0;
};

template <class T>
bool give_up(Matrix<T> values, Matrix<T> u, Matrix<T> v = {}) {
  for (const Matrix<T>& result : {values, u, v}) {
    std::fill_n(result.data, result.rows * result.columns, std::numeric_limits<T>::quiet_NaN());
  }
  return false;
}

// Scales `a` exactly, so that its largest element is near 1, and returns the exponent that undoes it.
template <class T>
int normalize(Matrix<T> a, T largest) {
  const int exponent = largest == 0 ? 0 : std::ilogb(largest);
  const T factors[] = {std::ldexp(T{1}, -exponent / 2), std::ldexp(T{1}, exponent / 2 - exponent)};
  for (int64_t j = 0; j < a.columns; ++j) {
    T* column = a.column(j).data;
    for (int64_t i = 0; i < a.rows; ++i) column[i] = column[i] * factors[0] * factors[1];
  }
  return exponent;
}

// Equal keys keep their order.
template <class Key>
void sort_positions(Matrix<int64_t> order, const Key& key) {
  std::iota(order.data, order.data + order.rows, 0);
  std::sort(order.data, order.data + order.rows,
            [&](int64_t a, int64_t b) { return key(a) != key(b) ? key(a) < key(b) : a < b; });
}

// The product of reflections that leave the first row and column alone.
template <class T>
void form_inner_q(Matrix<T> reflections, Matrix<T> tau, Matrix<T> q, Threads& threads) {
  if (q.empty()) return;
  set_identity(q);
  form_q(reflections.from(1, 0), tau, q.from(1, 1), threads);
}

// Destroys `tall`, which is the matrix or with `is_wide` its transpose. The vectors are those of its two sides.
template <class T>
bool decompose(Matrix<T> tall, bool is_wide, Matrix<double> values, Matrix<T> long_side, Matrix<T> short_side,
               Threads& threads) {
  const int64_t n = tall.columns;
  const Zeros<T> tau(n, 1);
  // For a long matrix, a QR factorisation comes first and saves work. These are the cases in which eager does that.
  if (tall.rows > n && tall.rows >= n * 3 / 2 && (!is_wide || n > kMaxSideWithEagersSigns)) {
    factor_qr(tall, tau, threads);
    const Zeros<T> square(n, n);
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i <= j; ++i) (is_wide ? square(j, i) : square(i, j)) = tall(i, j);
    }
    if (long_side.empty()) return decompose<T>(square, false, values, {}, {}, threads);
    set_identity(long_side);
    const Matrix<T> top = long_side.block(0, 0, n, n);
    if (!decompose(square, false, values, is_wide ? short_side : top, is_wide ? top : short_side, threads))
      return false;
    apply_q(tall, tau, false, long_side, threads);
    return true;
  }
  const Zeros<T> tau_p(n - 1, 1);
  bidiagonalize(tall, tau, tau_p, threads);
  if (!long_side.empty()) form_q(tall, tau, long_side, threads);
  form_inner_q(tall.transposed(), tau_p, short_side, threads);
  const Zeros<double> band(n, 2);
  for (int64_t k = 0; k < n; ++k) {
    band(k, 0) = tall(k, k);
    if (k + 1 < n) band(k, 1) = tall(k, k + 1);
  }
  RotatedVectors<T> left((is_wide ? short_side : long_side).column_range(0, n), threads);
  RotatedVectors<T> right((is_wide ? long_side : short_side).column_range(0, n), threads);
  const Band bidiagonal{band.column(0), band.column(1), kRoundoff<T>};
  if (is_wide) rotate_to_upper(bidiagonal, left);
  if (!diagonalize_bidiagonal(bidiagonal, left, right)) return false;
  const Zeros<int64_t> order(n, 1);
  sort_positions(order, [&](int64_t k) { return -std::abs(band(k)); });
  for (int64_t k = 0; k < n; ++k) values(k) = std::abs(band(order(k)));
  left.finish(order);
  right.finish(order, band.column(0));
  return true;
}

}  // namespace

template <class T>
bool find_eigenvalues(Matrix<T> a, bool upper, Matrix<T> values, Matrix<T> vectors, Threads& threads) {
  const int64_t n = a.rows;
  if (n <= 1) {
    copy(a, values, threads);
    set_identity(vectors);
    return true;
  }
  // An upper triangle is reduced from its last column on.
  const Zeros<T> work(n, n);
  copy(upper ? a.reversed() : a, work, threads);
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t i = j + 1; i < n; ++i) work(j, i) = work(i, j);
  }
  const T largest = largest_magnitude(work);
  if (std::isinf(largest)) return give_up(values, vectors) || n <= 2;
  const int exponent = normalize(work, largest);
  const Zeros<T> tau(n - 1, 1);
  tridiagonalize(work, tau, threads);
  form_inner_q(work, tau, vectors, threads);
  if (upper && !vectors.empty()) std::reverse(vectors.data, vectors.data + n * n);
  const Zeros<double> band(n, 2);
  for (int64_t k = 0; k < n; ++k) {
    band(upper ? n - 1 - k : k, 0) = work(k, k);
    if (k + 1 < n) band(upper ? n - 2 - k : k, 1) = work(k + 1, k);
  }
  RotatedVectors<T> rotated(vectors, threads);
  if (!diagonalize_symmetric({band.column(0), band.column(1), kRoundoff<T>}, rotated)) return give_up(values, vectors);
  const Zeros<int64_t> order(n, 1);
  sort_positions(order, [&](int64_t k) { return band(k); });
  for (int64_t k = 0; k < n; ++k) values(k) = static_cast<T>(std::ldexp(band(order(k)), exponent));
  rotated.finish(order);
  return true;
}

template <class T>
bool find_singular_values(Matrix<T> a, Matrix<T> values, Matrix<T> u, Matrix<T> v, Threads& threads) {
  if (a.empty()) {
    set_identity(u);
    set_identity(v);
    return true;
  }
  const bool is_wide = a.columns > a.rows;
  const Zeros<T> tall(std::max(a.rows, a.columns), values.rows);
  copy(is_wide ? a.transposed() : a, tall, threads);
  const T largest = largest_magnitude(tall);
  if (std::isinf(largest)) {
    const auto is_nan = [](T x) { return std::isnan(x); };
    return give_up(values, u, v) || std::none_of(tall.data, tall.data + tall.columns * tall.column_stride, is_nan);
  }
  const int exponent = normalize(tall, largest);
  const Zeros<double> scaled(values.rows, 1);
  if (!decompose(tall, is_wide, scaled, is_wide ? v : u, is_wide ? u : v, threads)) return give_up(values, u, v);
  for (int64_t k = 0; k < values.rows; ++k) values(k) = static_cast<T>(std::ldexp(scaled(k), exponent));
  return true;
}

#define SPOTWELD_INSTANTIATE(T)                                                    \
  template bool find_eigenvalues(Matrix<T>, bool, Matrix<T>, Matrix<T>, Threads&); \
  template bool find_singular_values(Matrix<T>, Matrix<T>, Matrix<T>, Matrix<T>, Threads&);
SPOTWELD_INSTANTIATE(float)
SPOTWELD_INSTANTIATE(double)
#undef SPOTWELD_INSTANTIATE

}  // namespace spotweld::linalg
