// What the threads of a parallel region run.
#pragma once

#include <atomic>

namespace spotweld::runtime {

// How many threads a team may have now. It is at least 1, and changes as other callers come and go.
using TeamSize = std::atomic<int>;

// The caller runs the body as thread 0, and must be able to do all the work alone: other threads may come late or
// never. No two run with the same number at once.
struct TeamBody {
  // True if there is nothing more for this thread to take. A thread whose number is no longer below `size` returns
  // false soon, and another may take its number later.
  bool (*run)(void* context, int thread, const TeamSize& size) = nullptr;
  // Called when `size` has fallen, to wake any thread that sleeps within `run`. It may be null.
  void (*shrunk)(void* context) = nullptr;
  int most_threads = 1;  // More would have nothing to do.
};

}  // namespace spotweld::runtime
