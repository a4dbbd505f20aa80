// Shares a builtin's tasks among the host's threads, as if they were a kernel's.
#pragma once

#include <span>

#include "linalg/matrix.h"
#include "runtime/host.h"

namespace spotweld::runtime {

class HostThreads final : public linalg::Threads {
 public:
  // `scratch` has an entry for each thread that may be used.
  HostThreads(Host& host, std::span<std::byte* const> scratch) : host_(host), scratch_(scratch) {}

 private:
  void run(int64_t count, int64_t cycles, Function function, const void* context) override;

  Host& host_;
  std::span<std::byte* const> scratch_;
};

}  // namespace spotweld::runtime
