// The vocabulary of the math functions: float formats, polynomials, tables in registers and powers of two.
#pragma once

#include <array>
#include <limits>

#include "cpu/instructions.h"

namespace spotweld::cpu {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline bool is_single(const Vec& x) { return x.dtype == DType::F32; }
inline bool has_avx512(const Vec& x) { return x.function->target().emits_avx512(); }
inline int fraction_bits(const Vec& x) { return is_single(x) ? 23 : 52; }
inline int exponent_bias(const Vec& x) { return is_single(x) ? 127 : 1023; }
inline Vec bits_of(const Vec& x) { return bitcast(x, is_single(x) ? DType::I32 : DType::I64); }
inline Vec from_bits(const Vec& bits) { return bitcast(bits, bits.dtype == DType::I32 ? DType::F32 : DType::F64); }

inline Vec fma(const Vec& a, double b, const Vec& c) { return fma(a, like(a, b), c); }
inline Vec fma(const Vec& a, const Vec& b, double c) { return fma(a, b, like(a, c)); }
inline Vec fma(const Vec& a, double b, double c) { return fma(a, like(a, b), like(a, c)); }
// These keep NaN.
inline Vec at_most(const Vec& x, double limit) { return min(like(x, limit), x); }
inline Vec at_least(const Vec& x, double limit) { return max(like(x, limit), x); }

// A number as a sum that is not yet rounded.
struct Sum {
  Vec high;
  Vec low;
};

// Numbers that differ between F32 and F64.
template <size_t Singles, size_t Doubles>
struct ByWidth {
  std::array<double, Singles> f32;
  std::array<double, Doubles> f64;
  std::span<const double> of(const Vec& x) const { return is_single(x) ? std::span<const double>(f32) : f64; }
};

// An F32 function that is odd and is 1 from `limit` on. Below that, piece j = round(slope a + bend a^2) is a polynomial
// in a - centres[j], and there are as many pieces as a register has lanes.
template <size_t Pieces, size_t Terms>
struct Piecewise {
  double limit, slope, bend;
  std::array<double, Pieces> centres;
  std::array<std::array<double, Pieces>, Terms> coefficients;
};

Vec polynomial(const Vec& x, std::span<const double> coefficients);  // Lowest first.
// The F32 that the low bits of `index` pick from a table that fills one or more registers.
Vec table_entry(std::span<const double> table, const Vec& index);

struct Rounded {
  Vec value;
  Vec steps;  // An integer whose low bits are those of value / step.
};
// x * factor to the nearest multiple of `step`, a power of two, if that is within a quarter of the significand's range.
Rounded round_product(const Vec& x, const Vec& factor, double step = 1);

Vec power_of_two(const Vec& n);         // Of a whole number, where the result is a normal float.
Vec scale(const Vec& y, const Vec& n);  // y 2^n for y near 1, rounded once, for up to twice that range.

// For work on F32s in F64, which needs less than its full precision.
Vec exp2_to_28_bits(const Vec& x);  // Saturates well outside the range of F32.

}  // namespace spotweld::cpu
