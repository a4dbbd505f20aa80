#include "runtime/threads.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <thread>

#include "runtime/thread_pool.h"
#include "support/cgroup.h"

namespace spotweld::runtime {
namespace {

// Those that a thread may run on. 0 stands for this one.
int usable_processors(pid_t thread = 0) {
  cpu_set_t allowed;
  int64_t count = sched_getaffinity(thread, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                            : std::thread::hardware_concurrency();
  if (const std::optional<double> quota = cpu_quota()) count = std::min(count, static_cast<int64_t>(*quota));
  return static_cast<int>(std::clamp<int64_t>(count, 1, kMaxThreads));
}

// Never destroyed, because calls may outlive static destructors. A forked child has none of the threads. It is no
// static of a function, whose initialisation guard a child could inherit locked.
std::atomic<ThreadPool*> current_pool = nullptr;
[[maybe_unused]] const int kPoolForkHandler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

ThreadPool& pool() {
  ThreadPool* found = current_pool;
  if (found != nullptr) return *found;
  // The first caller may be pinned to a part of the machine, and others to the rest.
  auto made = std::make_unique<ThreadPool>(std::max(usable_processors(), usable_processors(getpid())));
  return current_pool.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

}  // namespace

int default_thread_count() {
  static constinit std::atomic<int> count = 0;
  if (count == 0) {
    const char* variable = std::getenv("OMP_NUM_THREADS");
    const int64_t asked = variable != nullptr ? std::strtol(variable, nullptr, 10) : 0;
    count = asked > 0 ? static_cast<int>(std::min<int64_t>(asked, kMaxThreads)) : usable_processors();
  }
  return count;
}

void fork_join(const std::optional<OpenMp>& openmp, int threads, TeamBody body, void* context) {
  if (!openmp || !openmp->binds_threads()) return pool().fork_join(openmp ? &*openmp : nullptr, threads, body, context);
  openmp->fork_join(threads, [&](int thread, int granted) { body.run(context, thread, TeamSize(granted)); });
}

}  // namespace spotweld::runtime
