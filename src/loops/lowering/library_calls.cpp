// Lowers calls of libraries, which accept only some layouts.
#include "loops/library_layouts.h"
#include "loops/lowering/rules.h"

namespace spotweld::loops {
namespace {

// An operand is read where it lies if the library can, and else from a copy.
LibraryStep::Operand library_operand(Lowering& lowering, const Op& op, size_t position) {
  const Value value = op.operands[position];
  const Type& type = lowering.graph().type(value);
  Draft draft = lowering.draft();
  draft.note(op.location);
  const Coords coords = draft.parallel_loops(type.shape);
  const Id element = draft.element(value, coords);
  const Instr& load = draft.builder()[element];
  if (draft.builder().body().size() == 1 && load.is<ins::Load>() &&
      !is_passed_by_value(lowering.program().buffers[load.buffer])) {
    Coords dims = dims_of(type.shape);
    std::erase(dims, Expr(0));
    const auto layout = library_layout(lowering.graph(), op, position, substitute(load.index, VarKind::Loop, dims));
    if (layout) return {load.buffer, type.shape, *layout};
  }
  const std::vector<int> order = library_order(lowering.graph(), op, position);
  const Home copy = lowering.temporary(type, order, lowering.residence(value).constant);
  lowering.finish(draft, copy, coords, element);
  return {copy.buffer, type.shape, {dense_strides(type.shape, order)}};
}

// A result is written where it is wanted if the library can.
LibraryStep::Operand library_result(Lowering& lowering, const Op& op, size_t number) {
  const Value value = op.results[number];
  const Type& type = lowering.graph().type(value);
  const size_t position = op.operands.size() + number;
  const Residence& residence = lowering.residence(value);
  if (const Op* wanted = residence.destination; wanted != nullptr && !lowering.home(wanted->results[0])) {
    const Type& whole = lowering.graph().type(wanted->results[0]);
    const Home there{0,
                     whole.layout ? address_in(whole.shape, whole.layout->strides) : wanted->as<op::Pack>()->address};
    if (const auto layout = library_layout(lowering.graph(), op, position, there.at(residence.coords))) {
      lowering.home(value) = {lowering.destination(*wanted).buffer, there.at(residence.coords)};
      return {lowering.home(value).buffer, type.shape, *layout};
    }
  }
  const std::vector<int> order = library_order(lowering.graph(), op, position);
  lowering.home(value) = lowering.temporary(type, order, false);
  lowering.give_ownership(value);
  return {lowering.home(value).buffer, type.shape, {dense_strides(type.shape, order)}};
}

}  // namespace

void lower_library(Lowering& lowering, const Op& op) {
  LibraryStep call{.function = *op.as<op::Library>(), .location = op.location};
  for (size_t k = 0; k < op.operands.size(); ++k) call.operands.push_back(library_operand(lowering, op, k));
  for (size_t k = 0; k < op.results.size(); ++k) call.results.push_back(library_result(lowering, op, k));
  lowering.program().tasks.emplace_back(std::move(call));
}

}  // namespace spotweld::loops
