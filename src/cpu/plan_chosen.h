// Products with matrices that data chooses, as in a mixture of experts.
#pragma once

#include <optional>

#include "cpu/target.h"
#include "graph/builder.h"

namespace spotweld::cpu {

// If an operand of the matmul is such a choice, appends a Dot that reads only the chosen matrices, and copies none.
std::optional<Value> plan_chosen_product(Builder& builder, Value a, Value b, const Target& target);

}  // namespace spotweld::cpu
