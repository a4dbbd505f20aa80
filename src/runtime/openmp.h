// Borrows the threads of an OpenMP library that the process has already loaded. A pool of our own would spin against
// it.
#pragma once

#include <optional>

#include "runtime/host.h"

namespace spotweld::runtime {

class OpenMp {
 public:
  // The OpenMP library that the loaded library `client` uses, be it GNU's, LLVM's or Intel's. It loads nothing.
  static std::optional<OpenMp> used_by(const char* client);

  void fork_join(int threads, TeamBody body, void* context) const;

 private:
  void (*parallel_)(void (*body)(void*), void* context, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number_)() = nullptr;
  int (*team_size_)() = nullptr;
};

}  // namespace spotweld::runtime
