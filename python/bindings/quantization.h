// Measuring a quantised program's layers, and rounding weights by what was measured.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld::python {

void bind_quantization(nanobind::module_& module);

}  // namespace spotweld::python
