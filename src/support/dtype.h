// Element types, and single values of them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace spotweld {

// Bool takes one byte in memory. F16 and BF16 are storage types: they move and convert, and arithmetic is in F32.
// Complex dtypes are only those of the host's tensors: primitives and kernels see pairs of real numbers.
// Files store these numbers, so a new dtype goes at the end. Their order means nothing else.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, C64, C128 };

enum class DTypeKind : uint8_t { Bool, Unsigned, Signed, Float, Complex };

struct DTypeTraits {
  DType dtype;
  DTypeKind kind;
  int bytes;
  int digits;                         // Significant bits, as std::numeric_limits counts them.
  int max_exponent;                   // A float's normal exponents lie in [1 - max_exponent, max_exponent].
  std::string_view name;              // In the text forms and in CUDA source.
  std::string_view torch_name;        // NumPy's name is the same.
  std::string_view numpy_letter;      // Empty if NumPy lacks the dtype.
  std::string_view safetensors_name;  // Empty if the format lacks the dtype.
};

// Every dtype, at the position of its number.
// clang-format off
inline constexpr std::array<DTypeTraits, 12> kDTypes{{
    {DType::Bool, DTypeKind::Bool,     1,  1,    0, "bool", "bool",     "?", "BOOL"},
    {DType::U8,   DTypeKind::Unsigned, 1,  8,    0, "u8",   "uint8",    "B", "U8"},
    {DType::I8,   DTypeKind::Signed,   1,  7,    0, "i8",   "int8",     "b", "I8"},
    {DType::I16,  DTypeKind::Signed,   2, 15,    0, "i16",  "int16",    "h", "I16"},
    {DType::I32,  DTypeKind::Signed,   4, 31,    0, "i32",  "int32",    "i", "I32"},
    {DType::I64,  DTypeKind::Signed,   8, 63,    0, "i64",  "int64",    "q", "I64"},
    {DType::F16,  DTypeKind::Float,    2, 11,   15, "f16",  "float16",  "e", "F16"},
    {DType::BF16, DTypeKind::Float,    2,  8,  127, "bf16", "bfloat16", "",  "BF16"},
    {DType::F32,  DTypeKind::Float,    4, 24,  127, "f32",  "float32",  "f", "F32"},
    {DType::F64,  DTypeKind::Float,    8, 53, 1023, "f64",  "float64",  "d", "F64"},
    {DType::C64,  DTypeKind::Complex,  8, 24,  127, "c64",  "complex64",  "F", "C64"},
    {DType::C128, DTypeKind::Complex, 16, 53, 1023, "c128", "complex128", "D", ""},
}};
// clang-format on

constexpr const DTypeTraits& traits_of(DType t) { return kDTypes[static_cast<size_t>(t)]; }
constexpr int64_t byte_size(DType t) { return traits_of(t).bytes; }
constexpr std::string_view name_of(DType t) { return traits_of(t).name; }
constexpr bool is_float(DType t) { return traits_of(t).kind == DTypeKind::Float; }
constexpr bool is_half(DType t) { return is_float(t) && byte_size(t) == 2; }
constexpr bool is_complex(DType t) { return traits_of(t).kind == DTypeKind::Complex; }
constexpr bool is_integer(DType t) { return t != DType::Bool && !is_float(t) && !is_complex(t); }
constexpr bool is_signed(DType t) { return is_float(t) || traits_of(t).kind == DTypeKind::Signed; }
constexpr DType arithmetic_type(DType t) { return is_half(t) ? DType::F32 : t; }
// The dtype of a complex number's real and imaginary parts. A real dtype is its own.
constexpr DType part_type(DType t) { return t == DType::C64 ? DType::F32 : t == DType::C128 ? DType::F64 : t; }
constexpr DType complex_type(DType t) { return part_type(t) == DType::F64 ? DType::C128 : DType::C64; }

// The dtype that has `name` in one column of the table.
std::optional<DType> parse_dtype(std::string_view name, std::string_view DTypeTraits::* column = &DTypeTraits::name);
DType promote(DType a, DType b);       // As torch.promote_types.
DType integer_of_size(int64_t bytes);  // A signed one.
double largest_finite(DType dtype);    // Of a float dtype.

// One value of a real dtype. Equality compares bits, so NaN equals itself and the two zeros differ.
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
