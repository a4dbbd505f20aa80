// The graph of one variant on its way into a file, with the tensors that it takes.
#pragma once

#include "graph/graph.h"
#include "weld/contents.h"

namespace spotweld {

struct SavedGraph {
  Graph graph;                    // Its inputs are the entry's arguments, and then `tensors`.
  std::vector<uint32_t> tensors;  // Positions in the weights, followed by the state.

  size_t argument_count() const { return graph.inputs().size() - tensors.size(); }
};

// Without the tensors that nothing uses.
SavedGraph with_used_tensors(const SavedGraph& saved);

// With no state marked as constant. A graph that only reads it must still see what other entries write.
SavedGraph with_changing_state(const SavedGraph& saved, const weld::Contents& contents);

// Removes the weights that no graph takes, and renumbers the rest.
void drop_unused_weights(weld::Contents& contents, std::span<SavedGraph> graphs);

}  // namespace spotweld
