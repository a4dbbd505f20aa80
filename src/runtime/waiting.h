// How one thread waits for another: it spins, then yields its core, and then sleeps.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <thread>

namespace spotweld::runtime {

// Bytes between variables that different threads write: two cache lines, because the hardware fetches them in pairs.
constexpr size_t kIsolation = 128;
// Threads that share a counter or an EventCount. A line can pass among that many in the time of the smallest task, and
// they often share a cache.
constexpr int kGroupSize = 8;
// Pauses, of up to 140 cycles each, after which a waiting thread assumes that the one it waits for needs its core.
constexpr int kSpinsBeforeYield = 2'000;

// Tells the processor that this thread only waits for another.
inline void spin() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on cores that run one thread.
#endif
}

// False if `ready` is still false after that many pauses.
template <class Ready>
bool spin_until(const Ready& ready, int pauses) {
  for (; !ready(); spin()) {
    if (pauses-- == 0) return false;
  }
  return true;
}

// Spins, and then yields for at most `patience`. False if `ready` is still false.
template <class Ready>
bool poll_until(const Ready& ready, std::chrono::microseconds patience) {
  if (spin_until(ready, kSpinsBeforeYield)) return true;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (; !ready(); std::this_thread::yield()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
  }
  return true;
}

// Lets threads sleep until a condition on other atomic variables holds. The condition must read them with sequentially
// consistent loads. Its writer calls `notify` after a store or a fence of that order.
class EventCount {
 public:
  template <class Ready>
  void sleep_until(const Ready& ready) {
    ++sleepers_;
    for (uint32_t epoch = pass_on(); !ready(); epoch = pass_on()) epoch_.wait(epoch);
    --sleepers_;
  }

  template <class Ready>
  void wait_until(const Ready& ready, std::chrono::microseconds patience) {
    if (!poll_until(ready, patience)) sleep_until(ready);
  }

  // Wakes one sleeper, which wakes the rest. So the caller gets back to work, and groups wake side by side.
  void notify() {
    if (sleepers_ != 0 && epoch_.fetch_or(1) % 2 == 0) epoch_.notify_one();
  }

 private:
  // Returns an even epoch. Nobody sleeps on an odd one, so a newcomer cannot swallow the wake-up meant for the others.
  uint32_t pass_on() {
    uint32_t epoch = epoch_;
    while (epoch % 2 != 0) {
      if (!epoch_.compare_exchange_weak(epoch, epoch + 1)) continue;
      epoch_.notify_all();
      ++epoch;
    }
    return epoch;
  }

  std::atomic<uint32_t> epoch_ = 0;  // Odd from a notification until a sleeper passes it on.
  std::atomic<uint32_t> sleepers_ = 0;
};

}  // namespace spotweld::runtime
