#include "weld/arguments.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "runtime/overlap.h"
#include "weld/views.h"

namespace spotweld::weld {
namespace {

template <class... Args>
[[noreturn]] void refuse(const Buffer& argument, fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorKind::Guard, "argument '{}' {}", argument.name, fmt::format(format, std::forward<Args>(args)...));
}

std::string list(const std::vector<int64_t>& numbers) { return fmt::format("[{}]", fmt::join(numbers, ", ")); }

void check_shape(const Buffer& expected, const std::vector<int64_t>& shape) {
  const auto mismatch = [&](const std::string& remedy) {
    refuse(expected, "has shape {}, but the program was captured for {}.\nCapture it again{}.", list(shape),
           to_string(expected.shape), remedy);
  };
  if (shape.size() != expected.shape.size()) mismatch("");
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (expected.shape[dim].is_constant() && expected.shape[dim] != shape[dim]) {
      mismatch(fmt::format(", or mark dimension {} in dynamic_shapes", dim));
    }
  }
}

Tensor checked(const Buffer& expected, const DLTensor& given) {
  if (find_dtype(given.dtype) != expected.dtype) {
    refuse(expected, "has dtype {}, but the program was captured for {}.\nConvert it, or capture it again.",
           to_string(given.dtype), to_string(to_dlpack(expected.dtype)));
  }
  Tensor tensor = from_dlpack(given, [&] { return fmt::format("argument '{}'", expected.name); });
  check_shape(expected, tensor.shape);
  return tensor;
}

void check_value(const Argument& argument, const Tensor& given) {
  if (!argument.fixed && argument.excluded.empty()) return;
  double value = 0;
  std::memcpy(&value, given.data, sizeof(value));
  if (std::ranges::count(argument.excluded, value) > 0) {
    fail(ErrorKind::Guard,
         "argument '{}' is {}, for which the program would compute something else.\nCapture it again for this value.",
         argument.name, value);
  }
  if (!argument.fixed || Scalar::of_float(DType::F64, value) == Scalar::of_float(DType::F64, *argument.fixed)) return;
  fail(ErrorKind::Guard, "argument '{}' is {}, but the program was captured for {}.\nCapture it again for this value.",
       argument.name, value, *argument.fixed);
}

// Strides for `shape` that the buffer is likely to accept: its own where they are constants, and else dense ones.
std::vector<int64_t> strides_like(const Buffer& buffer, const std::vector<int64_t>& shape) {
  std::vector<size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  std::ranges::stable_sort(inner_first, {}, [&](size_t dim) { return buffer.strides[dim].range().hi; });
  std::vector<int64_t> strides(shape.size());
  uint64_t next = 1;
  for (const size_t dim : inner_first) {
    strides[dim] = buffer.strides[dim].is_constant() ? buffer.strides[dim].value() : static_cast<int64_t>(next);
    next = std::max(next, static_cast<uint64_t>(strides[dim]) * std::max<int64_t>(shape[dim], 1));
  }
  return strides;
}

}  // namespace

Tensor layout_of(const Buffer& buffer, const runtime::Sizes& sizes) {
  Tensor tensor{buffer.dtype, std::vector<int64_t>(buffer.shape.size()), std::vector<int64_t>(buffer.strides.size())};
  std::ranges::transform(buffer.shape, tensor.shape.begin(), std::cref(sizes));
  std::ranges::transform(buffer.strides, tensor.strides.begin(), std::cref(sizes));
  return tensor;
}

void check_storage_offsets(std::span<const Argument> signature, std::span<const DLTensor> arguments) {
  for (size_t i = 0; i < std::min(signature.size(), arguments.size()); ++i) {
    const std::optional<int64_t>& elements = signature[i].storage_offset;
    const __int128 wanted = __int128{elements.value_or(0)} * (arguments[i].dtype.bits / 8);
    if (!elements || arguments[i].byte_offset == wanted) continue;
    fail(ErrorKind::Guard,
         "argument '{}' starts {} bytes into its memory, but the program was captured for {}, and calls as_strided "
         "with a storage offset.\nPass a tensor with that byte_offset, or capture it again.",
         signature[i].name, arguments[i].byte_offset, wanted);
  }
}

Arguments::Arguments(const runtime::Executable& executable, std::span<const Argument> signature,
                     std::span<const DLTensor> arguments)
    : plan_(executable.plan()), copies_(arguments.size()) {
  given_.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    check_device(i, arguments[i]);
    given_.push_back(checked(expected(i), arguments[i]));
    given_.back().gpu = is_on_gpu(plan_, expected(i)) ? arguments[i].device.device_id : -1;
  }
  bind_sizes(executable.binder());
  if (!plan_.written.empty()) check_overlap();
  for (size_t i = 0; i < arguments.size(); ++i) {
    check_value(signature[i], given_[i]);
    conform(i, signature[i].is_addressed);
  }
}

void Arguments::check_device(size_t position, const DLTensor& tensor) {
  const DLDevice& given = tensor.device;
  const Buffer& argument = expected(position);
  const int32_t type = device_type_of(tensor);
  const bool on_cpu = is_in_cpu_memory(tensor);
  const bool wants_gpu = is_on_gpu(plan_, argument);
  if (wants_gpu ? type != kDLCUDA : !on_cpu) {
    const std::string other = type == kDLCUDA ? "a cuda device" : fmt::format("a device of DLPack's type {}", type);
    refuse(argument, "is on {0}, but the program was captured for {1}.\nMove it to {1}.", on_cpu ? "the cpu" : other,
           wants_gpu ? "a cuda device" : "the cpu");
  }
  if (!wants_gpu) return;
  if (gpu_ && gpu_ != given.device_id)
    refuse(argument, "is on cuda:{}, but an earlier one on cuda:{}", given.device_id, *gpu_);
  gpu_ = given.device_id;
}

bool Arguments::is_written(size_t position) const {
  return std::ranges::count(plan_.written, plan_.inputs[position]) > 0;
}

void Arguments::bind_sizes(const runtime::Binder& binder) {
  const auto as_given = [&](size_t position) {
    const Tensor& tensor = given_.at(position);
    runtime::Given given{tensor.shape, tensor.strides};
    if (tensor.shape.empty() && tensor.dtype == DType::I64 && tensor.gpu < 0)
      std::memcpy(&given.number, tensor.data, sizeof(int64_t));
    return given;
  };
  try {
    sizes_ = binder.bind(plan_, as_given);
  } catch (const Error&) {  // If only strides are at fault, copies will do.
    std::vector<int64_t> strides;
    sizes_ = binder.bind(plan_, [&](size_t position) {
      runtime::Given given = as_given(position);
      given.strides = strides = strides_like(expected(position), given_[position].shape);
      return given;
    });
  }
}

void Arguments::check_overlap() const {
  std::vector<runtime::MemoryUse> uses;
  for (const Tensor& tensor : given_) {
    const bool written = is_written(uses.size());
    if (written && runtime::may_overlap_itself(tensor.shape, tensor.strides)) {
      refuse(expected(uses.size()), "is written by the program, but its elements overlap in memory.\nPass a copy.");
    }
    const Extent extent = extent_of(tensor).value();
    uses.push_back({tensor.data + extent.begin, extent.end - extent.begin, written});
  }
  if (const auto overlap = runtime::find_overlap(uses)) {
    refuse(expected(overlap->written), "is written by the program, but overlaps argument '{}' in memory.\nPass a copy.",
           expected(overlap->other).name);
  }
}

void Arguments::conform(size_t position, bool is_addressed) {
  const Tensor& given = given_[position];
  std::vector<int64_t> strides = layout_of(expected(position), sizes_).strides;
  if (lies_as(given, strides)) {
    if (given.gpu >= 0 || reinterpret_cast<intptr_t>(given.data) % byte_size(part_type(given.dtype)) == 0) return;
  } else if (is_addressed) {
    refuse(expected(position),
           "has strides {}, but the program was captured for {}, and depends on them, as with as_strided.\n"
           "Pass a tensor of that layout, or capture it again.",
           list(given.strides), list(strides));
  } else if (given.gpu >= 0) {
    refuse(expected(position), "has strides {}, but the program was captured for {}.\nCopy it into that layout.",
           list(given.strides), list(strides));
  } else if (runtime::may_overlap_itself(given.shape, strides)) {  // A copy would lose elements.
    refuse(expected(position),
           "has strides {}, but the program was captured for an expanded tensor, with {}.\n"
           "Capture it again with a contiguous one.",
           list(given.strides), list(strides));
  }
  copies_[position] = copy_of(given, std::move(strides));
}

Tensor Arguments::as_view_of_given(size_t position, const Tensor& view) const {
  if (!copies_[position].owner) return view;
  return view_of_original(view, copies_[position], given_[position]).value_or(view);
}

void Arguments::write_back() const {
  for (size_t i = 0; i < given_.size(); ++i) {
    if (copies_[i].owner && is_written(i)) copy_elements(copies_[i], given_[i]);
  }
}

}  // namespace spotweld::weld
