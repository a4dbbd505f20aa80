// The discrete Fourier transform of a few numbers, as straight-line code.
#pragma once

#include <vector>

#include "aten/complex/number.h"

namespace spotweld::aten::complex {

// result[k] is the sum over j of x[j] * exp(-2 pi i j k / n). No arithmetic is spent on a part that is a constant zero.
std::vector<Complex> butterfly(const std::vector<Complex>& x);

// With fused multiply-adds.
Complex rotated(const Complex& z, const Complex& root);

int64_t smallest_prime_factor(int64_t n);

}  // namespace spotweld::aten::complex
