// The Python functions that a loaded program calls for its custom operators.
#pragma once

#include "weld/host_functions.h"

namespace spotweld::python {

// Looks in spotweld.register_function's table. Neither it nor its functions need the GIL to be held. They pass torch
// tensors, or else NumPy arrays.
weld::FindFunction python_functions(bool as_torch);

}  // namespace spotweld::python
