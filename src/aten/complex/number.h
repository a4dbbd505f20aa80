// Complex tensors as two real ones, with their arithmetic and elementary functions.
#pragma once

#include "aten/tensor.h"

namespace spotweld::aten::complex {

// Both parts have one dtype, and broadcast together.
struct Complex {
  Tensor real;
  Tensor imag;

  // The same linear function of both parts.
  template <class Function>
  Complex map(const Function& function) const {
    const Tensor first = function(real);
    return {first, function(imag)};
  }
  Complex to(DType part) const { return {real.to(part), imag.to(part)}; }
};

// To and from a tensor of pairs. A round trip adds nothing that a kernel would compute.
Tensor join(const Complex& z);
Complex split(const Tensor& pairs);

Complex from_real(const Tensor& x);
Complex constant_like(const Complex& like, double real, double imag = 0);
Complex choose(const Tensor& condition, const Complex& chosen, const Complex& otherwise);

Complex conj(const Complex& z);
Complex operator-(const Complex& z);
Complex operator+(const Complex& a, const Complex& b);
Complex operator-(const Complex& a, const Complex& b);
Complex operator*(const Complex& a, const Complex& b);
Complex operator/(const Complex& a, const Complex& b);
// A real factor scales each part.
Complex scaled(const Complex& z, const Operand& factor);
// The product of which `times` is the real form, such as a matmul.
Complex product(const Complex& a, const Complex& b, const std::function<Tensor(const Tensor&, const Tensor&)>& times);
Complex reciprocal(const Complex& z);

Tensor is_nonzero(const Complex& z);
Tensor magnitude(const Complex& z);
Tensor angle(const Complex& z);

// Principal values. On a branch cut, the sign of a zero chooses the side.
Complex sqrt(const Complex& z);
Complex exp(const Complex& z);
Complex expm1(const Complex& z);
Complex log(const Complex& z);
Complex log1p(const Complex& z);
Complex pow(const Complex& base, const Complex& exponent);
Complex sin(const Complex& z);
Complex cos(const Complex& z);
Complex tan(const Complex& z);
Complex sinh(const Complex& z);
Complex cosh(const Complex& z);
Complex tanh(const Complex& z);
Complex asin(const Complex& z);
Complex acos(const Complex& z);
Complex atan(const Complex& z);
Complex asinh(const Complex& z);
Complex acosh(const Complex& z);
Complex atanh(const Complex& z);

}  // namespace spotweld::aten::complex
