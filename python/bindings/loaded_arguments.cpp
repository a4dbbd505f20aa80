#include "loaded_arguments.h"

#include <array>
#include <bit>
#include <cstring>

namespace spotweld::python {
namespace {

const char* python_name(DType number) {
  if (number == DType::Bool) return "a bool";
  return is_float(number) ? "a float" : "an int";
}

// A bool, an int or a float, in the dtype that kernels see.
std::optional<Scalar> number_in(nb::handle object) {
  PyObject* number = object.ptr();
  if (PyFloat_Check(number)) return Scalar::of_float(DType::F64, PyFloat_AsDouble(number));
  if (!PyLong_Check(number)) return std::nullopt;
  const int64_t value = PyLong_AsLongLong(number);
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return Scalar::of_int(PyBool_Check(number) ? DType::Bool : DType::I64, value);
}

std::string type_of(nb::handle object) {
  const nb::object dtype = nb::getattr(object, "dtype", nb::none());
  return nb::inst_name(object).c_str() + (dtype.is_none() ? "" : fmt::format(" with dtype {}", nb::str(dtype).c_str()));
}

}  // namespace

DLTensor Borrowed::read_argument(nb::handle object, const Buffer& expected, bool written) {
  if (expected.storage == Storage::Number) return read_number(object, expected);
  if (!nb::try_cast(object, array_, false)) {
    fail(ErrorKind::Guard, "argument '{}' is of type {}, but the program was captured for a dense {} tensor.",
         expected.name, type_of(object), traits_of(expected.dtype).torch_name);
  }
  if (nb::ndarray<> writable; written && !nb::try_cast(object, writable, false)) {
    fail(ErrorKind::Guard, "argument '{}' is written by the program, but is read-only.\nPass a copy.", expected.name);
  }
  return array();
}

DLTensor Borrowed::read_on_gpu(nb::handle object, const Framework& framework) {
  const TensorView view = framework.read(object, spill_);
  return {.data = view.data,
          .device = {kDLCUDA, framework.device},
          .ndim = static_cast<int>(view.shape.size()),
          .dtype = weld::to_dlpack(nb::cast<DType>(framework.dtype_of(object))),
          .shape = const_cast<int64_t*>(view.shape.data()),
          .strides = const_cast<int64_t*>(view.strides.data())};
}

DLTensor Borrowed::read_state(nb::handle object, const weld::SavedTensor& expected) {
  if (nb::try_cast(object, array_, false)) return array();
  if (const std::optional<Scalar> number = number_in(object); number && !is_complex(expected.dtype)) {
    const Scalar converted = number->cast(expected.dtype);
    if (is_float(expected.dtype) || converted.cast(number->dtype()) == *number) return hold(converted);
    fail(ErrorKind::Guard, "the state '{}' has dtype {}, which cannot hold {}", expected.name(),
         traits_of(expected.dtype).torch_name, to_string(*number));
  }
  fail(ErrorKind::Guard, "the new value of the state '{}' is of type {}, but must be a dense {} tensor",
       expected.name(), type_of(object), traits_of(expected.dtype).torch_name);
}

std::optional<DLTensor> Borrowed::read_array(nb::handle object) {
  return nb::try_cast(object, array_, false) ? std::optional(array()) : std::nullopt;
}

DLTensor Borrowed::read_number(nb::handle object, const Buffer& expected) {
  if (const std::optional<Scalar> number = number_in(object); number && number->dtype() == expected.dtype)
    return hold(*number);
  fail(ErrorKind::Guard, "argument '{}' is of type {}, but the program was captured for {}.\nConvert it.",
       expected.name, nb::inst_name(object).c_str(), python_name(expected.dtype));
}

DLTensor Borrowed::hold(const Scalar& number) {
  bits_ = number.bits();
  return {.data = &bits_, .device = {kDLCPU, 0}, .dtype = weld::to_dlpack(number.dtype())};
}

DLTensor Borrowed::array() const {
  DLTensor tensor{.data = const_cast<void*>(array_.data()),
                  .ndim = static_cast<int>(array_.ndim()),
                  .dtype = std::bit_cast<DLDataType>(array_.dtype()),
                  .shape = const_cast<int64_t*>(array_.shape_ptr()),
                  .strides = const_cast<int64_t*>(array_.stride_ptr())};
  const std::array<int32_t, 2> device{array_.device_type(), array_.device_id()};
  std::memcpy(&tensor.device, device.data(), sizeof(device));
  return tensor;
}

}  // namespace spotweld::python
