#include "driver/saved_graph.h"

#include "graph/regions.h"
#include "graph/rewrite.h"

namespace spotweld {
namespace {

// `change(input, tensor)` may edit an input that is one of the tensors, and returns whether it stays.
template <class Change>
SavedGraph with_tensors(const SavedGraph& saved, const Change& change) {
  SavedGraph result;
  std::vector<Value> inputs;
  for (const Input& original : saved.graph.inputs()) {
    Input input = original;  // NOLINT(performance-unnecessary-copy-initialization): some changes edit it
    if (inputs.size() >= saved.argument_count()) {
      const uint32_t tensor = saved.tensors[inputs.size() - saved.argument_count()];
      if (!change(input, tensor)) {
        inputs.push_back(kDropped);
        continue;
      }
      result.tensors.push_back(tensor);
    }
    inputs.push_back(result.graph.add_input(input, saved.graph.type(input.value)));
  }
  Builder builder(result.graph);
  result.graph.set_outputs(inline_region(builder, saved.graph, inputs));
  return result;
}

}  // namespace

SavedGraph with_used_tensors(const SavedGraph& saved) {
  std::vector<bool> is_used(saved.graph.value_count());
  for (const Value output : saved.graph.outputs()) is_used[output.id] = true;
  for (const Op& op : saved.graph.ops()) {
    for (const Value operand : op.operands) is_used[operand.id] = true;
  }
  return with_tensors(saved, [&](const Input& input, uint32_t) -> bool { return is_used[input.value.id]; });
}

SavedGraph with_changing_state(const SavedGraph& saved, const weld::Contents& contents) {
  return with_tensors(saved, [&](Input& input, uint32_t tensor) {
    input.constant &= !contents.position_in_state(tensor);
    return true;
  });
}

void drop_unused_weights(weld::Contents& contents, std::span<SavedGraph> graphs) {
  std::vector<bool> is_used(contents.weights.size() + contents.state.size());
  for (const SavedGraph& saved : graphs) {
    for (const uint32_t tensor : saved.tensors) is_used[tensor] = true;
  }
  std::vector<weld::SavedTensor> kept;
  std::vector<uint32_t> renumbered;
  for (size_t k = 0; k < contents.weights.size(); ++k) {
    renumbered.push_back(kept.size());
    if (is_used[k]) kept.push_back(std::move(contents.weights[k]));
  }
  for (size_t k = 0; k < contents.state.size(); ++k) renumbered.push_back(kept.size() + k);
  contents.weights = std::move(kept);
  for (SavedGraph& saved : graphs) {
    for (uint32_t& tensor : saved.tensors) tensor = renumbered[tensor];
  }
}

}  // namespace spotweld
