#include "driver/memory.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace spotweld {

// Largest first, each at the lowest offset that is free for its whole life. Low offsets are reused most, which also
// keeps them in the cache.
ArenaLayout plan_memory(std::span<const Lifetime> buffers) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t k) { return std::pair(-buffers[k].bytes, k); });
  int steps = 0;
  for (const Lifetime& buffer : buffers) steps = std::max(steps, buffer.last + 1);

  ArenaLayout layout{std::vector<int64_t>(buffers.size())};
  std::vector<std::vector<size_t>> alive(steps);     // The placed buffers at each step...
  std::vector<std::vector<size_t>> starting(steps);  // ...and those that begin there.
  for (const size_t k : order) {
    const Lifetime& buffer = buffers[k];
    std::vector<size_t> rivals = alive[buffer.first];
    for (int step = buffer.first + 1; step <= buffer.last; ++step) {
      rivals.insert(rivals.end(), starting[step].begin(), starting[step].end());
    }
    std::ranges::sort(rivals, {}, [&](size_t rival) { return layout.offsets[rival]; });
    int64_t offset = 0;
    for (const size_t rival : rivals) {
      if (offset + buffer.bytes <= layout.offsets[rival]) break;
      offset = std::max(offset, layout.offsets[rival] + buffers[rival].bytes);
    }
    layout.offsets[k] = offset;
    layout.bytes = std::max(layout.bytes, offset + buffer.bytes);
    starting[buffer.first].push_back(k);
    for (int step = buffer.first; step <= buffer.last; ++step) alive[step].push_back(k);
  }
  return layout;
}

}  // namespace spotweld
