// What the threads of a parallel region run.
#pragma once

namespace spotweld::runtime {

// Runs once on each of `size` threads, all at the same time. The caller's thread is number 0.
using TeamBody = void (*)(void* context, int thread, int size);

}  // namespace spotweld::runtime
