// Binds the profiler hook through which `capture` follows a function's calls.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld::python {

void bind_profile_hook(nanobind::module_& module);

}  // namespace spotweld::python
