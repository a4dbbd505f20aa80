#include "support/dtype.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "support/error.h"

namespace spotweld {
namespace {

static_assert(std::ranges::all_of(kDTypes, [](const DTypeTraits& row) { return &traits_of(row.dtype) == &row; }));

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double round_to_format(double value, const DTypeTraits& format) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int last_place = std::max(std::ilogb(value), 1 - format.max_exponent) - (format.digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) >= std::ldexp(1.0, format.max_exponent + 1) ? std::copysign(kInfinity, value) : rounded;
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

// Whether every value of `narrow` is one of `wide`, for two integer dtypes or two float ones.
bool holds(const DTypeTraits& wide, const DTypeTraits& narrow) {
  return wide.digits >= narrow.digits && wide.max_exponent >= narrow.max_exponent &&
         (is_signed(wide.dtype) || !is_signed(narrow.dtype));
}

}  // namespace

std::optional<DType> parse_dtype(std::string_view name, std::string_view DTypeTraits::* column) {
  const auto* row = std::ranges::find(kDTypes, name, column);
  if (name.empty() || row == kDTypes.end()) return std::nullopt;
  return row->dtype;
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (is_complex(a) || is_complex(b)) return complex_type(promote(part_type(a), part_type(b)));
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  const DTypeTraits* narrowest = nullptr;
  for (const DTypeTraits& row : kDTypes) {
    if (is_complex(row.dtype) || is_float(row.dtype) != is_float(a)) continue;
    if (!holds(row, traits_of(a)) || !holds(row, traits_of(b))) continue;
    if (narrowest == nullptr || row.bytes < narrowest->bytes) narrowest = &row;
  }
  if (narrowest == nullptr) broken_invariant("any two dtypes have a common one");
  return narrowest->dtype;
}

DType integer_of_size(int64_t bytes) {
  for (const DTypeTraits& row : kDTypes) {
    if (row.kind == DTypeKind::Signed && row.bytes == bytes) return row.dtype;
  }
  broken_invariant("each size of an element has a signed integer");
}

double largest_finite(DType dtype) {
  const DTypeTraits& format = traits_of(dtype);
  return std::ldexp(2 - std::ldexp(1.0, 1 - format.digits), format.max_exponent);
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
    case DType::C64:
    case DType::C128: broken_invariant("a scalar is real");
  }
  return of_float(dtype, static_cast<double>(value));
}

Scalar Scalar::of_float(DType dtype, double value) {
  if (dtype == DType::Bool) return of_int(dtype, value != 0 ? 1 : 0);
  if (!is_float(dtype)) return of_int(dtype, truncate(value, dtype));
  if (dtype != DType::F64) value = round_to_format(value, traits_of(dtype));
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
