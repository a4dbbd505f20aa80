// The results of a loaded program's call, as Python objects.
#pragma once

#include "framework.h"
#include "weld/session.h"

namespace spotweld::python {

// A torch tensor or a NumPy array. `tensor` owns its memory, which is the CPU's.
nb::object to_object(const weld::Tensor& tensor, bool as_torch);

// Torch tensors that share memory, with each other or with an argument, are views that share a version counter, so that
// autograd notices a write through any of them. `framework` is null only if PyTorch is not imported.
nb::list to_objects(const weld::Entry& entry, const weld::Results& results, const nb::tuple& arguments,
                    const Framework* framework, bool as_torch);

}  // namespace spotweld::python
