// The pipeline, from a graph of PyTorch operators to a plan.
#pragma once

#include <filesystem>

#include "cpu/target.h"
#include "graph/graph.h"
#include "plan/plan.h"

namespace spotweld {

struct Options {
  bool single_op_fusion = true;       // False leaves a lone op between two eager regions to eager.
  int threads = 1;                    // For compiling distinct kernels side by side.
  std::filesystem::path dump_folder;  // If not empty, receives a new folder with every form after every pass.
};

// A broken invariant becomes an Internal error that names the pass and, where there is one, the user's line.
Plan compile(Graph graph, const cpu::Target& target, const Options& options);

}  // namespace spotweld
