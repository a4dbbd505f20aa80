#include "runtime/threads.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "plan/abi.h"
#include "runtime/spin.h"
#include "support/cgroup.h"

namespace spotweld::runtime {
namespace {

// How long a thread spins before it sleeps: several times what waking it costs, so that calls in a row never pay that.
constexpr std::chrono::microseconds kSpinTime(200);

void await(const std::atomic<uint32_t>& counter, uint32_t wanted) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (uint32_t seen = 0; (seen = counter.load(std::memory_order_acquire)) != wanted;) {
    if (std::chrono::steady_clock::now() < deadline) {
      spin();
    } else {
      counter.wait(seen, std::memory_order_relaxed);
    }
  }
}

uint32_t advance(std::atomic<uint32_t>& counter) {
  const uint32_t value = counter.fetch_add(1) + 1;
  counter.notify_one();
  return value;
}

class Pool {
 public:
  void fork_join(int threads, TeamBody body, void* context) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return body(context, 0, 1);
    while (std::ssize(workers_) + 1 < threads && add_worker()) {
    }
    const int size = std::min(threads, static_cast<int>(workers_.size()) + 1);
    work_ = {body, context, size};
    for (int i = 0; i + 1 < size; ++i) advance(workers_[i].given);
    body(context, 0, size);
    for (int i = 0; i + 1 < size; ++i) await(workers_[i].done, workers_[i].given);
  }

 private:
  struct alignas(2 * kBufferAlignment) Worker {
    std::atomic<uint32_t> given = 0;
    std::atomic<uint32_t> done = 0;
  };

  bool add_worker() {
    Worker& worker = workers_.emplace_back();
    try {
      std::thread([this, &worker, number = static_cast<int>(workers_.size())] { serve(worker, number); }).detach();
      return true;
    } catch (const std::system_error&) {  // A smaller team gives the same results.
      workers_.pop_back();
      return false;
    }
  }

  [[noreturn]] void serve(Worker& worker, int number) const {
    // Signals are for the application's own threads.
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    for (uint32_t done = 0;; done = advance(worker.done)) {
      await(worker.given, done + 1);
      work_.body(work_.context, number, work_.size);
    }
  }

  std::mutex mutex_;
  std::deque<Worker> workers_;
  struct {
    TeamBody body = nullptr;
    void* context = nullptr;
    int size = 0;
  } work_;
};

// Never destroyed, because calls may outlive static destructors. A forked child has none of the threads. It is no
// static of a function, whose initialisation guard a child could inherit locked.
std::atomic<Pool*> current_pool = nullptr;
[[maybe_unused]] const int kPoolForkHandler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* found = current_pool;
  if (found != nullptr) return *found;
  auto made = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

int64_t usable_processors() {
  cpu_set_t allowed;
  const int64_t count =
      sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
  const std::optional<double> quota = cpu_quota();
  return quota ? std::min(count, static_cast<int64_t>(*quota)) : count;
}

}  // namespace

int default_thread_count() {
  static constinit std::atomic<int> count = 0;
  if (count == 0) {
    const char* variable = std::getenv("OMP_NUM_THREADS");
    const int64_t asked = variable != nullptr ? std::strtol(variable, nullptr, 10) : 0;
    count = static_cast<int>(std::clamp<int64_t>(asked > 0 ? asked : usable_processors(), 1, kMaxThreads));
  }
  return count;
}

void fork_join(const std::optional<OpenMp>& openmp, int threads, TeamBody body, void* context) {
  if (openmp) {
    openmp->fork_join(threads, body, context);
  } else {
    pool().fork_join(threads, body, context);
  }
}

}  // namespace spotweld::runtime
