#include "support/share_out.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace spotweld {
namespace {

constexpr size_t kBytesPerSharingThread = 8 << 20;  // Reading them takes about ten times as long as starting a thread.
constexpr size_t kMaxSharingThreads = 8;            // More would only wait for the memory.

}  // namespace

void share_out(size_t count, size_t bytes, size_t most_threads, const std::function<void(size_t)>& work) {
  const size_t threads = std::min({bytes / kBytesPerSharingThread, count, most_threads, kMaxSharingThreads});
  std::atomic<size_t> next = 0;
  const auto take_turns = [&] {
    for (size_t k = next++; k < count; k = next++) work(k);
  };
  std::vector<std::jthread> others;
  try {
    while (others.size() + 1 < threads) others.emplace_back(take_turns);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that there are will do
  }
  take_turns();
}

}  // namespace spotweld
