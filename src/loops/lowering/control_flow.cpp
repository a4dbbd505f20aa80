// Lowers branches and loops: the tasks of each region, between control steps.
#include "graph/regions.h"
#include "loops/lowering/rules.h"

namespace spotweld::loops {
namespace {

void lower_region(const Lowering& outer, const Graph& region, const std::vector<Home>& inputs,
                  const std::vector<Home>& targets, int seed) {
  Lowering lowering(outer, region, inputs, targets, seed);
  lower_ops(lowering);
  for (size_t k = 0; k < targets.size(); ++k) lowering.deliver(region.outputs()[k], targets[k]);
  lowering.commit_writes();
}

// A home for `value` that nothing fills yet.
Home reserve(Lowering& lowering, Value value) {
  Draft draft = lowering.draft();
  return lowering.choose_home(value, draft, draft.parallel_loops(lowering.graph().type(value).shape));
}

// The homes of the results of a Branch or Loop. Those of a Loop hold its first state.
std::vector<Home> control_results(Lowering& lowering, const Op& op, ControlStep& step) {
  std::vector<Home> homes;
  for (size_t k = 0; k < op.results.size(); ++k) {
    std::optional<Home> home = lowering.take_over(op, k);
    if (!home && op.is<op::Loop>()) {
      const Value first = op.operands[operand_for_input(k)];
      const Op* producer = lowering.graph().producer(first);
      if (producer == nullptr || !producer->is<op::Undefined>()) home = lowering.pointwise(first, op.results[k]);
    }
    homes.push_back(home ? *home : reserve(lowering, op.results[k]));
    lowering.program().buffers[homes.back().buffer].updated = true;
    step.results.push_back(homes.back().buffer);
  }
  for (size_t k = 0; k < homes.size(); ++k) lowering.home(op.results[k]) = homes[k];
  return homes;
}

// Stores a seed that follows from the one in `from` in `to`. The buffer's number tells nested loops apart.
void advance_seed(Lowering& lowering, int from, int to) {
  Draft draft = lowering.draft();
  BodyBuilder& builder = draft.builder();
  lowering.finish(draft, {to}, {},
                  builder.apply(Arith::Philox, DType::I64, {builder.load(from, DType::I64, 0), builder.index(to)}));
}

}  // namespace

void lower_branch(Lowering& lowering, const Op& op) {
  ControlStep step{ControlStep::Kind::Branch, lowering.selector(op.operands[0]).buffer};
  const std::vector<Home> results = control_results(lowering, op, step);
  std::vector<Home> inputs;
  for (const Value operand : std::span(op.operands).subspan(1)) inputs.push_back(lowering.home(operand));
  for (const Graph& arm : op.regions) {
    lowering.program().tasks.emplace_back(std::exchange(step, {ControlStep::Kind::NextArm}));
    lower_region(lowering, arm, inputs, results, lowering.seed());
  }
  lowering.program().tasks.emplace_back(ControlStep{ControlStep::Kind::EndBranch});
}

void lower_loop(Lowering& lowering, const Op& op) {
  const Graph& body = op.regions[0];
  const Home go = lowering.selector(op.operands[0]);
  ControlStep step{ControlStep::Kind::Loop, go.buffer};
  std::vector<Home> targets = control_results(lowering, op, step);
  std::vector<Home> inputs = targets;
  for (const Value operand : std::span(op.operands).subspan(operand_for_input(targets.size()))) {
    inputs.push_back(lowering.home(operand));
  }
  targets.insert(targets.begin(), go);
  const bool draws = any_op(body, [](const Op& inner) { return inner.is<op::Random>(); });
  const int seed = draws ? lowering.add_buffer({.type = {DType::I64}, .length = 1, .updated = true}) : lowering.seed();
  if (draws) advance_seed(lowering, lowering.seed(), seed);
  lowering.program().tasks.emplace_back(std::move(step));
  if (draws) advance_seed(lowering, seed, seed);
  lower_region(lowering, body, inputs, targets, seed);
  lowering.program().tasks.emplace_back(ControlStep{ControlStep::Kind::EndLoop, go.buffer});
}

}  // namespace spotweld::loops
