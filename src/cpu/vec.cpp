// The operations of vec.h that take several instructions: division, casts and transposition.
#include "cpu/vec.h"

#include <algorithm>
#include <bit>

#include "cpu/instructions.h"
#include "support/error.h"

namespace spotweld::cpu {
namespace {

constexpr double kSmall = 0x1p50;          // I64s below this magnitude divide exactly as doubles.
constexpr double kIntegerBias = 0x1.8p52;  // Adding it leaves a small integer in the low bits of a double.

// AVX2 converts I64s one lane at a time, but small ones convert by addition.
Vec small_to_double(const Vec& a) {
  if (a.function->target().isa != Isa::Avx2) return convert(a, DType::F64);
  return bitcast(a + exactly(a, std::bit_cast<int64_t>(kIntegerBias)), DType::F64) - kIntegerBias;
}

Vec small_to_integer(const Vec& a) {
  if (a.function->target().isa != Isa::Avx2) return convert(a, DType::I64);
  const Vec biased = bitcast(trunc(a) + kIntegerBias, DType::I64);
  return biased - exactly(biased, std::bit_cast<int64_t>(kIntegerBias));
}

// A float that truncates to the quotient of two whole numbers, which leave three bits of the significand spare.
Vec inexact_quotient(const Vec& a, const Vec& b) {
  if (b.lanes > 1) return a / b;
  // One reciprocal serves all lanes. Adding a half keeps the product further from an integer than its error.
  return (a + copysign(like(a, 0.5), a)) * (1 / b);
}

// No target has a vector division of integers, so it is done in floats.
Vec divide(const Vec& a, const Vec& b, bool as_unsigned) {
  if (is_float(a.dtype) || std::max(a.lanes, b.lanes) == 1) return machine_div(a, b, as_unsigned);
  ensure(a.dtype == b.dtype && is_integer(a.dtype), "a division is of two numbers of one dtype");
  // LLVM turns a constant divisor into shifts, or into a multiplication that has a vector form up to 32 bits.
  const std::optional<Scalar> known = constant_value(b);
  if (known && (a.dtype != DType::I64 || std::has_single_bit(known->bits()))) return machine_div(a, b, as_unsigned);
  const Vec divisor = known ? extract(b, 0) : b;
  if (a.dtype != DType::I64) {
    const DType real = a.dtype == DType::I32 ? DType::F64 : DType::F32;
    return convert(convert(inexact_quotient(convert(a, real), convert(divisor, real)), DType::I32), a.dtype);
  }
  const Vec large = unsigned_shr((a + kSmall) | (divisor + kSmall), like(a, 51)) != 0;
  const Vec quotient = small_to_integer(inexact_quotient(small_to_double(a), small_to_double(divisor)));
  return patch(quotient, large, [&] { return machine_div(a, b, as_unsigned); });
}

// An F32 that rounds to a half type as eager rounds `a`: once for an F64, but twice for an integer.
Vec on_the_way_to_half(const Vec& a) {
  if (a.dtype != DType::F64) return cast(a, DType::F32);
  // Keeps 13 digits, and sets the last if any that is dropped was set. That never makes a tie where there was none.
  const Vec bits = bitcast(a, DType::I64);
  const Vec dropped = like(bits, 0x1p40 - 1);
  return convert(bitcast((bits | ((bits & dropped) + dropped)) & ~dropped, DType::F64), DType::F32);
}

// Out of range, x86 gives the lowest integer of the conversion's width, and a narrower type keeps the low bits of that.
Vec float_to_integer(const Vec& a, DType to) {
  // Eager reaches U8 by way of I64. An F32 beyond I32 is a multiple of 256, so for it the narrower way agrees.
  const bool wide = to == DType::I64 || (to == DType::U8 && a.dtype == DType::F64);
  const double limit = wide ? 0x1p63 : 0x1p31;
  return convert(convert(select(abs(a) < limit, a, like(a, -limit)), wide ? DType::I64 : DType::I32), to);
}

// Shuffles `a` and `b` into `lanes` lanes, of which lane i is `pick(i)`.
Vec shuffle_by(const Vec& a, const Vec& b, int lanes, const std::function<int(int)>& pick) {
  std::vector<int> picks(lanes);
  for (int lane = 0; lane < lanes; ++lane) picks[lane] = pick(lane);
  return shuffle(broadcast(a, lanes), b, picks);
}

}  // namespace

Vec exactly(const Vec& model, int64_t value) {
  ensure(model.function != nullptr, "a vector value is used before it is defined");
  return model.function->constant(Scalar::of_int(model.dtype, value));
}

Vec like(const Vec& model, double value) {
  ensure(model.function != nullptr, "a vector value is used before it is defined");
  return model.function->constant(
      Scalar::of_float(is_float(model.dtype) ? model.dtype : DType::I64, value).cast(model.dtype));
}

int register_lanes(const Vec& a) {
  const Target& target = a.function->target();
  const int bytes = target.isa == Isa::Avx512 && target.emulated ? 32 : target.vector_bytes();
  return bytes / static_cast<int>(byte_size(a.dtype));
}

Vec operator/(const Vec& a, const Vec& b) { return divide(a, b, /*as_unsigned=*/false); }
Vec unsigned_div(const Vec& a, const Vec& b) { return divide(a, b, /*as_unsigned=*/true); }

Vec operator%(const Vec& a, const Vec& b) {
  ensure(is_integer(a.dtype), "% takes integers");
  return a - a / b * b;
}

Vec unsigned_rem(const Vec& a, const Vec& b) {
  const std::optional<Scalar> known = constant_value(b);
  return known && std::has_single_bit(known->bits()) ? a & (b - 1) : a - unsigned_div(a, b) * b;
}

Vec round_to_bfloat16(const Vec& a, bool short_nans) {
  const Vec bits = bitcast(a, DType::I32);
  // A tie goes to the even neighbour. A test into a mask and a masked addition are one instruction fewer.
  const Vec low = bits + 0x7fff;
  const Vec rounded = a.function->target().emits_avx512() ? select((bits & 0x10000) != 0, bits + 0x8000, low)
                                                          : low + (unsigned_shr(bits, like(bits, 16)) & 1);
  const Vec kept = short_nans ? rounded : select(is_nan(a), like(bits, 0x7fc00000), rounded);
  return bitcast(upper_halves(kept), DType::BF16);
}

Vec cast(const Vec& a, DType to) {
  if (a.dtype == to) return a;
  if (is_half(a.dtype)) return cast(convert(a, DType::F32), to);
  if (to == DType::Bool) return a != 0;
  if (to == DType::BF16) return round_to_bfloat16(on_the_way_to_half(a), /*short_nans=*/false);
  if (to == DType::F16) return convert(on_the_way_to_half(a), to);
  if (is_float(a.dtype) && !is_float(to)) return float_to_integer(a, to);
  if (a.dtype == DType::Bool && is_float(to)) {
    const Vec one = a.function->constant(Scalar::of_int(to, 1));
    return select(a, one, like(one, 0));
  }
  return convert(a, to);
}

std::vector<Vec> transpose(std::span<const Vec> rows) {
  const int n = static_cast<int>(rows.size());
  ensure(std::has_single_bit(rows.size()), "a transposed block's side is a power of two");
  // The cheap shuffles of x86 either interleave within 128-bit groups or move whole groups.
  const int group = std::min(n, 16 / static_cast<int>(byte_size(rows[0].dtype)));
  std::vector<Vec> block(rows.begin(), rows.end());
  std::vector<Vec> next(n);
  for (int round = 1; round < group; round *= 2) {
    for (int row = 0; row < n; ++row) {
      const int source = row / group * group + row % group / 2;
      next[row] = shuffle_by(block[source], block[source + group / 2], n, [&](int lane) {
        return lane % 2 * n + lane / group * group + row % 2 * (group / 2) + lane % group / 2;
      });
    }
    block.swap(next);
  }
  for (int round = group; round < n; round *= 2) {
    for (int row = 0; row < n; ++row) {
      const int source = row % (n / 2) / group * 2 * group + row % group;
      next[row] = shuffle_by(block[source], block[source + group], n,
                             [&](int lane) { return (lane / group * 2 + row / (n / 2)) * group + lane % group; });
    }
    block.swap(next);
  }
  return block;
}

}  // namespace spotweld::cpu
