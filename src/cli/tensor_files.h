// Tensors in NumPy's .npy format and in safetensors. Malformed bytes are Value errors.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "weld/tensor.h"

namespace spotweld::cli {

struct NamedTensor {
  std::string name;
  weld::Tensor tensor;
};

weld::Tensor parse_npy(std::span<const std::byte> file);
std::string to_npy(const weld::Tensor& tensor);  // The format has no bfloat16, so that is a Value error.

std::vector<NamedTensor> parse_safetensors(std::span<const std::byte> file);
std::string to_safetensors(std::span<const NamedTensor> tensors);

// What the two formats share. The tensor has memory of its own, and `bytes` must be exactly its elements.
weld::Tensor read_dense(DType dtype, const std::vector<int64_t>& shape, bool column_major,
                        std::span<const std::byte> bytes);
void append_row_major(const weld::Tensor& tensor, std::string& bytes);

}  // namespace spotweld::cli
