#include "cli/tensor_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "index/shape.h"
#include "support/error.h"

namespace spotweld::cli {

weld::Tensor read_dense(DType dtype, const std::vector<int64_t>& shape, bool column_major,
                        std::span<const std::byte> bytes) {
  if (shape.size() > kMaxRank) fail(ErrorKind::Value, "a tensor has more than {} dimensions", kMaxRank);
  int64_t needed = byte_size(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(needed, std::max<int64_t>(size, 1), &needed)) {
      fail(ErrorKind::Value, "the shape [{}] is impossible", fmt::join(shape, ", "));
    }
  }
  if (std::ranges::count(shape, 0) > 0) needed = 0;
  if (needed != std::ssize(bytes)) {
    fail(ErrorKind::Value, "the shape [{}] needs {} bytes, but there are {}", fmt::join(shape, ", "), needed,
         bytes.size());
  }
  if (dtype == DType::Bool && std::ranges::any_of(bytes, [](std::byte byte) { return byte > std::byte{1}; })) {
    fail(ErrorKind::Value, "a bool is neither 0 nor 1");
  }
  std::vector<int64_t> strides = weld::row_major(column_major ? std::vector(shape.rbegin(), shape.rend()) : shape);
  if (column_major) std::ranges::reverse(strides);
  weld::Tensor tensor = weld::allocate_tensor(dtype, shape, std::move(strides));
  if (needed > 0) std::memcpy(tensor.data, bytes.data(), needed);
  return tensor;
}

void append_row_major(const weld::Tensor& tensor, std::string& bytes) {
  weld::Tensor dense{tensor.dtype, tensor.shape, weld::row_major(tensor.shape)};
  const size_t start = bytes.size();
  bytes.resize(start + weld::extent_of(dense).value().end);
  dense.data = reinterpret_cast<std::byte*>(bytes.data() + start);
  weld::copy_elements(tensor, dense);
}

}  // namespace spotweld::cli
