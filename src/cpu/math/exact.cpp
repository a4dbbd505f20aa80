// The functions whose results are exact, and calls to the C library.
#include <cmath>

#include "cpu/math/formula.h"
#include "cpu/math/functions.h"

namespace spotweld::cpu {

Vec library(Routine routine, std::initializer_list<Vec> operands) {
  std::vector<Vec> doubles;
  for (const Vec& operand : operands) doubles.push_back(cast(operand, DType::F64));
  return cast(doubles[0].function->call(routine, doubles), operands.begin()->dtype);
}

Vec fmod(const Vec& a, const Vec& b) {
  const Vec dividend = abs(a);
  const Vec divisor = abs(b);
  // While every integer near it is a float, the rounded quotient is right or one too large, and the rest is exact.
  const Vec quotient = trunc(dividend / divisor);
  const Vec rest = fma(-quotient, divisor, dividend);
  const Vec usual = select(dividend < divisor, a, copysign(select(rest < 0, rest + divisor, rest), a));
  return patch(usual, quotient >= std::ldexp(1, fraction_bits(a)), [&] { return library(Routine::fmod, {a, b}); });
}

Vec nextafter(const Vec& from, const Vec& towards) {
  const Vec bits = bits_of(from);
  const Vec outwards = (from < towards) == (from > 0);
  const Vec stepped = from_bits(bits + select(outwards, like(bits, 1), like(bits, -1)));
  const Vec moved = select(from == 0, copysign(from_bits(like(bits, 1)), towards), stepped);
  return select(is_nan(from) | is_nan(towards), from + towards, select(from == towards, towards, moved));
}

std::vector<Vec> frexp(const Vec& x) {
  const int digits = fraction_bits(x);
  const Vec magnitude = abs(x);
  const Vec denormal = magnitude < std::ldexp(1, 1 - exponent_bias(x));
  const Vec bits = bits_of(magnitude * select(denormal, like(x, std::ldexp(1, digits)), like(x, 1)));
  const Vec power = unsigned_shr(bits, like(bits, digits)) - (exponent_bias(x) - 1);
  const Vec fraction = copysign(from_bits(bits - (power << digits)), x);
  const Vec exponent = cast(select(denormal, power - digits, power), DType::I32);
  const Vec ordinary = (magnitude > 0) & (magnitude < kInfinity);
  return {select(ordinary, fraction, x), select(ordinary, exponent, like(exponent, 0))};
}

}  // namespace spotweld::cpu
