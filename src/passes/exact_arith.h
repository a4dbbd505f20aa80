// Elementwise operations on single values, at compile time.
#pragma once

#include <optional>
#include <span>

#include "graph/elementwise.h"

namespace spotweld {

// The result, of dtype `result`, if every target computes the same bits. So there is none for a math function, whose
// rounding is the back end's, nor where arithmetic gives NaN.
std::optional<Scalar> exact_result(Arith arith, std::span<const Scalar> operands, DType result);

}  // namespace spotweld
