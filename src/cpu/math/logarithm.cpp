// Logarithms, and the functions that follow from them.
#include <cmath>
#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/functions.h"

namespace spotweld::cpu {
namespace {

constexpr double kHugeArgument = 0x1p30;  // From here on, x^2 + 1 and x^2 - 1 are x^2 to the precision of F64.

// x = 2^exponent mantissa, with the mantissa within a factor of sqrt(2) of 1.
struct Factored {
  Vec exponent;
  Vec mantissa;
};

// For a positive normal x.
Factored factor(const Vec& x) {
  const int digits = fraction_bits(x);
  const Vec lowest = bits_of(like(x, std::numbers::sqrt2 / 2));
  const Vec shifted = bits_of(x) + (bits_of(like(x, 1)) - lowest);
  // The exponent field becomes a float by standing in the low bits of 2^digits, which AVX2 can also do for F64.
  const double unit = std::ldexp(1, digits);
  const Vec biased = from_bits(unsigned_shr(shifted, like(shifted, digits)) | bits_of(like(x, unit)));
  return {biased - (unit + exponent_bias(x)), from_bits((shifted & (unit - 1)) + lowest)};
}

// ln(1 + f) - f, for a mantissa 1 + f.
Vec log1p_rest(const Vec& f) {
  if (is_single(f)) return f * f * polynomial(f, kLog);
  // 1 + f = (1 + s) / (1 - s), and 2 s = f - h + s h keeps the error of s out of the leading terms.
  const Vec s = f / (f + 2);
  const Vec h = f * f * 0.5;
  const Vec square = s * s;
  return fma(s, fma(square, polynomial(square, kLogOfRatio), h), -h);
}

// Each takes the exponent n and the mantissa less 1.
Vec natural(const Vec& n, const Vec& f) { return fma(n, kLn2.of(f)[0], f + fma(n, kLn2.of(f)[1], log1p_rest(f))); }

Vec binary(const Vec& n, const Vec& f) {
  const std::span<const double> log2e = kLog2E.of(f);
  return n + fma(f, log2e[0], fma(log1p_rest(f), log2e[0], f * log2e[1]));
}

Vec decimal(const Vec& n, const Vec& f) {
  const std::span<const double> log10e = kLog10E.of(f);
  const Vec rest = fma(log1p_rest(f), log10e[0], fma(n, kLog10Of2.of(f)[1], f * log10e[1]));
  return fma(n, kLog10Of2.of(f)[0], fma(f, log10e[0], rest));
}

// Gives `ordinary` unless x is zero, infinite or NaN.
Vec with_limits(const Vec& x, const Vec& ordinary) {
  return select(x == 0, like(x, -kInfinity), select(x < kInfinity, ordinary, x));
}

Vec logarithm(const Vec& x, Vec (*combine)(const Vec&, const Vec&)) {
  const auto of_normal = [&](const Vec& normal, double scaled_by) {
    const auto [exponent, mantissa] = factor(normal);
    return combine(exponent - scaled_by, mantissa - 1);
  };
  const Vec usual = of_normal(x, 0);
  const Vec lowest = bits_of(like(x, std::ldexp(1, 1 - exponent_bias(x))));
  const Vec normal = unsigned_less(bits_of(x) - lowest, bits_of(like(x, kInfinity)) - lowest);
  return patch(usual, ~normal, [&] { return with_limits(x, select(x < 0, like(x, kNan), of_normal(x * 0x1p60, 60))); });
}

// ln(x) = n ln(2) + ln(c) + ln(1 + r), for the table's c nearest to the mantissa. The instructions that take x apart
// handle denormals, and return for zero, infinity and negative numbers just what makes the sum right.
Vec log_single_avx512(const Vec& x) {
  constexpr double kRoundingBias = 0x1.8p23;
  const double intervals = kLogValues.size() - 1;
  const Vec mantissa = avx512::mantissa(x);
  const Vec j = bits_of(fma(mantissa, intervals, kRoundingBias - intervals));
  const Vec r = fma(mantissa, table_entry(kLogInverses, j), -1.0);
  return fma(r, polynomial(r, kLogBetween), fma(avx512::exponent(x), kLn2.f32[0], table_entry(kLogValues, j)));
}

// ln(1 + t), or ln(2 a) for a huge `a`, whose square may have overflowed in t.
Vec log1p_unless_huge(const Vec& t, const Vec& a) {
  const Vec huge = a > kHugeArgument;
  return log1p(select(huge, a - 1, t)) + select(huge, like(a, std::numbers::ln2), like(a, 0));
}

}  // namespace

Vec log(const Vec& x) { return is_single(x) && has_avx512(x) ? log_single_avx512(x) : logarithm(x, natural); }
Vec log2(const Vec& x) { return logarithm(x, binary); }
Vec log10(const Vec& x) { return logarithm(x, decimal); }

Vec log1p(const Vec& x) {
  // Only the exponent comes from the rounded 1 + x. The mantissa comes from x itself.
  const Vec n = factor(x + 1).exponent;
  const Vec shrink = power_of_two(-n);
  const Vec usual = copysign(natural(n, fma(x, shrink, shrink - 1)), x);
  return patch(usual, (x <= -1) | (x > std::ldexp(1, exponent_bias(x) - 1)),
               [&] { return library(Routine::log1p, {x}); });
}

Vec asinh(const Vec& x) {
  const Vec a = abs(x);
  return copysign(log1p_unless_huge(fma(a, a / (1 + sqrt(fma(a, a, 1.0))), a), a), x);
}

Vec acosh(const Vec& x) {
  const Vec t = select(x < 1, like(x, kNan), x - 1);
  return log1p_unless_huge(t + sqrt(fma(t, t, t + t)), x);
}

Vec atanh(const Vec& x) {
  const Vec a = select(abs(x) > 1, like(x, kNan), abs(x));
  const Vec twice = a + a;
  // 2 a / (1 - a), arranged so that the rounding of 1 - a counts for little where a is small.
  return copysign(log1p(fma(twice, a / (1 - a), twice)) * 0.5, x);
}

Vec pow(const Vec& x, const Vec& y) {
  if (!is_single(x)) return library(Routine::pow, {x, y});
  // F64 has the spare bits that y log2|x| needs, and holds F32's denormals as normal numbers.
  const Vec a = abs(x);
  const Vec wide = cast(a, DType::F64);
  const auto [exponent, mantissa] = factor(wide);
  const Vec s = (mantissa - 1) / (mantissa + 1);
  const Vec log2_a = with_limits(wide, fma(s, polynomial(s * s, kLog2Short), exponent));
  const Vec power = cast(exp2_to_28_bits(cast(y, DType::F64) * log2_a), DType::F32);
  const Vec magnitude = select((y == 0) | (a == 1), like(x, 1), power);

  const Vec whole = trunc(y) == y;
  const Vec odd = whole & (trunc(y * 0.5) != y * 0.5);
  const Vec result = copysign(magnitude, select(odd, x, like(x, 0)));
  return select((x < 0) & (a < kInfinity) & ~whole, like(x, kNan), result);
}

}  // namespace spotweld::cpu
