// The CPU back end, as the driver sees it.
#pragma once

#include "cpu/target.h"
#include "loops/program.h"
#include "plan/code.h"
#include "support/parallel.h"

namespace spotweld::cpu {

// Rewrites each Matmul and Convolution as a Dot, and gives it and each Attention the tile and packing that suit the
// target.
Graph plan_contractions(const Graph& graph, const Target& target);

// Makes kernels the stages of their consumer, where that keeps a large intermediate in the cache.
loops::Program tile_across_kernels(loops::Program program, const Target& target);

// Reshapes loops that are contiguous in memory, but too short to fill vectors.
loops::Program join_short_sides(loops::Program program, const Target& target);

Code emit(const loops::Program& program, const Target& target, const Workers& workers, bool with_listings);

std::string describe_schedule(const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers,
                              const Target& target);

}  // namespace spotweld::cpu
