// Compiles a Function and runs it in this process, for the tests of the code generator.
#pragma once

#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <vector>

#include "cpu/vec.h"

namespace spotweld::cpu {

// The targets that this machine can run.
inline std::vector<Target> runnable_targets() {
  std::vector<Target> targets = {host_target("avx2")};
  if (host_target().isa == Isa::Avx512) targets.push_back(host_target());
  return targets;
}

// Zeroed memory that ends where an inaccessible page begins.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t bytes) : readable_((bytes + kPage - 1) / kPage * kPage), bytes_(bytes) {
    void* pages = mmap(nullptr, readable_ + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ensure(pages != MAP_FAILED, "the system gives memory");
    pages_ = static_cast<char*>(pages);
    protect(PROT_READ | PROT_WRITE);
  }
  ~GuardedMemory() { munmap(pages_, readable_ + kPage); }
  GuardedMemory(const GuardedMemory&) = delete;
  GuardedMemory& operator=(const GuardedMemory&) = delete;

  char* data() const { return pages_ + readable_ - bytes_; }
  void protect(int access) const { ensure(mprotect(pages_, readable_, access) == 0, "pages can be protected"); }

 private:
  static constexpr size_t kPage = 4096;
  char* pages_ = nullptr;
  size_t readable_;
  size_t bytes_;
};

class Executable {
 public:
  Executable(const Target& target, const std::function<void(Function&)>& build, Function::Listing* listing = nullptr)
      : image_(compiled(target, build, listing)),
        memory_((image_.bytes.size() + kBufferAlignment - 1) / kBufferAlignment * kBufferAlignment) {
    std::memcpy(memory_.data(), image_.bytes.data(), image_.bytes.size());
    memory_.protect(PROT_READ | PROT_EXEC);
  }

  int32_t operator()(const std::vector<void*>& buffers, int64_t tasks = 1, void* scratch = nullptr) const {
#define SPOTWELD_UNARY(name) reinterpret_cast<const void*>(static_cast<double (*)(double)>(std::name)),
#define SPOTWELD_BINARY(name) reinterpret_cast<const void*>(static_cast<double (*)(double, double)>(std::name)),
    static const std::vector<const void*> routines = {
        nullptr, nullptr, nullptr, SPOTWELD_UNARY_ROUTINES(SPOTWELD_UNARY) SPOTWELD_BINARY_ROUTINES(SPOTWELD_BINARY)};
#undef SPOTWELD_UNARY
#undef SPOTWELD_BINARY
    const auto kernel = reinterpret_cast<KernelFunction>(memory_.data() + image_.entry);
    return kernel(buffers.data(), 0, tasks, scratch, routines.data(), 0);
  }

 private:
  static CodeImage compiled(const Target& target, const std::function<void(Function&)>& build,
                            Function::Listing* listing) {
    Function function(target);
    build(function);
    function.finish();
    return function.compile(listing);
  }

  CodeImage image_;
  GuardedMemory memory_;
};

}  // namespace spotweld::cpu
