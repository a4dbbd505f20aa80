// Undoes broadcasts, so that work on a tensor is not repeated for each copy.
#pragma once

#include "graph/builder.h"

namespace spotweld {

// Cuts each axis in [first, end) along which a view repeats itself down to one element.
Value without_repeats(Builder& builder, Value value, int first, int end);
// The same for the batch dimensions of a batch of matrices.
Value without_repeats(Builder& builder, Value matrices);

}  // namespace spotweld
