#include "weld/state.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "runtime/gpu/device.h"
#include "weld/sections.h"

namespace spotweld::weld {
namespace {

constexpr int64_t kSmallPageBytes = 4096;
constexpr int64_t kMinMappedStateBytes = 4 * kSmallPageBytes;  // Less would waste much of its last page.

}  // namespace

// Zeros, in the saved layout.
Tensor State::allocate(size_t position) const {
  const SavedTensor& saved = saved_[position];
  const int64_t bytes = bytes_to_allocate(saved.tensor());
  if (bytes >= kMinMappedStateBytes)
    return untouched_zeros(saved.tensor(), fmt::format("the state '{}'", saved.name()));
  Tensor tensor = allocate_tensor(saved.dtype, saved.shape, saved.strides);
  std::memset(tensor.data, 0, bytes);
  return tensor;
}

// `source` has the saved layout, or is null for zeros. Pages of zeros are left untouched.
Tensor State::copy_from(size_t position, const std::byte* source) const {
  Tensor copy = allocate(position);
  const int64_t bytes = source != nullptr ? bytes_to_allocate(copy) : 0;
  for (int64_t at = 0; at < bytes; at += kSmallPageBytes) {
    const Bytes page(source + at, std::min(kSmallPageBytes, bytes - at));
    if (!is_all_zero(page)) std::memcpy(copy.data + at, page.data(), page.size());
  }
  return copy;
}

void State::check_whole(size_t position) const {
  if (!slots_[position].is_torn) return;
  fail(ErrorKind::Guard,
       "the state '{}' was partly written by a call that failed.\nReset the session, or set that state.",
       saved_[position].name());
}

Tensor State::get(size_t position) const {
  check_whole(position);
  const Tensor& tensor = slots_[position].tensor;
  const Bytes saved = saved_[position].bytes;
  if (!tensor.owner) return copy_from(position, saved.empty() ? nullptr : saved.data());
  if (tensor.gpu < 0) return copy_from(position, tensor.data);
  Tensor copy = allocate(position);
  if (copy.empty()) return copy;
  const gpu::Device::Scope scope(gpu::Device::at(tensor.gpu));
  gpu::check(gpu::driver().cuMemcpyDtoHAsync_v2(copy.data, tensor.data, bytes_to_allocate(copy), stream_),
             "copying the state");
  gpu::check(gpu::driver().cuStreamSynchronize(stream_), "copying the state");
  return copy;
}

State State::copy() const {
  State copy(saved_);
  for (size_t position = 0; position < slots_.size(); ++position) {
    if (!is_as_saved(position)) copy.set(position, get(position));
  }
  return copy;
}

Tensor State::conform(size_t position, const DLTensor& value) const {
  const SavedTensor& saved = saved_[position];
  const std::string subject = fmt::format("the new value of the state '{}'", saved.name());
  if (!is_in_cpu_memory(value)) fail(ErrorKind::Guard, "{} is not in the CPU's memory", subject);
  if (find_dtype(value.dtype) != saved.dtype) {
    fail(ErrorKind::Guard, "{} has dtype {}, but must have {}", subject, to_string(value.dtype),
         traits_of(saved.dtype).torch_name);
  }
  const Tensor given = from_dlpack(value, [&] { return subject; });
  if (given.shape != saved.shape) {
    fail(ErrorKind::Guard, "{} has shape [{}], but must have [{}]", subject, fmt::join(given.shape, ", "),
         fmt::join(saved.shape, ", "));
  }
  if (lies_as(given, saved.strides)) return copy_from(position, given.data);
  Tensor copy = allocate(position);
  copy_elements(given, copy);
  return copy;
}

State::Transaction::Transaction(State& state, const LoadedVariant& variant, const Caller& caller, Call& call)
    : state_(state), variant_(variant) {
  for (const auto& [buffer, position, is_written] : variant.state()) {
    state.check_whole(position);
    Tensor& tensor = state.slots_[position].tensor;
    const Bytes saved = state.saved_[position].bytes;
    const bool wants_gpu = is_on_gpu(variant.plan(), variant.plan().buffers[buffer]);
    if (!tensor.owner && !is_written && !wants_gpu && !saved.empty()) {
      call.lend(buffer, saved.data());
      continue;
    }
    if (!tensor.owner) as_saved_.push_back(position);
    if (!tensor.owner || (tensor.gpu >= 0 && !wants_gpu)) tensor = state.get(position);
    if (tensor.gpu < 0 && wants_gpu) {
      tensor = copy_to_gpu(tensor, caller, call.gpu());
      state.stream_ = call.gpu().stream;
    }
    call.lend(buffer, tensor.data);
  }
  state.stream_ = call.gpu().stream;
  for (const LoadedVariant::Binding& binding : variant.backed_up()) {
    const Tensor& tensor = state.slots_[binding.position].tensor;
    backups_.emplace_back(binding.position, call.copy_to_device(tensor));
  }
}

void State::Transaction::roll_back(std::span<const step::Launch> begun) noexcept {
  for (const auto& [buffer, position, is_written] : variant_.state()) {
    if (!is_written || !variant_.may_write(begun, buffer)) continue;
    Slot& slot = state_.slots_[position];
    const auto backup = std::ranges::find(backups_, position, [](const auto& pair) { return pair.first; });
    if (backup != backups_.end()) {
      slot.tensor = std::move(backup->second);
    } else {
      slot = {.is_torn = std::ranges::count(as_saved_, position) == 0};
    }
  }
}

}  // namespace spotweld::weld
