#include "runtime/loader.h"

#include <cstring>

namespace spotweld::runtime {

LoadedCode load(std::span<const CompiledKernel> kernels) {
  const auto room_for = [](const CompiledKernel& kernel) {
    return round_up(std::ssize(kernel.code.bytes), kBufferAlignment);
  };
  int64_t bytes = 0;
  for (const CompiledKernel& kernel : kernels) bytes += room_for(kernel);

  LoadedCode code{.memory = Mapping(bytes)};
  std::byte* next = code.memory.data();
  for (const CompiledKernel& kernel : kernels) {
    std::memcpy(next, kernel.code.bytes.data(), kernel.code.bytes.size());
    code.functions.push_back(reinterpret_cast<KernelFunction>(next + kernel.code.entry));
    next += room_for(kernel);
  }
  code.memory.make_executable();
  return code;
}

}  // namespace spotweld::runtime
