// A Loop for rules whose amount of work depends on data.
#pragma once

#include <functional>
#include <vector>

#include "aten/tensor.h"

namespace spotweld::aten {

struct NextIteration {
  Tensor go;
  std::vector<Tensor> state;
};
using LoopBody = std::function<NextIteration(const std::vector<Tensor>& state, const std::vector<Tensor>& fixed)>;

// The last state. The body builds a graph of its own, so it may use no tensor but those that it is given.
std::vector<Tensor> repeat_while(const Tensor& go, const std::vector<Tensor>& state, const std::vector<Tensor>& fixed,
                                 const LoopBody& body);

}  // namespace spotweld::aten
