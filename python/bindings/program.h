// A compiled graph, which every Variant of the same graph text shares.
#pragma once

#include <cstdint>
#include <vector>

#include "driver/compile.h"
#include "runtime/executable.h"

namespace spotweld::python {

// The GIL protects the counters.
struct Program {
  runtime::Executable executable;
  Target target;
  Libraries libraries = {};
  int64_t runs = 0;
  int64_t prepares = 0;
  bool profiling = false;
  int simulated_threads = 0;
  std::vector<std::vector<int64_t>> profiles = {};  // For each run while profiling, the nanoseconds of each launch.
};

}  // namespace spotweld::python
