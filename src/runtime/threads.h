// The threads that run kernels. All programs in a process share them.
#pragma once

#include "runtime/openmp.h"
#include "runtime/team_body.h"

namespace spotweld::runtime {

constexpr int kMaxThreads = 1024;

// OMP_NUM_THREADS, or else the processors that this process may use.
int default_thread_count();

// Runs `body` on a team of the process's ThreadPool. If the user has bound OpenMP's threads to processors, it runs on
// those alone.
void fork_join(const std::optional<OpenMp>& openmp, int threads, TeamBody body, void* context);

}  // namespace spotweld::runtime
