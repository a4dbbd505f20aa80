#include "graph/verify.h"

#include <unordered_set>

#include "graph/attributes.h"
#include "graph/text.h"
#include "graph/type_rules.h"

namespace spotweld {
namespace {

void check_outputs(const Graph& graph) {
  for (const Value value : graph.outputs()) {
    ensure(static_cast<size_t>(value.id) < graph.value_count(), "an output is not a value of the graph");
  }
}

void check_op(const Graph& graph, const Op& op) {
  const std::vector<Type> stated = graph.types(op.results);
  const std::vector<Type> due = result_types(graph, op.kind, op.operands, stated, op.regions);
  for (const Value operand : op.operands) {
    const Op* producer = graph.producer(operand);
    ensure(producer == nullptr || producer < &op, "an operand is used before it is defined");
  }
  ensure(due.size() == stated.size(), "wrong number of results");
  for (size_t k = 0; k < due.size(); ++k) {
    if (due[k] == stated[k]) continue;
    fail(ErrorKind::Internal, "broken invariant: {} gives {}, not {}", op::name_of(op.kind), to_string(due[k]),
         to_string(stated[k]));
  }
}

void check_graph(const Graph& graph, int depth) {
  ensure(depth <= kMaxNesting, "regions are nested too deeply");
  for (const Input& input : graph.inputs()) check_type(graph.type(input.value));
  std::unordered_set<int64_t> streams;
  for (const Op& op : graph.ops()) {
    try {
      for (const Graph& region : op.regions) check_graph(region, depth + 1);
      check_op(graph, op);
      const auto* random = op.as<op::Random>();
      ensure(random == nullptr || streams.insert(random->stream).second, "two draws share a stream");
    } catch (const Error& error) {
      fail(ErrorKind::Internal, "{}, at op {} from {}", error.what(), &op - graph.ops().data(), to_string(op.location));
    }
  }
  check_outputs(graph);
}

}  // namespace

void verify(const Graph& graph) { check_graph(graph, 0); }

}  // namespace spotweld
