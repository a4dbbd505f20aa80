// The runtime's loop for generation, for Python.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld::python {

void bind_generator(nanobind::module_& module);

}  // namespace spotweld::python
