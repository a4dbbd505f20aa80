#include "support/dtype.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace spotweld {
namespace {

struct DTypeRow {
  std::string_view name;
  int64_t bytes;
};
constexpr std::array<DTypeRow, 10> kDTypes = {{{"bool", 1},
                                               {"u8", 1},
                                               {"i8", 1},
                                               {"i16", 2},
                                               {"i32", 4},
                                               {"i64", 8},
                                               {"f16", 2},
                                               {"bf16", 2},
                                               {"f32", 4},
                                               {"f64", 8}}};

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Rounds to a binary format with `digits` significant bits and normal exponents in [1 - max_exponent, max_exponent].
double round_to_format(double value, int digits, int max_exponent) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int last_place = std::max(std::ilogb(value), 1 - max_exponent) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) >= std::ldexp(1.0, max_exponent + 1) ? std::copysign(kInfinity, value) : rounded;
}

uint64_t float16_bits(double value) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  // The leading bit of a normal significand carries into the exponent field.
  return sign | ((static_cast<uint64_t>(exponent + 14) << 10) +
                 static_cast<uint64_t>(std::ldexp(std::abs(value), 10 - exponent)));
}

// Out of range, x86 gives the lowest integer of the conversion's width, and so does eager.
int64_t truncate(double value, DType to) {
  const double limit = to == DType::I64 || to == DType::U8 ? 0x1p63 : 0x1p31;
  return static_cast<int64_t>(value >= -limit && value < limit ? value : -limit);
}

}  // namespace

int64_t byte_size(DType t) { return kDTypes[static_cast<size_t>(t)].bytes; }
std::string_view name_of(DType t) { return kDTypes[static_cast<size_t>(t)].name; }

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* row = std::ranges::find(kDTypes, name, &DTypeRow::name);
  if (row == kDTypes.end()) return std::nullopt;
  return static_cast<DType>(row - kDTypes.begin());
}

Scalar Scalar::of_int(DType dtype, int64_t value) {
  switch (dtype) {
    case DType::Bool: return {dtype, value != 0 ? 1 : 0};
    case DType::U8: return {dtype, static_cast<uint8_t>(value)};
    case DType::I8: return {dtype, static_cast<int8_t>(value)};
    case DType::I16: return {dtype, static_cast<int16_t>(value)};
    case DType::I32: return {dtype, static_cast<int32_t>(value)};
    case DType::I64: return {dtype, value};
    case DType::F16:
    case DType::BF16:
    case DType::F32: return of_float(dtype, static_cast<float>(value));
    case DType::F64: break;
  }
  return of_float(dtype, static_cast<double>(value));
}

Scalar Scalar::of_float(DType dtype, double value) {
  if (dtype == DType::Bool) return of_int(dtype, value != 0 ? 1 : 0);
  if (!is_float(dtype)) return of_int(dtype, truncate(value, dtype));
  if (dtype == DType::F32) value = round_to_format(value, 24, 127);
  if (dtype == DType::F16) value = round_to_format(value, 11, 15);
  if (dtype == DType::BF16) value = round_to_format(value, 8, 127);
  return {dtype, std::bit_cast<int64_t>(value)};
}

Scalar Scalar::lowest(DType dtype) {
  return is_float(dtype) ? of_float(dtype, -kInfinity) : of_int(dtype, is_signed(dtype) ? ~highest(dtype).as_int() : 0);
}

Scalar Scalar::highest(DType dtype) {
  if (is_float(dtype)) return of_float(dtype, kInfinity);
  return of_int(dtype, is_signed(dtype) ? std::numeric_limits<int64_t>::max() >> (64 - 8 * byte_size(dtype)) : -1);
}

int64_t Scalar::as_int() const { return is_float(dtype_) ? truncate(as_float(), DType::I64) : payload_; }

double Scalar::as_float() const {
  return is_float(dtype_) ? std::bit_cast<double>(payload_) : static_cast<double>(payload_);
}

uint64_t Scalar::bits() const {
  if (dtype_ == DType::F16) return float16_bits(as_float());
  if (dtype_ == DType::BF16 || dtype_ == DType::F32) {
    return std::bit_cast<uint32_t>(static_cast<float>(as_float())) >> (dtype_ == DType::BF16 ? 16 : 0);
  }
  return static_cast<uint64_t>(payload_) & (~uint64_t{0} >> (64 - 8 * byte_size(dtype_)));
}

Scalar Scalar::cast(DType to) const { return is_float(dtype_) ? of_float(to, as_float()) : of_int(to, payload_); }

std::string to_string(const Scalar& value) {
  if (value.dtype() == DType::Bool) return value.as_int() != 0 ? "true" : "false";
  if (!is_float(value.dtype())) return std::to_string(value.as_int());
  const std::string text = value.dtype() == DType::F64 ? fmt::format("{}", value.as_float())
                                                       : fmt::format("{}", static_cast<float>(value.as_float()));
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace spotweld
