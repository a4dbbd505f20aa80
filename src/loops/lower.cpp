// Gives each stored value of a graph a buffer, a layout and the kernels that fill it.
#include "loops/fault_order.h"
#include "loops/lowering/rules.h"
#include "support/overloaded.h"

namespace spotweld::loops {
namespace {

using Rule = void (*)(Lowering&, const Op&);

void reject_contraction(Lowering& /*lowering*/, const Op& /*op*/) {
  broken_invariant("contractions are rewritten before lowering");
}

// A kind of op that is missing here does not compile.
Rule rule_for(const op::Kind& kind) {
  return std::visit(Overloaded{
                        [](const op::Constant&) { return lower_inlinable; },
                        [](const op::Undefined&) { return lower_inlinable; },
                        [](const op::Iota&) { return lower_inlinable; },
                        [](const op::Random&) { return lower_inlinable; },
                        [](const op::Elementwise&) { return lower_inlinable; },
                        [](const op::Check&) { return lower_inlinable; },
                        [](const op::View&) { return lower_inlinable; },
                        [](const op::Pad&) { return lower_inlinable; },
                        [](const op::Search&) { return lower_inlinable; },
                        [](const op::Gather&) { return lower_inlinable; },
                        [](const op::Concat&) { return lower_concat; },
                        [](const op::Pack&) { return lower_copy; },
                        [](const op::Place&) { return lower_copy; },
                        [](const op::Reduce&) { return lower_along_row; },
                        [](const op::Scan&) { return lower_along_row; },
                        [](const op::Sort&) { return lower_along_row; },
                        [](const op::Codelet&) { return lower_codelet; },
                        [](const op::Scatter&) { return lower_scatter; },
                        [](const op::Attention&) { return lower_attention; },
                        [](const op::Quantize&) { return lower_quantize; },
                        [](const op::QuantizedDot&) { return lower_quantized_dot; },
                        [](const op::Branch&) { return lower_branch; },
                        [](const op::Loop&) { return lower_loop; },
                        [](const op::Library&) { return lower_library; },
                        [](const op::Call&) { return lower_call; },
                        [](const op::Alias&) { return lower_alias; },
                        [](const op::Write&) { return lower_write; },
                        [](const op::Require&) { return lower_require; },
                        [](const op::Start&) { return lower_start; },
                        [](const op::Wait&) { return lower_wait; },
                        [](const op::ReadSize&) { return lower_read_size; },
                        [](const op::Matmul&) { return reject_contraction; },
                        [](const op::Convolution&) { return reject_contraction; },
                    },
                    kind);
}

}  // namespace

void lower_ops(Lowering& lowering) {
  const std::vector<bool> overtaken = find_overtaken_faults(lowering.graph(), lowering.residences());
  for (const Op& op : lowering.graph().ops()) {
    try {
      rule_for(op.kind)(lowering, op);
      for (const Value result : op.results) {
        if (overtaken[result.id]) lowering.store_if_it_can_fault(result);
      }
    } catch (const Error& error) {
      fail(error.kind(), "{}, at {}", error.what(), to_string(op.location));
    }
  }
}

Program lower(const Graph& graph, double launch_work) {
  Program program;
  Lowering lowering(graph, program, launch_work);
  lower_ops(lowering);
  lowering.commit_writes();
  program.outputs = lowering.buffers_of(graph.outputs());
  return program;
}

}  // namespace spotweld::loops
