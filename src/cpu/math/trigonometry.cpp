// The circular functions and their inverses.
#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/functions.h"

namespace spotweld::cpu {
namespace {

// |x| = quadrant pi/2 + r.
struct Angle {
  Vec quadrant;  // An integer, of which the low two bits count.
  Sum sin;       // Of r.
  Sum cos;
};

Angle reduce(const Vec& x) {
  const std::span<const double> half_pi = kHalfPi.of(x);
  const Vec a = abs(x);
  const auto [n, quadrant] = round_product(a, like(a, 2 / std::numbers::pi));
  const Vec exact = fma(n, -half_pi[0], a);
  const Vec second = n * half_pi[1];
  const Vec r = exact - second;
  // What the subtraction and the product rounded away, and the third part of pi.
  const Vec r_low = fma(n, -half_pi[2], (exact - r - second) + fma(n, -half_pi[1], second));
  const Vec square = r * r;
  return {quadrant,
          {r, fma(square * r, polynomial(square, kSin.of(x)), r_low)},
          {like(x, 1), fma(square, polynomial(square, kCos.of(x)), -(r * r_low))}};
}

// Beyond this limit three floats hold too few digits of pi, and the C library takes over.
Vec unless_huge(const Vec& usual, Routine routine, const Vec& x) {
  return patch(usual, abs(x) >= (is_single(x) ? 0x1p20 : 0x1p40), [&] { return library(routine, {x}); });
}

Vec with_bit_as_sign(const Vec& integer, int bit) {
  return integer << (8 * static_cast<int>(byte_size(integer.dtype)) - 1 - bit);
}
Vec is_odd(const Vec& integer) { return with_bit_as_sign(integer, 0) < 0; }

// Negates y where the integer `sign` is negative.
Vec flip(const Vec& y, const Vec& sign) { return from_bits(bits_of(y) ^ (sign & bits_of(like(y, -0.0)))); }

Sum select(const Vec& mask, const Sum& a, const Sum& b) {
  return {select(mask, a.high, b.high), select(mask, a.low, b.low)};
}

// sin(quadrant pi/2 + r).
Vec sine(const Angle& angle, const Vec& quadrant) {
  const Vec y = select(is_odd(quadrant), angle.cos.high + angle.cos.low, angle.sin.high + angle.sin.low);
  return flip(y, with_bit_as_sign(quadrant, 1));
}

// quarters pi/2 + times y, where both factors are 0 or a power of two.
Vec turned(const Vec& quarters, const Vec& times, const Sum& y) {
  const std::span<const double> half_pi = kHalfPi.of(quarters);
  return fma(times, y.high, quarters * half_pi[0]) + fma(times, y.low, quarters * half_pi[1]);
}

// asin(a) for a <= 1/2, and otherwise acos(a) / 2 = asin(sqrt((1 - a) / 2)).
Sum small_asin(const Vec& a, const Vec& beyond_half) {
  const Vec square = select(beyond_half, fma(a, -0.5, 0.5), a * a);
  const Vec s = select(beyond_half, sqrt(square), a);
  return {s, s * square * polynomial(square, kAsin.of(a))};
}

Sum small_atan(const Vec& z) {
  const Vec square = z * z;
  return {z, z * square * polynomial(square, kAtan.of(z))};
}

}  // namespace

Vec sin(const Vec& x) {
  const Angle angle = reduce(x);
  return unless_huge(flip(sine(angle, angle.quadrant), bits_of(x)), Routine::sin, x);
}

Vec cos(const Vec& x) {
  const Angle angle = reduce(x);
  return unless_huge(sine(angle, angle.quadrant + 1), Routine::cos, x);
}

Vec tan(const Vec& x) {
  const Angle angle = reduce(x);
  const Sum top = select(is_odd(angle.quadrant), angle.cos, angle.sin);
  const Sum bottom = select(is_odd(angle.quadrant), angle.sin, angle.cos);
  // One step of refinement takes in what rounding the two sums lost.
  const Vec inverse = 1 / (bottom.high + bottom.low);
  const Vec guess = (top.high + top.low) * inverse;
  const Vec residue = fma(-guess, bottom.high, top.high) + fma(-guess, bottom.low, top.low);
  const Vec y = flip(fma(residue, inverse, guess), with_bit_as_sign(angle.quadrant, 0) ^ bits_of(x));
  return unless_huge(y, Routine::tan, x);
}

Vec asin(const Vec& x) {
  const Vec far = abs(x) > 0.5;
  const Vec y = turned(cast(far, x.dtype), select(far, like(x, -2), like(x, 1)), small_asin(abs(x), far));
  return copysign(y, x);
}

Vec acos(const Vec& x) {
  const Vec far = abs(x) > 0.5;
  const Vec sign = copysign(like(x, 1), x);
  return turned(select(far, 1 - sign, like(x, 1)), select(far, sign + sign, -sign), small_asin(abs(x), far));
}

Vec atan(const Vec& x) {
  const Vec a = abs(x);
  const Vec steep = a > 1;
  const Sum angle = small_atan(select(steep, 1 / a, a));
  return copysign(turned(cast(steep, x.dtype), select(steep, like(x, -1), like(x, 1)), angle), x);
}

Vec atan2(const Vec& y, const Vec& x) {
  const Vec rise = abs(y);
  const Vec run = abs(x);
  const Vec steep = rise > run;
  // Two zeros count as level, and two infinities as diagonal.
  const Vec ratio = select(rise == run, cast(run != 0, x.dtype), select(steep, run, rise) / select(steep, rise, run));
  const Vec sign = copysign(like(x, 1), x);
  return copysign(turned(select(steep, like(x, 1), 1 - sign), select(steep, -sign, sign), small_atan(ratio)), y);
}

Vec hypot(const Vec& x, const Vec& y) {
  if (!is_single(x)) return library(Routine::hypot, {x, y});
  const Vec a = cast(x, DType::F64);
  const Vec b = cast(y, DType::F64);
  // An infinite side wins even over NaN.
  return select((abs(x) == kInfinity) | (abs(y) == kInfinity), like(x, kInfinity),
                cast(sqrt(fma(a, a, b * b)), x.dtype));
}

}  // namespace spotweld::cpu
