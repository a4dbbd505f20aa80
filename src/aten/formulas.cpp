#include "aten/formulas.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace spotweld::aten {
namespace {

// Where a truncated quotient is one more than the floored one.
Tensor overshoots(const Tensor& rest, const Tensor& divisor) { return ne(rest, 0) & ((rest < 0) ^ (divisor < 0)); }

// The k for which an integer divisor is known to be 2^k, so that flooring is a shift.
std::optional<int> known_shift(const Tensor& divisor) {
  const auto known = divisor.constant();
  if (!known || !is_integer(divisor.dtype()) || known->as_int() <= 0) return std::nullopt;
  const auto value = static_cast<uint64_t>(known->as_int());
  return std::has_single_bit(value) ? std::optional(std::countr_zero(value)) : std::nullopt;
}

}  // namespace

Tensor nonzero_divisor(const Tensor& dividend, const Tensor& divisor) {
  const auto known = divisor.constant();
  if (is_float(divisor.dtype()) || (known && known->as_int() != 0)) return divisor;
  Tensor is_fine = ne(divisor, 0);
  for (const Expr& size : dividend.shape()) {  // Nothing is divided if the dividend has no elements.
    if (size.range().lo <= 0) is_fine = is_fine | eq(iota(divisor.builder(), {}, size), 0);
  }
  return check(divisor, is_fine, ErrorKind::Runtime, "ZeroDivisionError");
}

Tensor floor_divide(const Tensor& a, const Tensor& b, DType storage) {
  if (const auto shift = known_shift(b)) return a >> *shift;
  if (!is_float(a.dtype())) {
    const Tensor quotient = elementwise(Arith::TruncDiv, {a, nonzero_divisor(a, b)});
    return quotient - overshoots(a - quotient * b, b).to(a.dtype());
  }
  // floor(a / b) would be wrong where the quotient rounds up to an integer, so the exact remainder comes off first.
  const Tensor rest = elementwise(Arith::Rem, {a, b});
  const Tensor truncated = ((a - rest).rounded(storage) / b).rounded(storage);
  const Tensor quotient = where(overshoots(rest, b), (truncated - 1).rounded(storage), truncated);
  const Tensor below = floor(quotient);
  const Tensor nearest = where(quotient - below > 0.5, below + 1, below);
  const Tensor plain = a / b;
  return where(eq(b, 0), plain, where(eq(quotient, 0), copysign(0, plain), nearest));
}

Tensor remainder(const Tensor& a, const Tensor& b) {
  if (const auto shift = known_shift(b)) return a & ((int64_t{1} << *shift) - 1);
  const Tensor rest = elementwise(Arith::Rem, {a, nonzero_divisor(a, b)});
  return where(overshoots(rest, b), rest + b, rest);
}

Tensor integer_power(const Tensor& base, const Tensor& exponent) {
  Tensor result = literal(base, 1);
  Tensor square = base;
  if (const auto known = exponent.constant(); known && known->as_int() >= 0) {
    for (int64_t bits = known->as_int(); bits != 0; bits >>= 1) {
      if ((bits & 1) != 0) result = result * square;
      square = square * square;
    }
    return result;
  }
  const int bits = std::bit_width(static_cast<uint64_t>(Scalar::highest(base.dtype()).as_int()));
  for (int bit = 0; bit < bits; ++bit) {
    result = where(ne(exponent & (int64_t{1} << bit), 0), result * square, result);
    square = square * square;
  }
  return is_signed(base.dtype()) ? where((exponent < 0) & ne(abs(base), 1), 0, result) : result;
}

// Each half is measured from its own end.
Tensor evenly_spaced(const Tensor& start, const Tensor& end, const Expr& steps, DType storage) {
  if (steps == 1) return start;
  const auto stored = [&](const Tensor& x) { return is_half(storage) ? x.rounded(storage) : x; };
  const Tensor step = stored(stored(end - start) / stored(size_like(start, max(steps - 1, 1))));
  const Tensor i = arange(start.builder(), steps);
  const Tensor from_start = i < size_like(i, max(floor_div(steps, 2), 1));
  const Tensor distance = stored(where(from_start, i, i - size_like(i, steps - 1)).to(start.dtype()));
  const Tensor origin = where(from_start, start, end);
  return is_half(storage) ? origin + stored(step * distance) : fma(step, distance, origin);
}

Tensor sigmoid(const Tensor& x) { return 1 / (1 + exp(-x)); }

Tensor log_add_exp(const Tensor& a, const Tensor& b) {
  return where(eq(a, b) & is_infinite(a), a, maximum(a, b) + log1p(exp(-abs(a - b))));
}

Tensor softmax(const Tensor& x, int axis) {
  const Tensor weights = exp(x - amax(x, {axis}));
  return weights * (1 / sum(weights, {axis}));
}

MaskedWeights masked_weights(const Tensor& x, int axis) {
  const Tensor largest = amax(x, {axis});
  const Tensor shift = where(eq(largest, -kInfinity), 0, largest);
  const Tensor weights = exp(x - shift);
  const Tensor total = sum(weights, {axis});
  return {weights, shift, where(eq(total, 0), 1, total), largest};
}

Moments moments(const Tensor& x, const Axes& axes) {
  const Tensor wide = x.to(DType::F64);
  if (x.dtype() == DType::F64 || x.may_be_empty()) {
    const Tensor center = mean(wide, axes);
    const Tensor deviation = wide - center;
    return {center, sum(deviation * deviation, axes)};
  }
  // One pass. Shifting by an element of the row bounds the cancellation by the row's length, which the extra 29 bits
  // of F64 absorb.
  Tensor first = x;
  for (const int axis : axes) first = first.slice(axis, 0, 1);
  first = first.to(DType::F64);
  const Tensor shift = where(is_finite(first), first, 0);
  const Tensor shifted = wide - shift;
  const Tensor total = sum(shifted, axes);
  const Tensor squares = sum(shifted * shifted, axes);
  const Tensor offset = total / size_like(wide, x.count(axes));
  return {shift + offset, maximum(squares - total * offset, 0)};
}

Tensor vector_norm(const Tensor& x, double order, const Axes& axes) {
  if (order == 0) return sum(ne(x, 0).to(x.dtype()), axes);
  if (order == 1) return sum(abs(x), axes);
  if (x.count(axes) == 1) return abs(x);
  if (order == 2) return sqrt(sum(x * x, axes));
  if (order == kInfinity) return amax(abs(x), axes);
  if (order == -kInfinity) return amin(abs(x), axes);
  // Eager rounds the order to the arithmetic type, where it may become infinite.
  const bool overflows = x.dtype() == DType::F32 && std::abs(order) > std::numeric_limits<float>::max();
  return pow(sum(pow(abs(x), order), axes), overflows ? 0 : 1 / order);
}

}  // namespace spotweld::aten
