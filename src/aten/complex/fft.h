// Fast Fourier transforms along one axis, of any length that is known when compiling, in graph primitives.
#pragma once

#include "aten/complex/number.h"

namespace spotweld::aten::complex {

// None of these divides by the length. `order` lists the axes of the operand from outermost to innermost in memory, and
// is changed to that of the result. It affects only speed.
Complex fft(const Complex& z, int axis, Axes& order);
Complex inverse_fft(const Complex& z, int axis, Axes& order);
// The first `count` frequencies of a real signal.
Complex real_fft(const Tensor& x, int axis, int64_t count, Axes& order);
// The real signal of `length` whose first length / 2 + 1 frequencies are `z`.
Tensor inverse_real_fft(const Complex& z, int axis, int64_t length, Axes& order);

}  // namespace spotweld::aten::complex
