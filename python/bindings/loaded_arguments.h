// Python's objects as the DLPack tensors that a loaded program takes.
#pragma once

#include <nanobind/ndarray.h>

#include "framework.h"
#include "weld/contents.h"

namespace spotweld::python {

// It holds one object's memory, for as long as the call reads it. An object of another kind is a Guard error.
class Borrowed {
 public:
  DLTensor read_argument(nb::handle object, const Buffer& expected, bool written);
  // Not by __dlpack__, which would have streams wait for each other. Python has checked the device.
  DLTensor read_on_gpu(nb::handle object, const Framework& framework);
  // A number will do for state without dimensions.
  DLTensor read_state(nb::handle object, const weld::SavedTensor& expected);
  std::optional<DLTensor> read_array(nb::handle object);  // None for any other object.

 private:
  DLTensor read_number(nb::handle object, const Buffer& expected);
  DLTensor hold(const Scalar& number);
  DLTensor array() const;

  nb::ndarray<nb::ro> array_;
  uint64_t bits_ = 0;
  std::vector<int64_t> spill_;
};

}  // namespace spotweld::python
