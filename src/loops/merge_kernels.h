// Makes one kernel of two, where that is legal and pays.
#pragma once

#include <string_view>
#include <variant>

#include "loops/program.h"

namespace spotweld::loops {

using Refusal = std::string_view;

// `second` may read what `first` writes, and then uses the value directly. Stores to the buffers in `internal`, which
// nothing else reads, are dropped.
std::variant<Kernel, Refusal> merge_kernels(const Kernel& first, const Kernel& second,
                                            const std::vector<Buffer>& buffers, const std::vector<int>& internal);

}  // namespace spotweld::loops
