// The CPU back end, as the driver sees it.
#pragma once

#include <string>
#include <vector>

#include "cpu/target.h"
#include "loops/program.h"
#include "plan/plan.h"

namespace spotweld::cpu {

// Rewrites each Matmul and Convolution as a Dot, and gives it and each Attention the tile and packing that suit the
// target.
Graph plan_contractions(const Graph& graph, const Target& target);

struct Code {
  std::vector<CompiledKernel> kernels;  // Kernels that differ only in their buffers share one.
  std::vector<step::Launch> launches;   // One for each kernel of the program, in order, on the program's buffers.
  std::vector<std::string> listings;    // If asked for: each compiled kernel's schedule, LLVM IR and assembly.
};

Code emit(const loops::Program& program, const Target& target, int threads, bool with_listings);

}  // namespace spotweld::cpu
