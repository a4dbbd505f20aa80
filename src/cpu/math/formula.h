// The vocabulary of the math functions: float formats, polynomials, and numbers as the sum of two floats.
#pragma once

#include <limits>

#include "cpu/instructions.h"

namespace spotweld::cpu {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline bool is_single(const Vec& x) { return x.dtype == DType::F32; }
inline bool has_avx512(const Vec& x) { return x.function->target().isa == Isa::Avx512; }
inline int fraction_bits(const Vec& x) { return is_single(x) ? 23 : 52; }
inline int exponent_bias(const Vec& x) { return is_single(x) ? 127 : 1023; }
inline Vec bits_of(const Vec& x) { return bitcast(x, is_single(x) ? DType::I32 : DType::I64); }
inline Vec from_bits(const Vec& bits) { return bitcast(bits, bits.dtype == DType::I32 ? DType::F32 : DType::F64); }

}  // namespace spotweld::cpu
