// The table of elementwise operations, shared by graphs, loop bodies and back ends.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "support/dtype.h"

namespace spotweld {

// What an operation accepts and returns. Unless stated, operands and result share one dtype, which is no half type.
enum class Signature : uint8_t {
  Convert,  // Any dtype to any other, half types included.
  Choose,   // A Bool, then two operands of the result's dtype, half types included.
  Compare,  // Bool, integers or floats, to Bool.
  Ordered,  // Bool, integers or floats.
  Number,   // Integers, which wrap, or floats.
  Bits,     // Bool or integers.
  Integer,
  Float,
  Split,  // A float to two results: a float and an I32.
};

// Every operation is total: none traps, and none has undefined results.
//   Cast      As eager's `to` on x86. An integer goes to a half type by way of F32; a float is rounded once.
//   Bitcast   Between dtypes of one size.
//   Min, Max  NaN if either operand is. Of two zeros, the second, so for floats they do not commute.
//   TruncDiv  Rounds towards zero; 0 for a zero divisor; the lowest integer divided by -1 wraps.
//   Rem       Takes the dividend's sign, as C's % and fmod do; 0 for a zero integer divisor.
//   Shl, Shr  A count that is negative or not below the width shifts every bit out. Shr keeps a signed type's sign.
//   Ne        True when either operand is NaN; the other comparisons are then false.
//   Round     To the nearest integer, ties to even.
//   Philox    (key, counter), both I64, to 64 random bits.
// Cost is roughly the number of vector instructions for F32; fusion weighs repeated work with it.
// clang-format off
#define SPOTWELD_ELEMENTWISE(X)          \
  /* name, text, operands, signature, cost */ \
  X(Cast, "cast", 1, Convert, 1)         \
  X(Bitcast, "bitcast", 1, Convert, 0)   \
  X(Select, "select", 3, Choose, 1)      \
  X(Eq, "eq", 2, Compare, 1)             \
  X(Ne, "ne", 2, Compare, 1)             \
  X(Lt, "lt", 2, Compare, 1)             \
  X(Le, "le", 2, Compare, 1)             \
  X(Min, "min", 2, Ordered, 2)           \
  X(Max, "max", 2, Ordered, 2)           \
  X(Neg, "neg", 1, Number, 1)            \
  X(Abs, "abs", 1, Number, 1)            \
  X(Add, "add", 2, Number, 1)            \
  X(Sub, "sub", 2, Number, 1)            \
  X(Mul, "mul", 2, Number, 1)            \
  X(Rem, "rem", 2, Number, 60)           \
  X(Not, "not", 1, Bits, 1)              \
  X(And, "and", 2, Bits, 1)              \
  X(Or, "or", 2, Bits, 1)                \
  X(Xor, "xor", 2, Bits, 1)              \
  X(Shl, "shl", 2, Integer, 2)           \
  X(Shr, "shr", 2, Integer, 2)           \
  X(TruncDiv, "trunc_div", 2, Integer, 40) \
  X(Philox, "philox", 2, Integer, 80)    \
  X(Div, "div", 2, Float, 8)             \
  X(Fma, "fma", 3, Float, 1)             \
  X(Sqrt, "sqrt", 1, Float, 10)          \
  X(Floor, "floor", 1, Float, 1)         \
  X(Ceil, "ceil", 1, Float, 1)           \
  X(Trunc, "trunc", 1, Float, 1)         \
  X(Round, "round", 1, Float, 1)         \
  X(CopySign, "copysign", 2, Float, 1)   \
  X(NextAfter, "nextafter", 2, Float, 12) \
  X(Frexp, "frexp", 1, Split, 10)        \
  X(Exp, "exp", 1, Float, 14)            \
  X(Exp2, "exp2", 1, Float, 14)          \
  X(Expm1, "expm1", 1, Float, 20)        \
  X(Log, "log", 1, Float, 22)            \
  X(Log2, "log2", 1, Float, 24)          \
  X(Log10, "log10", 1, Float, 24)        \
  X(Log1p, "log1p", 1, Float, 30)        \
  X(Pow, "pow", 2, Float, 100)           \
  X(Hypot, "hypot", 2, Float, 40)        \
  X(Sin, "sin", 1, Float, 30)            \
  X(Cos, "cos", 1, Float, 30)            \
  X(Tan, "tan", 1, Float, 40)            \
  X(Asin, "asin", 1, Float, 35)          \
  X(Acos, "acos", 1, Float, 35)          \
  X(Atan, "atan", 1, Float, 30)          \
  X(Atan2, "atan2", 2, Float, 45)        \
  X(Sinh, "sinh", 1, Float, 35)          \
  X(Cosh, "cosh", 1, Float, 30)          \
  X(Tanh, "tanh", 1, Float, 25)          \
  X(Asinh, "asinh", 1, Float, 55)        \
  X(Acosh, "acosh", 1, Float, 55)        \
  X(Atanh, "atanh", 1, Float, 45)        \
  X(Erf, "erf", 1, Float, 25)            \
  X(Erfc, "erfc", 1, Float, 45)          \
  X(Lgamma, "lgamma", 1, Float, 400)
// clang-format on

enum class Arith : uint8_t {
#define SPOTWELD_NAME(name, text, operands, signature, cost) name,
  SPOTWELD_ELEMENTWISE(SPOTWELD_NAME)
#undef SPOTWELD_NAME
};

struct ArithInfo {
  std::string_view name;
  int operands;
  Signature signature;
  int cost;
};

const ArithInfo& info(Arith op);
std::optional<Arith> parse_arith(std::string_view name);
// Whether the operation is defined for operands of this dtype (for Select, the dtype of the choices).
bool accepts(Arith op, DType operand);

}  // namespace spotweld
