// Checks a call's arguments against a plan, and copies those that lie otherwise than its kernels expect.
#pragma once

#include <span>
#include <vector>

#include "runtime/executable.h"
#include "weld/contents.h"
#include "weld/tensor.h"

namespace spotweld::weld {

// A tensor of the buffer's type that has no memory yet.
Tensor layout_of(const Buffer& buffer, const runtime::Sizes& sizes);

inline bool is_on_gpu(const Plan& plan, const Buffer& buffer) {
  return plan.architecture != 0 && !is_in_host_memory(buffer);
}

// For callers whose storage offset is DLPack's `byte_offset`. Python checks its own, which DLPack does not pass on.
void check_storage_offsets(std::span<const Argument> signature, std::span<const DLTensor> arguments);

class Arguments {
 public:
  // They are the first inputs of the plan. A number is a tensor without dimensions. Any mismatch is a Guard error.
  Arguments(const runtime::Executable& executable, std::span<const Argument> signature,
            std::span<const DLTensor> arguments);

  runtime::Sizes& sizes() { return sizes_; }
  const Tensor& given(size_t position) const { return given_[position]; }
  const Tensor& for_kernels(size_t position) const {
    return copies_[position].owner ? copies_[position] : given_[position];
  }
  std::optional<int> gpu() const { return gpu_; }  // The one that they lie on, if any.
  // A view of `for_kernels(position)` as one of the argument itself, wherever strides can express that.
  Tensor as_view_of_given(size_t position, const Tensor& view) const;
  // Passes on what kernels wrote to copies.
  void write_back() const;

 private:
  const Buffer& expected(size_t position) const { return plan_.buffers[plan_.inputs[position]]; }
  bool is_written(size_t position) const;
  void check_device(size_t position, const DLTensor& tensor);
  void bind_sizes(const runtime::Binder& binder);
  void check_overlap() const;
  void conform(size_t position, bool is_addressed);

  const Plan& plan_;
  std::optional<int> gpu_;
  runtime::Sizes sizes_;
  std::vector<Tensor> given_;
  std::vector<Tensor> copies_;
};

}  // namespace spotweld::weld
