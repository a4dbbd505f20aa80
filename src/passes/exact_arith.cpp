#include "passes/exact_arith.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace spotweld {
namespace {

template <class Number>
std::optional<bool> compare(Arith arith, Number a, Number b) {
  switch (arith) {
    case Arith::Eq: return a == b;
    case Arith::Ne: return a != b;
    case Arith::Lt: return a < b;
    case Arith::Le: return a <= b;
    default: return std::nullopt;
  }
}

// In 64 bits that wrap. The caller narrows the result.
std::optional<uint64_t> on_integers(Arith arith, int64_t a, int64_t b, DType dtype) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool shifts_out = b < 0 || b >= 8 * byte_size(dtype);
  switch (arith) {
    case Arith::Min: return std::min(a, b);
    case Arith::Max: return std::max(a, b);
    case Arith::Neg: return -x;
    case Arith::Abs: return a < 0 ? -x : x;
    case Arith::Add: return x + y;
    case Arith::Sub: return x - y;
    case Arith::Mul: return x * y;
    case Arith::Rem: return b == 0 || b == -1 ? 0 : a % b;
    case Arith::TruncDiv:
      if (b == -1) return -x;
      return b == 0 ? 0 : a / b;
    case Arith::Not: return dtype == DType::Bool ? x ^ 1 : ~x;
    case Arith::And: return x & y;
    case Arith::Or: return x | y;
    case Arith::Xor: return x ^ y;
    case Arith::Shl: return shifts_out ? 0 : x << b;
    case Arith::Shr: return a >> (shifts_out ? 63 : b);
    default: return std::nullopt;
  }
}

// Only what IEEE 754 defines to the last bit.
template <class Float>
std::optional<Float> on_floats(Arith arith, std::span<const Scalar> operands) {
  const auto a = static_cast<Float>(operands.front().as_float());
  const auto b = static_cast<Float>(operands.back().as_float());
  if (std::isnan(a) || std::isnan(b)) return std::nullopt;
  switch (arith) {
    case Arith::Min: return a < b ? a : b;
    case Arith::Max: return a > b ? a : b;
    case Arith::Neg: return -a;
    case Arith::Abs: return std::abs(a);
    case Arith::Add: return a + b;
    case Arith::Sub: return a - b;
    case Arith::Mul: return a * b;
    case Arith::Div: return a / b;
    case Arith::Rem: return std::fmod(a, b);
    case Arith::Fma: return std::fma(a, static_cast<Float>(operands[1].as_float()), b);
    case Arith::Sqrt: return std::sqrt(a);
    case Arith::Floor: return std::floor(a);
    case Arith::Ceil: return std::ceil(a);
    case Arith::Trunc: return std::trunc(a);
    case Arith::Round: return std::nearbyint(a);
    case Arith::CopySign: return std::copysign(a, b);
    case Arith::NextAfter: return std::nextafter(a, b);
    default: return std::nullopt;
  }
}

std::optional<Scalar> number(DType dtype, std::optional<double> value) {
  if (!value || std::isnan(*value)) return std::nullopt;
  return Scalar::of_float(dtype, *value);
}

std::optional<Scalar> bitcast(const Scalar& value, DType to) {
  if (std::isnan(value.as_float()) || is_half(to) || to == DType::Bool) return std::nullopt;
  if (to == DType::F32) return number(to, std::bit_cast<float>(static_cast<uint32_t>(value.bits())));
  if (to == DType::F64) return number(to, std::bit_cast<double>(value.bits()));
  return Scalar::of_int(to, static_cast<int64_t>(value.bits()));
}

}  // namespace

std::optional<Scalar> exact_result(Arith arith, std::span<const Scalar> operands, DType result) {
  const Scalar& a = operands.front();
  const Scalar& b = operands.back();
  if (arith == Arith::Cast) return a.cast(result);
  if (arith == Arith::Bitcast) return bitcast(a, result);
  if (arith == Arith::Select) return operands[a.as_int() != 0 ? 1 : 2];
  const std::optional<bool> holds =
      is_float(a.dtype()) ? compare(arith, a.as_float(), b.as_float()) : compare(arith, a.as_int(), b.as_int());
  if (holds) return Scalar::of_int(DType::Bool, *holds ? 1 : 0);
  if (result == DType::F32) return number(result, on_floats<float>(arith, operands));
  if (result == DType::F64) return number(result, on_floats<double>(arith, operands));
  const std::optional<uint64_t> value = on_integers(arith, a.as_int(), b.as_int(), result);
  if (!value) return std::nullopt;
  return Scalar::of_int(result, static_cast<int64_t>(*value));
}

}  // namespace spotweld
