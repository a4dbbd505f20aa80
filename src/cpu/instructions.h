// Single machine operations, from which casts, division and the math functions are built.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "cpu/vec.h"

namespace spotweld::cpu {

// The value in every lane, if it is known now and is no half type.
std::optional<Scalar> constant_value(const Vec& a);
Vec exactly(const Vec& model, int64_t value);  // As `like`, for integers that a double cannot hold.
int register_lanes(const Vec& a);              // How many values of this dtype fill one of the target's registers.

Vec abs(const Vec& a);
Vec sqrt(const Vec& a);
Vec copysign(const Vec& magnitude, const Vec& sign);
Vec floor(const Vec& a);
Vec ceil(const Vec& a);
Vec trunc(const Vec& a);
Vec round(const Vec& a);  // Ties go to even.
Vec is_nan(const Vec& a);

Vec unsigned_shr(const Vec& a, const Vec& count);
Vec unsigned_less(const Vec& a, const Vec& b);
// The processor's own division, which takes integers one lane at a time unless the divisor is a constant.
Vec machine_div(const Vec& a, const Vec& b, bool as_unsigned);
// Converts between numbers, or from Bool, where the value fits. F16 converts to and from F32, and BF16 to F32.
Vec convert(const Vec& a, DType to);
Vec upper_halves(const Vec& a);  // Of an I32, as an I16.

// Picks from the 32-bit lanes of `registers`, which are a power of two of full registers, by the low bits of an I32.
Vec permute(std::span<const Vec> registers, const Vec& index);
// The same from a power of two of 32-bit scalars, which should not change in the innermost loop.
Vec pick(std::span<const Vec> entries, const Vec& index);

// `usual`, but for the lanes in `where`, which come from `rare`. Its code runs only if there are such lanes.
Vec patch(const Vec& usual, const Vec& where, const std::function<Vec()>& rare);

// For F32 and F64, on that instruction set only.
namespace avx512 {

Vec scale(const Vec& a, const Vec& power);  // a * 2^floor(power).
Vec exponent(const Vec& a);                 // floor(log2(|a|)), as a float.
Vec mantissa(const Vec& a);                 // Scaled by a power of two into [1, 2); NaN below zero.

}  // namespace avx512
}  // namespace spotweld::cpu
