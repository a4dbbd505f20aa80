// Binds the base class of spotweld.Program, which takes a call from Python and finds the route for it.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld::python {

void bind_callable(nanobind::module_& module);

}  // namespace spotweld::python
