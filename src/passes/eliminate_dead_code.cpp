#include <algorithm>
#include <vector>

#include "graph/rewrite.h"
#include "passes/passes.h"

namespace spotweld {

// A fault goes with the value that would raise it: what is never used raises nothing.
Graph eliminate_dead_code(const Graph& graph) {
  std::vector<bool> live(graph.value_count(), false);
  for (const Value output : graph.outputs()) live[output.id] = true;
  std::vector<int> kept;
  for (int position = static_cast<int>(graph.ops().size()) - 1; position >= 0; --position) {
    const Op& op = graph.ops()[position];
    if (!has_effect(op) && std::ranges::none_of(op.results, [&](Value result) -> bool { return live[result.id]; }))
      continue;
    kept.push_back(position);
    for (const Value operand : op.operands) live[operand.id] = true;
  }
  std::ranges::reverse(kept);
  return rewrite(graph, kept, [](auto&&...) { return std::nullopt; });
}

}  // namespace spotweld
