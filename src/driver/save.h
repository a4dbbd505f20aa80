// Compiles graphs for each target, and writes them with their weights as a .weld file.
#pragma once

#include <span>

#include "driver/cache.h"
#include "weld/contents.h"

namespace spotweld {

// `graphs` has one for each variant of each entry, in order. `contents` has all but the code and which outputs are
// numbers. Operators that are left to eager are an Unsupported error that names them. The targets are all CPUs, such as
// "avx2", or all GPUs, such as "sm_90", whichever the graphs were captured on.
void save(weld::Contents contents, std::vector<Graph> graphs, std::span<const std::string> targets,
          const Options& options, const std::optional<DiskCache>& cache, const std::filesystem::path& path);

}  // namespace spotweld
