// Gives the weights of a file's matmuls and convolutions the layout of cpu/panels.h, so that no target, variant or
// entry has to pack them after loading.
#pragma once

#include "driver/cache.h"
#include "driver/saved_graph.h"

namespace spotweld {

// Adds packed weights to `contents`, and rewrites the graphs, which are of primitives, to read them. The weights that
// they replace are left without a reader. Returns the new weights' memory.
//
// A weight is replaced only if that leaves the file about as large. One that matmuls read in several layouts stays as
// it is, and they read it in place.
std::vector<weld::Tensor> pack_weights(weld::Contents& contents, std::vector<SavedGraph>& graphs,
                                       const Options& options, const std::optional<DiskCache>& cache);

}  // namespace spotweld
