// Emits the elementwise operations of graph/elementwise.h as vector code.
#pragma once

#include <span>
#include <vector>

#include "cpu/function.h"
#include "graph/elementwise.h"

namespace spotweld::cpu {

// `result` is the dtype of the first result. Lanes that hold arbitrary bits are harmless.
std::vector<Vec> emit_arith(Arith arith, std::span<const Vec> operands, DType result);

}  // namespace spotweld::cpu
