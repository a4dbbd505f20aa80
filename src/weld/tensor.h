// Tensors for programs that run without a framework.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/dtype.h"

namespace spotweld::weld {

struct Tensor {
  DType dtype = DType::F32;
  std::vector<int64_t> shape = {};
  std::vector<int64_t> strides = {};  // In elements, and of any sign.
  std::byte* data = nullptr;          // The first element.
  std::shared_ptr<void> owner = {};   // Null if the memory is borrowed.
  int gpu = -1;                       // The device whose memory it is, if not the CPU.

  bool empty() const;
};

// The bytes that a tensor's elements lie within, counted from `data`.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
};
// None if it does not fit in 64 bits.
std::optional<Extent> extent_of(const Tensor& tensor);

std::vector<int64_t> row_major(const std::vector<int64_t>& shape);
// The bytes that a new tensor of this layout takes. No stride may be negative.
int64_t bytes_to_allocate(const Tensor& layout);
// Uninitialised. No stride may be negative. Throws AllocationError.
Tensor allocate_tensor(DType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides);
// The system gives each page memory when it is first written. `purpose` is for an AllocationError.
Tensor untouched_zeros(Tensor layout, const std::string& purpose);
// A view of `length` elements along `dim`, from `start` on.
Tensor narrow(Tensor tensor, size_t dim, int64_t start, int64_t length);
void fill_with_zeros(const Tensor& tensor);
// Both have one dtype and shape. Neither need be aligned.
void copy_elements(const Tensor& from, const Tensor& to);
Tensor copy_of(const Tensor& tensor, std::vector<int64_t> strides);

// Whether `strides` give the same addresses as the tensor's own.
bool lies_as(const Tensor& tensor, const std::vector<int64_t>& strides);

DLDataType to_dlpack(DType dtype);
std::optional<DType> find_dtype(DLDataType type);
std::string to_string(DLDataType type);  // As NumPy and PyTorch name it: "float32".
// Valid while the tensor lives and stays as it is.
DLTensor to_dlpack(const Tensor& tensor);
// It borrows the memory. The dtype must be known. A malformed tensor is a Guard error about `subject`.
Tensor from_dlpack(const DLTensor& given, const std::function<std::string()>& subject);
int32_t device_type_of(const DLTensor& tensor);  // A newer DLPack has devices that this one's enumeration cannot hold.
bool is_in_cpu_memory(const DLTensor& tensor);

}  // namespace spotweld::weld
