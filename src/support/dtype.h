// Element types, and single values of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace spotweld {

// Bool takes one byte in memory. F16 and BF16 are storage types: they move and convert, and arithmetic is in F32.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

constexpr bool is_float(DType t) { return t >= DType::F16; }
constexpr bool is_half(DType t) { return t == DType::F16 || t == DType::BF16; }
constexpr bool is_integer(DType t) { return t != DType::Bool && !is_float(t); }
constexpr bool is_signed(DType t) { return t != DType::Bool && t != DType::U8; }
constexpr DType arithmetic_type(DType t) { return is_half(t) ? DType::F32 : t; }

int64_t byte_size(DType t);
std::string_view name_of(DType t);  // "bool", "u8", "i64", "bf16", "f32"...
std::optional<DType> parse_dtype(std::string_view name);

// One value of a dtype. Equality compares bits, so NaN equals itself and the two zeros differ.
class Scalar {
 public:
  Scalar() = default;
  // Both convert as a cast does: integers wrap, and floats round to nearest even (an integer to a half type by way of
  // F32).
  static Scalar of_int(DType dtype, int64_t value);
  static Scalar of_float(DType dtype, double value);
  static Scalar lowest(DType dtype);   // Minus infinity for floats.
  static Scalar highest(DType dtype);  // Infinity for floats.

  DType dtype() const { return dtype_; }
  int64_t as_int() const;
  double as_float() const;
  uint64_t bits() const;  // As stored in memory, zero-extended.
  Scalar cast(DType to) const;
  bool operator==(const Scalar&) const = default;

 private:
  Scalar(DType dtype, int64_t payload) : dtype_(dtype), payload_(payload) {}
  DType dtype_ = DType::I64;
  int64_t payload_ = 0;  // The integer, or the bits of the value as a double.
};

// Text that reads back as the same value: "3", "true", "-0.0", "1e-05", "inf", "nan".
std::string to_string(const Scalar& value);

}  // namespace spotweld
