// Lowers the ops at the boundary with the host: eager calls, views, writes, sizes and collectives.
#include "graph/collective.h"
#include "loops/lowering/rules.h"

namespace spotweld::loops {

void lower_call(Lowering& lowering, const Op& op) {
  const op::Call& call = *op.as<op::Call>();
  ensure(call.opaque, "only opaque calls reach lowering");
  for (const Value result : op.results) lowering.hold(result, Origin::Opaque);
  lowering.program().tasks.emplace_back(
      OpaqueStep{call.id, call.name, lowering.buffers_of(op.operands), lowering.buffers_of(op.results), op.location});
}

void lower_alias(Lowering& lowering, const Op& op) {
  const int base = lowering.buffers_of(op.operands)[0];
  const int view = lowering.hold(op.results[0], Origin::Aliased).buffer;
  lowering.program().tasks.emplace_back(AliasStep{view, base, op.as<op::Alias>()->byte_offset});
}

void lower_write(Lowering& lowering, const Op& op) {
  const Value input = op.operands[0];
  const Value value = op.operands[1];
  // The result of a scatter in place may be written to other inputs too.
  const bool is_there =
      lowering.residence(value).updates_input && lowering.home(value).buffer == lowering.home(input).buffer;
  if (!lowering.graph().type(input).empty() && !is_there) lowering.stage(value, lowering.home(input), op.location);
}

void lower_read_size(Lowering& lowering, const Op& op) {
  const op::ReadSize& read = *op.as<op::ReadSize>();
  const Value source = op.operands[0];
  ensure(!lowering.is_region() || read.size.is_constant(), "no region reads a size");
  if (lowering.graph().producer(source) == nullptr && lowering.graph().type(source).form == Form::Number) {
    lowering.program().buffers[lowering.home(source).buffer].value = read.size;
    return;
  }
  const int buffer = lowering.selector(source).buffer;
  if (read.size.is_constant()) return;
  lowering.program().tasks.emplace_back(SizeStep{read.size, read.fault, buffer});
  lowering.program().data_sizes.insert(read.size.var().id);
}

void lower_require(Lowering& lowering, const Op& op) {
  const op::Require& require = *op.as<op::Require>();
  Program& program = lowering.program();
  if (lowering.is_region() || depends_on_data(program, require.margin)) {
    program.tasks.emplace_back(SizeStep{require.margin, require.fault});
  } else {
    program.guards.push_back(require);
  }
}

void lower_start(Lowering& lowering, const Op& op) {
  const op::Start& start = *op.as<op::Start>();
  const Home source = lowering.home(op.operands[0]);
  const Home target = works_in_place(start.pattern) ? source : lowering.hold(op.results[0], Origin::Placed);
  lowering.home(op.results[0]) = target;
  lowering.program().tasks.emplace_back(CollectiveStep{start, source.buffer, target.buffer});
}

void lower_wait(Lowering& lowering, const Op& op) {
  const Value result = op.results[0];
  const Home& home = lowering.home(result) = lowering.home(op.operands[0]);
  lowering.program().tasks.emplace_back(CollectiveStep{.target = home.buffer, .waits = true});
  // What arrives is a tensor of the host's already.
  const Residence& residence = lowering.residence(result);
  if (residence.destination != nullptr &&
      lowering.graph().type(residence.destination->results[0]) == lowering.graph().type(result) &&
      residence.coords == dims_of(lowering.graph().type(result).shape)) {
    lowering.home(residence.destination->results[0]) = home;
  }
}

}  // namespace spotweld::loops
