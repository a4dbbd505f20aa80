// Binds what Python needs to build a graph of PyTorch operators and to compile it.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld::python {

void bind_compiler(nanobind::module_& module);

}  // namespace spotweld::python
