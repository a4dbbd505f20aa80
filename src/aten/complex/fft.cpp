// Stockham's algorithm, with one Codelet for each factor of the length, and Bluestein's for large prime factors.
//
// Between stages the signal has the shape [batch..., high, low, residue]. Each residue holds the transform of the
// points at that position modulo the number of residues, and `low + period * high` is the frequency there. The period
// is the first stage's radix. A real signal keeps only the lower half of `low`, since the rest are conjugates of those.
#include "aten/complex/fft.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "aten/complex/butterfly.h"

namespace spotweld::aten::complex {
namespace {

// Points in a butterfly. A larger one spills more registers than a pass over memory costs, and compiles slowly.
constexpr int64_t kMaxRadix = 20;
// A prime's butterfly grows with its square. Up to here it beats Bluestein's three transforms of twice the length.
constexpr int64_t kMaxPrimeRadix = 31;
// Elements: the widest vector.
constexpr int64_t kLanes = 16;
// From this length on, one signal fills the vectors in every stage.
constexpr int64_t kLongSignal = 1024;
// Signals side by side. With this many, the last vector's idle lanes do not matter.
constexpr int64_t kAmpleSignals = 128;

using Tensors = std::vector<Tensor>;

Tensor codelet(const Tensors& sources, const std::function<Tensors(const Tensors&)>& formula) {
  Builder& outer = sources.at(0).builder();
  Graph body;
  Builder inner(body);
  inner.set_location(outer.location());
  Tensors inputs;
  std::vector<Value> values;
  for (const Tensor& source : sources) {
    inputs.emplace_back(inner, body.add_input("", {source.dtype()}));
    values.push_back(source.expand(sources[0].shape()).value());
  }
  std::vector<Value> outputs;
  for (const Tensor& output : formula(inputs)) outputs.push_back(output.value());
  body.set_outputs(std::move(outputs));
  return {outer, outer.codelet(std::move(values), std::move(body))};
}

// In memory, with the axes in `order`. The last `side_by_side` of them are padded to an odd number of vectors, which
// aligns them and spreads the butterflies' points over the cache's sets.
Tensor stored(const Tensor& x, const Axes& order, size_t side_by_side = 0) {
  std::vector<Expr> strides(order.size());
  Expr stride = 1;
  for (size_t done = 0; done < order.size(); ++done) {
    if (done == side_by_side && estimate(stride) >= kAmpleSignals) {
      stride = floor_div(stride + kLanes - 1, 2 * kLanes) * (2 * kLanes) + kLanes;
    }
    const int axis = order[order.size() - 1 - done];
    strides[axis] = stride;
    stride = stride * x.size(axis);
  }
  return x.with(x.builder().pack(x.value(), dot(dims_of(x.shape()), strides)));
}

// exp(-2 pi i a b / n), computed once in F64. The angle is first reduced, in integers, to within an eighth of a turn.
Complex roots_of_unity(const Tensor& a, const Tensor& b, int64_t n, DType dtype) {
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  const Tensor parts = codelet({a.expand(shape), b}, [&](const Tensors& factors) {
    const Tensor k = elementwise(Arith::Rem, {factors[0] * factors[1], n});
    const Tensor quarters = elementwise(Arith::TruncDiv, {8 * k + n, 2 * n});
    const Tensor rest = (quarters * n - 4 * k).to(DType::F64) * (std::numbers::pi / 2 / static_cast<double>(n));
    Complex root{cos(rest).to(dtype), sin(rest).to(dtype)};
    root = choose(ne(quarters & 1, 0), {root.imag, -root.real}, root);
    root = choose(ne(quarters & 2, 0), -root, root);
    return Tensors{root.real, root.imag};
  });
  const Tensor table = stored(parts, axis_range(0, parts.rank()));
  return {table.select(0, 0), table.select(0, 1)};
}

std::vector<int64_t> prime_factors(int64_t n) {
  std::vector<int64_t> primes;
  for (; n > 1; n /= primes.back()) primes.push_back(smallest_prime_factor(n));
  return primes;
}

// As few as will do, and about equal, with the largest first.
std::vector<int64_t> choose_radices(int64_t n) {
  const std::vector<int64_t> primes = prime_factors(n);
  for (size_t stages = 1;; ++stages) {
    std::vector<int64_t> radices(stages, 1);
    for (size_t k = primes.size(); k-- > 0;) *std::ranges::min_element(radices) *= primes[k];
    std::ranges::sort(radices, std::greater());
    const auto fits = [](int64_t radix) { return radix <= kMaxRadix || smallest_prime_factor(radix) == radix; };
    if (std::ranges::all_of(radices, fits)) return radices;
  }
}

class Stockham {
 public:
  // The parts of a real signal that are left out come back in `frequencies`.
  Stockham(const Complex& z, bool is_real, int axis, Axes& order)
      : z_(z), is_real_(is_real), axis_(axis), high_(z.real.rank() - 1), length_(z.real.size(axis).value()) {
    const std::vector<int64_t> radices = choose_radices(length_);
    period_ = radices[0];
    const bool must_transpose = arrange(order);
    z_ = z.map([&](const Tensor& x) { return x.move_axis(axis, -1).unsqueeze(-2).unsqueeze(-2); });
    if (must_transpose) store_again();
    for (const int64_t radix : radices) add_stage(radix);
  }

  Complex frequencies(int64_t count) const {
    const int64_t kept = z_.real.size(high_ + 1).value();
    const int64_t rows = ceil_div(count, period_).value();
    const auto mirrored = [&](const Tensor& x) {
      return x.slice(-2, length_ / period_ - 1, rows, -1).slice(-1, period_ - kept, period_ - kept, -1);
    };
    const Complex known = z_.map([](const Tensor& x) { return x.select(-1, 0); });
    Complex all = known.map([&](const Tensor& x) { return x.slice(-2, 0, rows); });
    if (kept < period_) {
      const Complex rest = conj(known.map(mirrored));
      all = {concat({all.real, rest.real}, -1), concat({all.imag, rest.imag}, -1)};
      // A reader that runs along the frequencies could only gather them from the two halves.
      if (inner_.empty()) all = all.map([&](const Tensor& x) { return stored(x, around({high_, high_ + 1})); });
    }
    return all.map([&](const Tensor& x) {
      Shape shape = x.shape();
      shape.pop_back();
      shape.back() = count;
      Coords map = dims_of(shape);
      map.push_back(mod(map.back(), period_));
      map[high_] = floor_div(map[high_], period_);
      return x.view(shape, map).move_axis(-1, axis_);
    });
  }

 private:
  // Chooses which batch axes lie inside the signal's, so that vectors run across signals. Returns whether the operand
  // has to be transposed for that.
  bool arrange(Axes& order) {
    std::ranges::stable_partition(order, [&](int axis) { return z_.real.size(axis) == 1; });
    const auto signals = [&](const Axes& axes) { return estimate(z_.real.count(axes)); };
    Axes inner(std::ranges::find(order, axis_) + 1, order.end());
    Axes outer(order.begin(), std::ranges::find(order, axis_));
    const bool is_across = signals(inner) >= kLanes;
    if (!is_across) {
      outer.insert(outer.end(), inner.begin(), inner.end());
      inner.clear();
    }
    const bool transposes = !is_across && length_ < kLongSignal && signals(outer) >= kLanes;
    for (; transposes && !outer.empty() && signals(inner) < kAmpleSignals; outer.pop_back()) {
      inner.insert(inner.begin(), outer.back());
    }
    for (const int axis : outer) outer_.push_back(axis > axis_ ? axis - 1 : axis);
    for (const int axis : inner) inner_.push_back(axis > axis_ ? axis - 1 : axis);
    order = outer;
    order.push_back(axis_);
    order.insert(order.end(), inner.begin(), inner.end());
    return transposes;
  }

  Axes around(const Axes& own) const {
    Axes order = outer_;
    order.insert(order.end(), own.begin(), own.end());
    order.insert(order.end(), inner_.begin(), inner_.end());
    return order;
  }

  Axes memory_order() const {
    return along_frequencies_ ? around({high_ + 2, high_, high_ + 1}) : around({high_, high_ + 1, high_ + 2});
  }

  void store_again() {
    z_.real = stored(z_.real, memory_order(), inner_.size());
    if (done_ > 1 || !is_real_) z_.imag = stored(z_.imag, memory_order(), inner_.size());
  }

  // The operands of a butterfly: each point's parts, and after each but the first the root that turns it.
  Tensors operands(int64_t radix, const Expr& residues) const {
    Builder& builder = z_.real.builder();
    std::optional<Complex> roots;
    if (done_ > 1) {
      const Shape shape = {radix - 1, z_.real.size(high_), z_.real.size(high_ + 1), 1};
      const Coords at = dims_of(shape);
      roots = roots_of_unity(iota(builder, shape, at[0] + 1), iota(builder, shape, at[1] * period_ + at[2]),
                             done_ * radix, z_.real.dtype());
    }
    Tensors sources;
    for (int64_t j = 0; j < radix; ++j) {
      sources.push_back(z_.real.slice(-1, residues * j, residues));
      if (roots || !is_real_) sources.push_back(z_.imag.slice(-1, residues * j, residues));
      if (roots && j > 0) sources.insert(sources.end(), {roots->real.select(0, j - 1), roots->imag.select(0, j - 1)});
    }
    return sources;
  }

  void add_stage(int64_t radix) {
    const int64_t residues = length_ / done_ / radix;
    // One signal runs along its residues while those are many, and is then transposed to run along its frequencies.
    if (inner_.empty() && !along_frequencies_ && done_ > residues) {
      along_frequencies_ = true;
      store_again();
    }
    const bool is_first = done_ == 1;
    const bool is_halved = is_first && is_real_;
    const int64_t kept = is_halved ? radix / 2 + 1 : radix;
    const Tensor results = codelet(operands(radix, residues), [&](const Tensors& inputs) {
      auto next = inputs.begin();
      const auto take = [&] { return is_halved ? from_real(*next++) : Complex{*next++, *next++}; };
      std::vector<Complex> points;
      for (int64_t j = 0; j < radix; ++j) {
        points.push_back(take());
        if (!is_first && j > 0) points.back() = rotated(points.back(), take());
      }
      points = butterfly(points);
      Tensors outputs;
      for (int64_t k = 0; k < 2 * kept; ++k) outputs.push_back(k < kept ? points[k].real : points[k - kept].imag);
      return outputs;
    });
    adopt(results, kept, is_first);
    done_ *= radix;
  }

  // A butterfly's results are the new highest digit of the frequency.
  void adopt(const Tensor& results, int64_t kept, bool is_first) {
    Axes order = memory_order();
    for (int& axis : order) ++axis;
    order.insert(std::ranges::find(order, high_ + 1), 0);
    const Tensor both = stored(results, order, inner_.size());
    Shape shape = both.shape();
    shape.erase(shape.begin());
    const int axis = is_first ? high_ + 1 : high_;
    const Expr before = shape[axis];
    shape[axis] = before * kept;
    const auto part = [&](int64_t first) {
      Coords map = dims_of(shape);
      const Expr digit = floor_div(map[axis], before);
      map[axis] = mod(map[axis], before);
      map.insert(map.begin(), digit + first);
      return both.view(shape, map);
    };
    z_ = {part(0), part(kept)};
  }

  Complex z_;
  bool is_real_;
  int axis_;
  int high_;  // The first axis after the batch.
  int64_t length_;
  int64_t period_ = 1;
  int64_t done_ = 1;  // The length of the transforms so far.
  Axes outer_;        // Batch axes, as they lie in memory outside the signal's own,
  Axes inner_;        // and inside them.
  bool along_frequencies_ = false;
};

bool has_small_factors(int64_t n) { return prime_factors(n).back() <= kMaxPrimeRadix; }

// A quick length of at least `n`: a power of two times 4, 5, 6 or 7.
int64_t padded_length(int64_t n) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(n)) / 4);
  return ceil_div(n, step).value() * step;
}

// Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp, which may be padded to any length.
Complex bluestein(const Complex& z, int axis, Axes& order) {
  const int64_t n = z.real.size(axis).value();
  const int64_t padded = padded_length(2 * n - 1);
  const Tensor k = arange(z.real.builder(), n);
  const Complex chirp = roots_of_unity(k, k, 2 * n, z.real.dtype());
  const Complex wrapped = conj(chirp).map(
      [&](const Tensor& x) { return concat({x.pad(0, 0, padded - 2 * n + 1, {}), x.slice(0, n - 1, n - 1, -1)}, 0); });
  Axes alone = {0};
  const Complex filter = fft(scaled(wrapped, 1 / static_cast<double>(padded)), 0, alone);
  const auto along = [&](const Complex& table) {
    return table.map([&](const Tensor& x) { return x.along(axis, z.real.rank()); });
  };
  const auto in_memory = [&](const Complex& w) { return w.map([&](const Tensor& x) { return stored(x, order); }); };
  Complex w = rotated(z, along(chirp)).map([&](const Tensor& x) { return x.pad(axis, 0, padded - n, {}); });
  w = fft(in_memory(w), axis, order);
  w = inverse_fft(rotated(w, along(filter)), axis, order);
  return rotated(w.map([&](const Tensor& x) { return x.slice(axis, 0, n); }), along(chirp));
}

Complex transform(const Complex& z, bool is_real, int axis, int64_t count, Axes& order) {
  const int64_t n = z.real.size(axis).value();
  if (n == 1) return z;
  if (has_small_factors(n)) return Stockham(z, is_real, axis, order).frequencies(count);
  return bluestein(z, axis, order).map([&](const Tensor& x) { return x.slice(axis, 0, count); });
}

// Whether each frequency of a real signal is its own conjugate.
Tensor is_self_conjugate(const Tensor& like, int axis, int64_t length) {
  const Tensor k = positions(like, axis);
  return eq(k, 0) | eq(2 * k, length);
}

}  // namespace

Complex fft(const Complex& z, int axis, Axes& order) {
  return transform(z, /*is_real=*/false, axis, z.real.size(axis).value(), order);
}

// Swapping the parts conjugates a number, but for a factor of i that the second swap takes out again.
Complex inverse_fft(const Complex& z, int axis, Axes& order) {
  const Complex swapped = fft({z.imag, z.real}, axis, order);
  return {swapped.imag, swapped.real};
}

// Rounding must not give an imaginary part to a frequency that has none, since its sign would decide the angle.
Complex real_fft(const Tensor& x, int axis, int64_t count, Axes& order) {
  const Complex z = transform(from_real(x), /*is_real=*/true, axis, count, order);
  return {z.real, where(is_self_conjugate(z.imag, axis, x.size(axis).value()), 0, z.imag)};
}

// The real part less the imaginary part of a real signal's transform is its Hartley transform, which inverts itself.
Tensor inverse_real_fft(const Complex& z, int axis, int64_t length, Axes& order) {
  const Tensor imag = where(is_self_conjugate(z.imag, axis, length), 0, z.imag);
  const int64_t rest = (length - 1) / 2;
  const Tensor hartley = concat({z.real - imag, (z.real + imag).slice(axis, rest, rest, -1)}, axis);
  const Complex back = transform(from_real(hartley), /*is_real=*/true, axis, length, order);
  return back.real - back.imag;
}

}  // namespace spotweld::aten::complex
