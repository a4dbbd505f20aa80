// The elementary functions. The inverse ones go by way of square roots, which put each branch cut in its place.
#include "aten/complex/number.h"

namespace spotweld::aten::complex {
namespace {

// Beyond this, tanh rounds to 1 in F64.
constexpr double kSaturatedTanh = 20;

Tensor real_function(Arith arith, const Tensor& x) { return elementwise(arith, {x}); }
Tensor arc_tangent(const Tensor& y, const Tensor& x) { return elementwise(Arith::Atan2, {y, x}); }

Complex times_i(const Complex& z) { return {-z.imag, z.real}; }
Complex over_i(const Complex& z) { return {z.imag, -z.real}; }

// A zero `factor` wins over an `amplitude` that has overflowed.
Tensor modulated(const Tensor& amplitude, const Tensor& factor) {
  return where(eq(factor, 0), copysign(1, amplitude) * factor, amplitude * factor);
}

struct Roots {
  Complex below;  // Of 1 - z.
  Complex above;  // Of 1 + z.
};

Roots roots_around(const Complex& z) { return {sqrt(Complex{1 - z.real, -z.imag}), sqrt(Complex{1 + z.real, z.imag})}; }

}  // namespace

Complex sqrt(const Complex& z) {
  const Tensor larger = sqrt(fma(abs(z.real), 0.5, magnitude(scaled(z, 0.5))));
  const Tensor smaller = where(eq(larger, 0), 0, abs(z.imag) / (2 * larger));
  const Tensor is_left = z.real < 0;
  const Complex root{where(is_left, smaller, larger), copysign(where(is_left, larger, smaller), z.imag)};
  return choose(is_infinite(z.imag), {abs(z.imag), z.imag}, root);
}

Complex exp(const Complex& z) {
  const Tensor radius = exp(z.real);
  const Complex result{radius * cos(z.imag), modulated(radius, sin(z.imag))};
  return choose(eq(z.real, -kInfinity), constant_like(z, 0), result);
}

Complex expm1(const Complex& z) {
  const Tensor half_sine = sin(z.imag * 0.5);
  return {fma(real_function(Arith::Expm1, z.real), cos(z.imag), -2 * half_sine * half_sine),
          modulated(exp(z.real), sin(z.imag))};
}

// Near the unit circle, the magnitude would round away the digits that the logarithm needs.
Complex log(const Complex& z) {
  const Tensor radius = magnitude(z);
  const Tensor larger = maximum(abs(z.real), abs(z.imag));
  const Tensor smaller = minimum(abs(z.real), abs(z.imag));
  const Tensor near = 0.5 * log1p(fma(larger - 1, larger + 1, smaller * smaller));
  return {where((radius > 0.75) & (radius < 1.5), near, log(radius)), angle(z)};
}

Complex log1p(const Complex& z) {
  const Complex shifted{1 + z.real, z.imag};
  const Tensor near = 0.5 * log1p(fma(z.real, 2 + z.real, z.imag * z.imag));
  return {where(maximum(abs(z.real), abs(z.imag)) < 0.5, near, log(magnitude(shifted))), angle(shifted)};
}

Complex pow(const Complex& base, const Complex& exponent) { return exp(exponent * log(base)); }

Complex sinh(const Complex& z) {
  return {real_function(Arith::Sinh, z.real) * cos(z.imag), modulated(real_function(Arith::Cosh, z.real), sin(z.imag))};
}

Complex cosh(const Complex& z) {
  return {real_function(Arith::Cosh, z.real) * cos(z.imag), modulated(real_function(Arith::Sinh, z.real), sin(z.imag))};
}

// (sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), whose denominator never cancels.
Complex tanh(const Complex& z) {
  const Tensor sine = real_function(Arith::Sinh, z.real);
  const Tensor cosine = cos(z.imag);
  const Tensor swing = sin(z.imag) * cosine;
  const Tensor denominator = fma(sine, sine, cosine * cosine);
  const Tensor real =
      where(abs(z.real) > kSaturatedTanh, copysign(1, z.real), sine * real_function(Arith::Cosh, z.real) / denominator);
  return {real, swing / denominator};
}

Complex sin(const Complex& z) { return over_i(sinh(times_i(z))); }
Complex cos(const Complex& z) { return cosh(times_i(z)); }
Complex tan(const Complex& z) { return over_i(tanh(times_i(z))); }

Complex asin(const Complex& z) {
  const auto [below, above] = roots_around(z);
  return {arc_tangent(z.real, (below * above).real), real_function(Arith::Asinh, (conj(below) * above).imag)};
}

Complex acos(const Complex& z) {
  const auto [below, above] = roots_around(z);
  return {2 * arc_tangent(below.real, above.real), real_function(Arith::Asinh, (conj(above) * below).imag)};
}

Complex acosh(const Complex& z) {
  const Complex turned = acos(z);
  return {abs(turned.imag), copysign(turned.real, z.imag)};
}

Complex atanh(const Complex& z) {
  const Tensor x = abs(z.real);
  const Tensor square = z.imag * z.imag;
  const Tensor stretch = 0.25 * log1p(4 * x / fma(1 - x, 1 - x, square));
  return {copysign(stretch, z.real), 0.5 * arc_tangent(2 * z.imag, fma(1 - x, 1 + x, -square))};
}

Complex asinh(const Complex& z) { return over_i(asin(times_i(z))); }
Complex atan(const Complex& z) { return over_i(atanh(times_i(z))); }

}  // namespace spotweld::aten::complex
