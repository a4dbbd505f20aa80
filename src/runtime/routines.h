// What kernels may call back.
#pragma once

namespace spotweld::runtime {

// The table that a KernelFunction takes, indexed by Routine.
const void* const* routine_table();

}  // namespace spotweld::runtime
