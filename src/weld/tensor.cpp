#include "weld/tensor.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <new>

#include "index/shape.h"
#include "plan/abi.h"
#include "support/error.h"
#include "support/memory.h"

namespace spotweld::weld {
namespace {

constexpr uint8_t kDLPackBool = 6;  // Headers before DLPack 0.8 have no name for it.

template <size_t Bytes>
void copy_row(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, Bytes);
}

void copy_from(size_t dim, const Tensor& source, const std::byte* from, const Tensor& target, std::byte* to) {
  const int64_t bytes = byte_size(source.dtype);
  if (dim == source.shape.size()) return copy_row<1>(from, 1, to, 1, bytes);
  const int64_t count = source.shape[dim];
  const int64_t from_step = count > 1 ? source.strides[dim] * bytes : 0;
  const int64_t to_step = count > 1 ? target.strides[dim] * bytes : 0;
  if (dim + 1 < source.shape.size()) {
    for (int64_t i = 0; i < count; ++i) copy_from(dim + 1, source, from + i * from_step, target, to + i * to_step);
    return;
  }
  if (from_step == bytes && to_step == bytes) return void(std::memcpy(to, from, count * bytes));
  switch (bytes) {
    case 1: return copy_row<1>(from, from_step, to, to_step, count);
    case 2: return copy_row<2>(from, from_step, to, to_step, count);
    case 4: return copy_row<4>(from, from_step, to, to_step, count);
    case 8: return copy_row<8>(from, from_step, to, to_step, count);
    default: return copy_row<16>(from, from_step, to, to_step, count);
  }
}

std::string describe_type(const Tensor& tensor) {
  return fmt::format("a tensor of {} with shape [{}]", to_string(to_dlpack(tensor.dtype)),
                     fmt::join(tensor.shape, ", "));
}

}  // namespace

bool Tensor::empty() const { return std::ranges::count(shape, 0) > 0; }

std::optional<Extent> extent_of(const Tensor& tensor) {
  if (tensor.empty()) return Extent{};
  const int64_t bytes = byte_size(tensor.dtype);
  Extent extent{0, bytes};
  for (size_t dim = 0; dim < tensor.shape.size(); ++dim) {
    int64_t reach = 0;
    int64_t& side = tensor.strides[dim] < 0 ? extent.begin : extent.end;
    if (tensor.shape[dim] < 0 || __builtin_mul_overflow(tensor.shape[dim] - 1, tensor.strides[dim], &reach) ||
        __builtin_mul_overflow(reach, bytes, &reach) || __builtin_add_overflow(side, reach, &side)) {
      return std::nullopt;
    }
  }
  return extent;
}

std::vector<int64_t> row_major(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size());
  uint64_t stride = 1;  // It may wrap, where extent_of refuses the tensor or finds it empty.
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

int64_t bytes_to_allocate(const Tensor& layout) {
  const std::optional<Extent> extent = extent_of(layout);
  if (!extent) fail(ErrorKind::Runtime, "the size of {} overflows 64 bits", describe_type(layout));
  ensure(extent->begin == 0, "a new tensor has no negative stride");
  return extent->end;
}

Tensor allocate_tensor(DType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides) {
  Tensor tensor{dtype, std::move(shape), std::move(strides)};
  const int64_t bytes = bytes_to_allocate(tensor);
  constexpr std::align_val_t kAlignment{kBufferAlignment};
  tensor.data = static_cast<std::byte*>(operator new(bytes, kAlignment, std::nothrow));
  if (tensor.data == nullptr) throw AllocationError(bytes, describe_type(tensor));
  tensor.owner.reset(tensor.data, [](void* memory) { operator delete(memory, kAlignment); });
  return tensor;
}

Tensor untouched_zeros(Tensor layout, const std::string& purpose) {
  const int64_t bytes = bytes_to_allocate(layout);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw AllocationError(bytes, purpose);
  // A cache fills from the start of each head, so huge pages would take nearly all its memory for the first token.
  madvise(start, bytes, MADV_NOHUGEPAGE);
  layout.data = static_cast<std::byte*>(start);
  layout.owner.reset(start, [bytes](void* mapped) { munmap(mapped, bytes); });
  return layout;
}

Tensor narrow(Tensor tensor, size_t dim, int64_t start, int64_t length) {
  tensor.data += start * tensor.strides[dim] * byte_size(tensor.dtype);
  tensor.shape[dim] = length;
  return tensor;
}

void fill_with_zeros(const Tensor& tensor) {
  std::array<std::byte, sizeof(int64_t)> zero{};
  copy_elements({tensor.dtype, tensor.shape, std::vector<int64_t>(tensor.shape.size()), zero.data()}, tensor);
}

void copy_elements(const Tensor& from, const Tensor& to) {
  if (!from.empty()) copy_from(0, from, from.data, to, to.data);
}

Tensor copy_of(const Tensor& tensor, std::vector<int64_t> strides) {
  Tensor copy = allocate_tensor(tensor.dtype, tensor.shape, std::move(strides));
  if (copy.strides != tensor.strides) {
    copy_elements(tensor, copy);
  } else if (!copy.empty()) {
    std::memcpy(copy.data, tensor.data, bytes_to_allocate(copy));
  }
  return copy;
}

bool lies_as(const Tensor& tensor, const std::vector<int64_t>& strides) {
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (tensor.shape[dim] != 1 && tensor.strides[dim] != strides[dim]) return tensor.empty();
  }
  return true;
}

DLDataType to_dlpack(DType dtype) {
  uint8_t code = is_signed(dtype) ? kDLInt : kDLUInt;
  if (is_float(dtype)) code = dtype == DType::BF16 ? kDLBfloat : kDLFloat;
  if (is_complex(dtype)) code = kDLComplex;
  return {dtype == DType::Bool ? kDLPackBool : code, static_cast<uint8_t>(8 * byte_size(dtype)), 1};
}

std::optional<DType> find_dtype(DLDataType type) {
  for (const DTypeTraits& row : kDTypes) {
    const DLDataType ours = to_dlpack(row.dtype);
    if (ours.code == type.code && ours.bits == type.bits && type.lanes == 1) return row.dtype;
  }
  return std::nullopt;
}

std::string to_string(DLDataType type) {
  if (find_dtype(type) == DType::Bool) return "bool";
  constexpr std::array kNames{"int", "uint", "float", "handle", "bfloat", "complex"};
  if (type.code < kNames.size() && type.lanes == 1) return fmt::format("{}{}", kNames[type.code], type.bits);
  return fmt::format("(DLPack code {}, {} bits, {} lanes)", type.code, type.bits, type.lanes);
}

DLTensor to_dlpack(const Tensor& tensor) {
  return {.data = tensor.data,
          .device = tensor.gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, tensor.gpu},
          .ndim = static_cast<int>(tensor.shape.size()),
          .dtype = to_dlpack(tensor.dtype),
          .shape = const_cast<int64_t*>(tensor.shape.data()),
          .strides = const_cast<int64_t*>(tensor.strides.data())};
}

Tensor from_dlpack(const DLTensor& given, const std::function<std::string()>& subject) {
  const auto refuse = [&](const std::string& complaint) { fail(ErrorKind::Guard, "{} {}", subject(), complaint); };
  if (given.ndim < 0 || std::cmp_greater(given.ndim, kMaxRank)) refuse(fmt::format("has {} dimensions", given.ndim));
  if (given.ndim > 0 && given.shape == nullptr) refuse("has dimensions, but its shape is a null pointer");
  Tensor tensor{find_dtype(given.dtype).value(), {given.shape, given.shape + given.ndim}};
  tensor.strides =
      given.strides != nullptr ? std::vector(given.strides, given.strides + given.ndim) : row_major(tensor.shape);
  if (!extent_of(tensor)) {
    refuse(fmt::format("has shape [{}] and strides [{}], which no memory holds", fmt::join(tensor.shape, ", "),
                       fmt::join(tensor.strides, ", ")));
  }
  if (tensor.empty()) return tensor;
  if (given.data == nullptr) refuse("has elements, but its data is a null pointer");
  tensor.data = static_cast<std::byte*>(given.data) + given.byte_offset;
  return tensor;
}

int32_t device_type_of(const DLTensor& tensor) {
  int32_t type = 0;
  std::memcpy(&type, &tensor.device.device_type, sizeof(type));
  return type;
}

bool is_in_cpu_memory(const DLTensor& tensor) {
  return device_type_of(tensor) == kDLCPU || device_type_of(tensor) == kDLCUDAHost;
}

}  // namespace spotweld::weld
