#include "cpu/arith.h"

#include <algorithm>
#include <cmath>

#include "cpu/math/functions.h"
#include "cpu/math/philox.h"

namespace spotweld::cpu {
namespace {

// `choose` is the machine's min or max, which returns its second operand if either is NaN or both are zeros.
Vec keeping_nan(Vec (*choose)(const Vec&, const Vec&), const Vec& a, const Vec& b) {
  if (!is_float(a.dtype)) return choose(a, b);
  const std::optional<Scalar> first = constant_value(a);
  if (first && !std::isnan(first->as_float())) return choose(a, b);
  const std::optional<Scalar> second = constant_value(b);
  if (second && std::abs(second->as_float()) > 0) return choose(b, a);
  return select(is_nan(a), a, choose(a, b));
}

// The machine faults on the divisors 0 and -1, so those lanes divide by 1.
Vec safe_divisor(const Vec& b) { return select(is_signed(b.dtype) ? (b == 0) | (b == -1) : b == 0, like(b, 1), b); }

Vec truncating_div(const Vec& a, const Vec& b) {
  const Vec quotient = select(b == 0, like(a, 0), a / safe_divisor(b));
  return is_signed(a.dtype) ? select(b == -1, -a, quotient) : quotient;
}

Vec shift(Arith direction, const Vec& a, const Vec& count) {
  const Vec last_bit = like(a, 8 * static_cast<double>(byte_size(a.dtype)) - 1);
  const Vec beyond = unsigned_less(last_bit, count);
  if (direction == Arith::Shr && is_signed(a.dtype)) return a >> select(beyond, last_bit, count);
  return select(beyond, like(a, 0), direction == Arith::Shl ? a << count : a >> count);
}

Vec single_result(Arith arith, std::span<const Vec> operands, DType result) {
  const Vec& a = operands.front();
  const Vec& b = operands[std::min<size_t>(1, operands.size() - 1)];
  switch (arith) {
    case Arith::Cast: return cast(a, result);
    case Arith::Bitcast: return bitcast(a, result);
    case Arith::Select: return select(a, b, operands[2]);
    case Arith::Eq: return a == b;
    case Arith::Ne: return a != b;
    case Arith::Lt: return a < b;
    case Arith::Le: return a <= b;
    case Arith::Min: return keeping_nan(min, a, b);
    case Arith::Max: return keeping_nan(max, a, b);
    case Arith::Neg: return -a;
    case Arith::Abs: return abs(a);
    case Arith::Add: return a + b;
    case Arith::Sub: return a - b;
    case Arith::Mul: return a * b;
    case Arith::Rem: return is_float(a.dtype) ? fmod(a, b) : a % safe_divisor(b);
    case Arith::Not: return ~a;
    case Arith::And: return a & b;
    case Arith::Or: return a | b;
    case Arith::Xor: return a ^ b;
    case Arith::Shl:
    case Arith::Shr: return shift(arith, a, b);
    case Arith::TruncDiv: return truncating_div(a, b);
    case Arith::Philox: return philox(a, {b, like(b, 0)})[0];
    case Arith::Div: return a / b;
    case Arith::Fma: return fma(a, b, operands[2]);
    case Arith::Sqrt: return sqrt(a);
    case Arith::Floor: return floor(a);
    case Arith::Ceil: return ceil(a);
    case Arith::Trunc: return trunc(a);
    case Arith::Round: return round(a);
    case Arith::CopySign: return copysign(a, b);
    case Arith::NextAfter: return nextafter(a, b);
    case Arith::Exp: return exp(a);
    case Arith::Exp2: return exp2(a);
    case Arith::Expm1: return expm1(a);
    case Arith::Log: return log(a);
    case Arith::Log2: return log2(a);
    case Arith::Log10: return log10(a);
    case Arith::Log1p: return log1p(a);
    case Arith::Pow: return pow(a, b);
    case Arith::Hypot: return hypot(a, b);
    case Arith::Sin: return sin(a);
    case Arith::Cos: return cos(a);
    case Arith::Tan: return tan(a);
    case Arith::Asin: return asin(a);
    case Arith::Acos: return acos(a);
    case Arith::Atan: return atan(a);
    case Arith::Atan2: return atan2(a, b);
    case Arith::Sinh: return sinh(a);
    case Arith::Cosh: return cosh(a);
    case Arith::Tanh: return tanh(a);
    case Arith::Asinh: return asinh(a);
    case Arith::Acosh: return acosh(a);
    case Arith::Atanh: return atanh(a);
    case Arith::Erf: return erf(a);
    case Arith::Erfc: return erfc(a);
    case Arith::Lgamma: return library(Routine::lgamma, {a});
    case Arith::Frexp: break;
  }
  broken_invariant("this operation has one result");
}

}  // namespace

std::vector<Vec> emit_arith(Arith arith, std::span<const Vec> operands, DType result) {
  ensure(std::ssize(operands) == info(arith).operands && accepts(arith, operands.back().dtype),
         "an operation has operands that it accepts");
  if (arith == Arith::Frexp) return frexp(operands[0]);
  return {single_result(arith, operands, result)};
}

}  // namespace spotweld::cpu
