// Binds the graph editor, on which spotweld.Graph is built. Nodes and values cross as ints.
#pragma once

#include <nanobind/nanobind.h>

namespace spotweld::python {

void bind_editor(nanobind::module_& module);

}  // namespace spotweld::python
