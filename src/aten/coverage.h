// The dtypes for which eager has no kernel, although tracing accepts them.
#pragma once

#include <string_view>

#include "support/dtype.h"

namespace spotweld::aten {

// For an operator, such as "aten.relu.default", whose first result has this dtype. `zero_dimensional`
// describes its first operand.
bool eager_lacks(std::string_view name, DType dtype, bool zero_dimensional);

}  // namespace spotweld::aten
