// The threads of a process that has no OpenMP library to borrow them from. All its programs share them.
#pragma once

#include "runtime/openmp.h"

namespace spotweld::runtime {

constexpr int kMaxThreads = 1024;

// OMP_NUM_THREADS, or else the processors that this process may use.
int default_thread_count();

// Uses `openmp` if there is one. Otherwise one caller at a time has the threads. Any other works alone, since the cores
// are busy anyway.
void fork_join(const std::optional<OpenMp>& openmp, int threads, TeamBody body, void* context);

}  // namespace spotweld::runtime
