// Formulas that several families of rules share. Operands are already in an arithmetic type.
#pragma once

#include "aten/tensor.h"

namespace spotweld::aten {

// `divisor`, which faults where it is an integer zero, unless the dividend is empty.
Tensor nonzero_divisor(const Tensor& dividend, const Tensor& divisor);
// As Python's // and %. Eager rounds each step of a float division to `storage`.
Tensor floor_divide(const Tensor& a, const Tensor& b, DType storage);
Tensor remainder(const Tensor& a, const Tensor& b);
// Wraps on overflow. A negative exponent gives the quotient rounded towards zero.
Tensor integer_power(const Tensor& base, const Tensor& exponent);

// `steps` floats from `start` to `end`, which are both exact. Eager rounds each step to `storage`.
Tensor evenly_spaced(const Tensor& start, const Tensor& end, const Expr& steps, DType storage);

Tensor sigmoid(const Tensor& x);
Tensor log_add_exp(const Tensor& a, const Tensor& b);
Tensor softmax(const Tensor& x, int axis);

// exp(x - shift) and its sum along an axis, where the shift is the largest x. A row that is all minus infinity gets
// weights of 0 and a total of 1.
struct MaskedWeights {
  Tensor weights;
  Tensor shift;
  Tensor total;
  Tensor largest;
};
MaskedWeights masked_weights(const Tensor& x, int axis);

// The mean and the sum of squared deviations from it, in F64.
struct Moments {
  Tensor mean;
  Tensor squares;
};
Moments moments(const Tensor& x, const Axes& axes);

Tensor vector_norm(const Tensor& x, double order, const Axes& axes);

}  // namespace spotweld::aten
