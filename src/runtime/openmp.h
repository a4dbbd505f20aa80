// Borrows the threads of an OpenMP library that the process has already loaded. A pool of our own would spin against
// it.
#pragma once

#include <optional>

namespace spotweld::runtime {

struct OpenMp {
  // The OpenMP library that the loaded library `client` uses, be it GNU's, LLVM's or Intel's. It loads nothing.
  static std::optional<OpenMp> used_by(const char* client);

  // Calls `body(thread, size)` on each thread of a team, which may be smaller than asked for.
  template <class Body>
  void fork_join(int threads, const Body& body) const {
    auto run = [&] { body(thread_number(), team_size()); };
    parallel([](void* shared) { (*static_cast<decltype(run)*>(shared))(); }, &run, threads, 0);
  }

  // As with OMP_PROC_BIND. A thread that the caller starts would then inherit its single processor.
  bool binds_threads() const { return binding != nullptr && binding() != 0; }

  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
  int (*team_size)() = nullptr;
  int (*binding)() = nullptr;
};

}  // namespace spotweld::runtime
