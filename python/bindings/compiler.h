// Binds what Python needs to build a graph of PyTorch operators and to compile it.
#pragma once

#include <nanobind/nanobind.h>

#include "graph/ops.h"

namespace spotweld::python {

// A Python constant, an Operand, a RegionArgument, or a list of them.
op::Argument to_argument(nanobind::handle value);

void bind_compiler(nanobind::module_& module);

}  // namespace spotweld::python
