// Checks a call's arguments against a plan, and copies those that lie otherwise than its kernels expect.
#pragma once

#include <span>
#include <vector>

#include "runtime/executable.h"
#include "weld/tensor.h"

namespace spotweld::weld {

// A tensor of the buffer's type that has no memory yet.
Tensor layout_of(const Buffer& buffer, const runtime::Sizes& sizes);

class Arguments {
 public:
  // They are the first inputs of the plan. A number is a tensor without dimensions. Any mismatch is a Guard error.
  Arguments(const runtime::Executable& executable, std::span<const DLTensor> arguments);

  runtime::Sizes& sizes() { return sizes_; }
  const Tensor& given(size_t position) const { return given_[position]; }
  const Tensor& for_kernels(size_t position) const {
    return copies_[position].owner ? copies_[position] : given_[position];
  }
  // Passes on what kernels wrote to copies.
  void write_back() const;

 private:
  const Buffer& expected(size_t position) const { return plan_.buffers[plan_.inputs[position]]; }
  bool is_written(size_t position) const;
  void bind_sizes(const runtime::Binder& binder);
  void check_overlap(size_t written) const;
  void conform(size_t position);

  const Plan& plan_;
  runtime::Sizes sizes_;
  std::vector<Tensor> given_;
  std::vector<Tensor> copies_;
};

}  // namespace spotweld::weld
