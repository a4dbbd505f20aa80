#include "loaded_results.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

namespace spotweld::python {
namespace {

nb::object to_number(const weld::Tensor& tensor) {
  uint64_t bits = 0;
  std::memcpy(&bits, tensor.data, byte_size(tensor.dtype));
  if (tensor.dtype == DType::Bool) return nb::bool_(bits != 0);
  if (tensor.dtype == DType::I64) return nb::int_(static_cast<int64_t>(bits));
  ensure(tensor.dtype == DType::F64, "a number is a bool, an int or a float");
  return nb::float_(std::bit_cast<double>(bits));
}

template <class... Annotations>
nb::object to_array(const weld::Tensor& tensor, nb::handle owner) {
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  return nb::ndarray<Annotations...>(tensor.data, shape.size(), shape.data(), owner, tensor.strides.data(),
                                     std::bit_cast<nb::dlpack::dtype>(weld::to_dlpack(tensor.dtype)))
      .cast(nb::rv_policy::reference);
}

nb::object keeper_of(const weld::Tensor& tensor) {
  return nb::capsule(new std::shared_ptr<void>(tensor.owner),
                     [](void* held) noexcept { delete static_cast<std::shared_ptr<void>*>(held); });
}

nb::object to_own_tensor(const weld::Tensor& tensor) { return to_array<nb::pytorch>(tensor, keeper_of(tensor)); }

bool is_read_only(nb::handle array) {
  nb::ndarray<> writable;
  return !nb::try_cast(array, writable, false);
}

class ResultMaker {
 public:
  ResultMaker(const weld::Entry& entry, const weld::Results& results, const nb::tuple& arguments,
              const Framework* framework, bool as_torch)
      : entry_(entry),
        variant_(*results.variant),
        results_(results.tensors),
        arguments_(arguments),
        framework_(framework),
        as_torch_(as_torch) {}

  nb::object make(size_t output) {
    const weld::Tensor& tensor = results_[output];
    const std::optional<size_t> position = variant_.argument_behind(output);
    if (position && !is_view(output)) return arguments_[*position];
    if (entry_.outputs[output].is_number) {
      return tensor.gpu < 0 ? to_number(tensor) : on_gpu(tensor).attr("item")();
    }
    if (position && !tensor.owner) return view_of_argument(arguments_[*position], tensor);
    if (tensor.gpu >= 0) return on_gpu(tensor);
    return as_torch_ ? in_own_memory(output) : to_object(tensor, false);
  }

 private:
  bool is_view(size_t output) const { return variant_.base_of(output) != variant_.plan().outputs[output]; }

  nb::tuple layout_of(const weld::Tensor& tensor) const {
    return framework_->layout_of({.dtype = tensor.dtype,
                                  .shape = {tensor.shape.begin(), tensor.shape.end()},
                                  .strides = {tensor.strides.begin(), tensor.strides.end()}},
                                 {});
  }

  nb::object view_of(nb::handle base, const weld::Tensor& tensor) const {
    std::vector<int64_t> spill;
    const int64_t offset = tensor.empty() ? 0 : tensor.data - framework_->read(base, spill).data;
    return framework_->view(base, offset, layout_of(tensor));
  }

  // A view of the memory that PyTorch lent for it.
  nb::object on_gpu(const weld::Tensor& tensor) const {
    if (tensor.empty()) return framework_->allocate(*layout_of(tensor));
    ensure(tensor.owner != nullptr, "a result that shows no argument has memory of its own");
    return view_of(Framework::tensor_behind(tensor.owner), tensor);
  }

  nb::object view_of_argument(nb::handle argument, const weld::Tensor& tensor) const {
    if (framework_ != nullptr && framework_->is_tensor(argument)) return view_of(argument, tensor);
    if (!as_torch_) {
      return is_read_only(argument) ? to_array<nb::numpy, nb::ro>(tensor, argument)
                                    : to_array<nb::numpy>(tensor, argument);
    }
    // A torch tensor cannot be read-only, or have a negative stride.
    if (is_read_only(argument) || std::ranges::any_of(tensor.strides, [](int64_t stride) { return stride < 0; })) {
      return to_own_tensor(weld::copy_of(tensor, weld::row_major(tensor.shape)));
    }
    return to_array<nb::pytorch>(tensor, argument);
  }

  nb::object in_own_memory(size_t output) {
    const weld::Tensor& tensor = results_[output];
    if (std::ranges::count(results_, tensor.owner, &weld::Tensor::owner) == 1) return to_own_tensor(tensor);
    nb::object& base = bases_[tensor.owner.get()];
    if (!base.is_valid()) base = to_own_tensor(base_of(tensor));
    return is_view(output) ? view_of(base, tensor) : base;
  }

  // Of all results in the memory of `tensor`: the one that is no view, or else a vector that spans them.
  weld::Tensor base_of(const weld::Tensor& tensor) const {
    auto* start = static_cast<std::byte*>(tensor.owner.get());
    int64_t bytes = 0;
    for (size_t output = 0; output < results_.size(); ++output) {
      const weld::Tensor& other = results_[output];
      if (other.owner != tensor.owner) continue;
      if (!is_view(output)) return other;
      bytes = std::max(bytes, other.data - start + weld::bytes_to_allocate(other));
    }
    const int64_t element = byte_size(tensor.dtype);
    return {tensor.dtype, {runtime::round_up(bytes, element) / element}, {1}, start, tensor.owner};
  }

  const weld::Entry& entry_;
  const weld::LoadedVariant& variant_;
  std::span<const weld::Tensor> results_;
  const nb::tuple& arguments_;
  const Framework* framework_;
  bool as_torch_;
  std::map<void*, nb::object> bases_;  // By the memory that they own.
};

}  // namespace

nb::object to_object(const weld::Tensor& tensor, bool as_torch) {
  return as_torch ? to_own_tensor(tensor) : to_array<nb::numpy>(tensor, keeper_of(tensor));
}

nb::list to_objects(const weld::Entry& entry, const weld::Results& results, const nb::tuple& arguments,
                    const Framework* framework, bool as_torch) {
  const std::vector<int>& buffers = results.variant->plan().outputs;
  ResultMaker maker(entry, results, arguments, framework, as_torch);
  nb::list objects;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const size_t first = std::ranges::find(buffers, buffers[i]) - buffers.begin();
    objects.append(first < i ? nb::object(objects[first]) : maker.make(i));
  }
  return objects;
}

}  // namespace spotweld::python
