// The S-shaped functions, which are the inner loops of activations.
#include <numbers>

#include "cpu/math/coefficients.h"
#include "cpu/math/functions.h"

namespace spotweld::cpu {
namespace {

// Each lane picks its piece's coefficients out of registers, so there is no division, branch or memory access.
template <size_t Pieces, size_t Terms>
Vec evaluate(const Piecewise<Pieces, Terms>& curve, const Vec& x) {
  const Vec a = at_most(abs(x), curve.limit);
  const Vec piece = round_product(a, curve.bend == 0 ? like(a, curve.slope) : fma(a, curve.bend, curve.slope)).steps;
  const Vec r = a - table_entry(curve.centres, piece);
  Vec sum = table_entry(curve.coefficients.back(), piece);
  for (size_t i = Terms - 1; i-- > 0;) sum = fma(sum, r, table_entry(curve.coefficients[i], piece));
  return from_bits(bits_of(sum) | bits_of(copysign(like(x, 0), x)));
}

// erfc(a) e^(a^2), which varies slowly.
Vec scaled_erfc(const Vec& a, std::span<const double> coefficients) {
  const Vec u = 1 / (a + 3);
  return u * polynomial(u - 0.1875, coefficients);
}

}  // namespace

Vec tanh(const Vec& x) {
  if (is_single(x)) return has_avx512(x) ? evaluate(kTanh16, x) : evaluate(kTanh8, x);
  const Vec growth = expm1(at_most(abs(x), 20) * 2);
  return copysign(growth / (growth + 2), x);
}

Vec erf(const Vec& x) {
  if (is_single(x)) return has_avx512(x) ? evaluate(kErf16, x) : evaluate(kErf8, x);
  const Vec a = at_most(abs(x), 6);
  const Vec square = a * a;
  const Vec near_zero = fma(a, polynomial(square, kErf), a);
  return copysign(select(a < 1, near_zero, fma(-exp(-square), scaled_erfc(a, kErfcTail), 1.0)), x);
}

Vec erfc(const Vec& x) {
  if (!is_single(x)) return library(Routine::erfc, {x});
  // The square is exact in F64. Rounded to F32, it would cost the result up to a hundred ulp.
  const Vec a = cast(at_most(abs(x), 10.2), DType::F64);
  const Vec tail = exp2_to_28_bits(a * a * -std::numbers::log2e) * scaled_erfc(a, kErfcShort);
  return cast(select(x < 0, 2 - tail, tail), DType::F32);
}

}  // namespace spotweld::cpu
