// Reverse-mode differentiation of primitives, so that a backward operator can be written as its forward rule.
#pragma once

#include <string>
#include <vector>

#include "aten/arguments.h"

namespace spotweld::aten {

// For a call of a backward operator that repeats the arguments of the operator `forward` under the same names: the
// gradients of its tensor arguments `inputs`, in their arithmetic type, given that of its result. An input that the
// call lacks has the type of the corresponding result, and the forward operator must be linear in it.
std::vector<Tensor> pull_back(const Arguments& args, const std::string& forward, const Tensor& gradient,
                              const std::vector<std::string>& inputs);

}  // namespace spotweld::aten
