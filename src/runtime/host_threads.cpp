#include "runtime/host_threads.h"

#include <array>
#include <new>

#include "runtime/team.h"

namespace spotweld::runtime {

void HostThreads::run(int64_t count, int64_t cycles, Function function, const void* context) {
  const auto task = [&](int64_t k) { function(context, k); };
  const KernelFunction kernel = [](void* const* buffers, int64_t begin, int64_t end, void*, const void* const*,
                                   int64_t) {
    try {
      for (int64_t k = begin; k < end; ++k) (*static_cast<decltype(&task)>(buffers[0]))(k);
    } catch (const std::bad_alloc&) {
      return 1;
    }
    return 0;
  };
  const std::array jobs{Job{kernel, count, cycles}};
  const std::array arguments{const_cast<void*>(static_cast<const void*>(&task))};
  if (run_batch({jobs, arguments, scratch_, {}}, host_)) throw std::bad_alloc();
}

}  // namespace spotweld::runtime
