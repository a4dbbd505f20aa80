// A launch of a CPU plan that runs one of the runtime's own functions, which has the kernel's name, in place of code.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/gpu.h"

namespace spotweld {

struct BuiltinCall {
  std::vector<int64_t> options;
  std::vector<gpu::Operand> operands;  // One for each of the launch's buffers. The results come last.
  bool operator==(const BuiltinCall&) const = default;
};

}  // namespace spotweld
