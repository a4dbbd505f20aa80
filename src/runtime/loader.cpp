#include "runtime/loader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "runtime/builtins.h"
#include "support/file.h"

namespace spotweld::runtime {
namespace {

// perf looks for this path, whatever TMPDIR says. Names are a courtesy, so no trouble here is an error.
void name_for_perf(std::span<const CompiledKernel> kernels, std::span<const KernelFunction> functions) {
  const char* wanted = std::getenv("SPOTWELD_PERF_MAP");
  if (wanted == nullptr || std::string_view(wanted) != "1") return;
  std::string lines;
  for (size_t k = 0; k < kernels.size(); ++k) {
    if (kernels[k].builtin) continue;
    std::string name = kernels[k].name;
    std::ranges::replace_if(name, [](unsigned char byte) { return byte < ' '; }, '_');
    const auto start = reinterpret_cast<uintptr_t>(functions[k]) - kernels[k].code.entry;
    lines += fmt::format("{:x} {:x} spotweld::{}\n", start, kernels[k].code.bytes.size(), name);
  }
  const std::string path = fmt::format("/tmp/perf-{}.map", getpid());
  const Descriptor map(open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600));
  struct stat status{};
  if (!map || fstat(map.get(), &status) != 0 || status.st_uid != geteuid()) return;
  [[maybe_unused]] const ssize_t written = write(map.get(), lines.data(), lines.size());
}

}  // namespace

LoadedCode load(std::span<const CompiledKernel> kernels) {
  const auto room_for = [](const CompiledKernel& kernel) {
    return round_up(std::ssize(kernel.code.bytes), kBufferAlignment);
  };
  int64_t bytes = 0;
  for (const CompiledKernel& kernel : kernels) bytes += room_for(kernel);

  LoadedCode code{.memory = Mapping(bytes)};
  std::byte* next = code.memory.data();
  for (const CompiledKernel& kernel : kernels) {
    if (kernel.builtin) {
      check_builtin(kernel);
      code.functions.push_back(nullptr);
      continue;
    }
    std::memcpy(next, kernel.code.bytes.data(), kernel.code.bytes.size());
    code.functions.push_back(reinterpret_cast<KernelFunction>(next + kernel.code.entry));
    next += room_for(kernel);
  }
  code.memory.make_executable();
  name_for_perf(kernels, code.functions);
  return code;
}

}  // namespace spotweld::runtime
