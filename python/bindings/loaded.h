// Loaded files and their sessions, for Python.
#pragma once

#include "framework.h"
#include "weld/module.h"

namespace spotweld::python {

// The owner that Python's objects share. One that nanobind made would need the GIL to let go.
struct SharedModule {
  std::shared_ptr<weld::Module> module;
};

// It lends PyTorch's threads and seeds, unless `framework` is null, and notices Ctrl-C.
weld::Caller caller_in(const Framework* framework);

void bind_loaded(nb::module_& module);

}  // namespace spotweld::python
