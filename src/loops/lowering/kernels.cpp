// Lowers the ops that become kernels.
#include <algorithm>

#include "loops/lowering/rules.h"

namespace spotweld::loops {
namespace {

// A Scatter's base, where its result will lie. A fill has no layout of its own, so it takes that of the updates.
Home copy_of_base(Lowering& lowering, const Op& op) {
  const Graph& graph = lowering.graph();
  const Value result = op.results[0];
  const auto& map = op.as<op::Scatter>()->to.map;
  const Shape& shape = graph.type(op.operands[1]).shape;
  const Coords dims = dims_of(shape);
  bool is_aligned = map.size() == shape.size();  // Each dimension of the updates stands for the same of the base.
  for (size_t k = 0; is_aligned && k < map.size(); ++k) is_aligned = !map[k] || *map[k] == dims[k];
  const Op* base = graph.producer(op.operands[0]);
  while (base != nullptr && base->is<op::View>()) base = graph.producer(base->operands[0]);
  if (!is_aligned || base == nullptr || !base->is<op::Constant>() || lowering.residence(result).destination != nullptr)
    return lowering.pointwise(op.operands[0], result);
  Draft updates = lowering.draft();
  const Coords coords = updates.parallel_loops(shape);
  updates.element(op.operands[1], coords);
  const Home home = lowering.choose_home(result, updates, coords);
  lowering.compute_into(home, op.operands[0]);
  return home;
}

}  // namespace

void lower_inlinable(Lowering& lowering, const Op& op) {
  for (const Value result : op.results) {
    if (lowering.residence(result).stored) lowering.home(result) = lowering.pointwise(result, result);
  }
}

void lower_concat(Lowering& lowering, const Op& op) {
  if (!lowering.residence(op.results[0]).stored) return;
  const int axis = op.as<op::Concat>()->axis;
  const Shape& joined = lowering.graph().type(op.results[0]).shape;
  // Two parts that alternate in memory, as a complex number's do, are stored by one kernel.
  const bool alternate =
      op.operands.size() == 2 && axis == std::ssize(joined) - 1 &&
      std::ranges::all_of(op.operands, [&](Value part) { return lowering.graph().type(part).shape.back() == 1; });
  const size_t together = alternate ? 2 : 1;
  Home home;
  Expr start = 0;
  for (size_t first = 0; first < op.operands.size(); first += together) {
    Draft draft = lowering.draft();
    draft.note(op.location);
    const Shape& shape = lowering.graph().type(op.operands[first]).shape;
    const Coords coords = draft.parallel_loops(shape);
    std::vector<Id> elements;
    for (size_t k = first; k < first + together; ++k) elements.push_back(draft.element(op.operands[k], coords));
    if (!home) home = lowering.choose_home(op.results[0], draft, coords);
    for (const Id element : elements) {
      Coords at = coords;
      at[axis] = at[axis] + start;
      start = start + shape[axis];
      draft.builder().store(home.buffer, home.at(at), element);
    }
    lowering.emit(draft);
  }
  lowering.home(op.results[0]) = home;
}

void lower_copy(Lowering& lowering, const Op& op) {
  const Value source = op.operands[0];
  const Value result = op.results[0];
  if (lowering.home(result)) return;  // The source was computed there.
  if (lowering.graph().type(source).empty()) {
    lowering.destination(op);
    return;
  }
  Draft draft = lowering.draft();
  draft.note(op.location);
  const Coords coords = draft.parallel_loops(lowering.graph().type(source).shape);
  const Id element = draft.element(source, coords);
  if (const auto* pack = op.as<op::Pack>()) {
    const Instr& load = draft.builder()[element];
    const Expr shift = load.index - Home{0, pack->address}.at(coords);
    if (draft.builder().body().size() == 1 && load.is<ins::Load>() && shift.is_constant()) {
      lowering.home(result) = {load.buffer, pack->address + shift};  // It lies that way already.
      return;
    }
  }
  lowering.finish(draft, lowering.destination(op), coords, element);
}

void lower_along_row(Lowering& lowering, const Op& op) {
  if (is_unrolled(lowering.graph(), op)) return lower_inlinable(lowering, op);
  const auto* reduce = op.as<op::Reduce>();
  const auto* scan = op.as<op::Scan>();
  const Shape& shape = lowering.graph().type(op.operands[0]).shape;
  const std::vector<int> axes =
      reduce != nullptr ? reduce->axes : std::vector{scan != nullptr ? scan->axis : op.as<op::Sort>()->axis};
  Draft draft = lowering.draft();
  draft.note(op.location);
  Coords coords = draft.loops(shape, axes);
  Instr instr{ins::Index{}, lowering.graph().type(op.results[0]).dtype};
  for (const Value operand : op.operands) instr.operands.push_back(draft.element(operand, coords));
  if (reduce != nullptr) {
    instr.kind = ins::Reduce{reduce->kind};
    if (op.results.size() == 2) instr.index = linearize(select_axes(coords, axes), select_axes(shape, axes));
    for (size_t k = axes.size(); k-- > 0;) coords.erase(coords.begin() + axes[k]);
    draft.kernel.tile = reduce->tile;
  } else if (scan != nullptr) {
    instr.kind = ins::Scan{scan->initial, std::make_shared<const Combine>(lower_combine(op.regions[0]))};
  } else {
    instr.kind = *op.as<op::Sort>();
  }
  const Id first = draft.builder().add(std::move(instr));
  for (int number = 0; number < std::ssize(op.results); ++number) {
    const Value result = op.results[number];
    if (!lowering.residence(result).used) continue;
    const Home& home = lowering.home(result) = lowering.choose_home(result, draft, coords);
    draft.builder().store(
        home.buffer, home.at(coords),
        number == 0 ? first : draft.builder().add({ins::Result{number}, lowering.graph().type(result).dtype, {first}}));
  }
  lowering.emit(draft);
}

void lower_codelet(Lowering& lowering, const Op& op) {
  Draft draft = lowering.draft();
  draft.note(op.location);
  Coords coords = draft.parallel_loops(lowering.graph().type(op.operands[0]).shape);
  std::vector<Id> arguments;
  for (const Value operand : op.operands) arguments.push_back(draft.element(operand, coords));
  coords.insert(coords.begin(), 0);
  const Home& home = lowering.home(op.results[0]) = lowering.choose_home(op.results[0], draft, coords);
  for (const Id output : draft.call(op.regions[0], arguments)) {
    draft.builder().store(home.buffer, home.at(coords), output);
    coords[0] = coords[0] + 1;
  }
  lowering.emit(draft);
}

void lower_scatter(Lowering& lowering, const Op& op) {
  const op::Scatter& scatter = *op.as<op::Scatter>();
  const Residence& residence = lowering.residence(op.results[0]);
  const auto reused =
      residence.updates_input || residence.destination == nullptr ? lowering.take_over(op, 0) : std::nullopt;
  const Home home = reused ? *reused : copy_of_base(lowering, op);
  // A kernel runs on after a fault, with wrong values and clamped indices. Those must not reach the caller's tensor.
  if (lowering.is_input(home)) {
    for (const Value operand : std::span(op.operands).subspan(1)) lowering.store_if_it_can_fault(operand);
  }
  // Updates cannot collide along a dimension that one coordinate of the target follows by itself.
  const Shape& shape = lowering.graph().type(op.operands[1]).shape;
  std::vector<int> colliding;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    const auto separates = [&](const std::optional<Expr>& direct) {
      return direct && direct->vars().size() == 1 && coefficient(*direct, VarKind::Dim, dim).value_or(0) != 0;
    };
    if (std::ranges::none_of(scatter.to.map, separates)) colliding.push_back(dim);
  }
  Draft draft = lowering.draft();
  draft.note(op.location);
  draft.kernel.scatters = true;
  const Coords coords = draft.loops(shape, colliding);
  const Shape& base = lowering.graph().type(op.results[0]).shape;
  const std::span indices = std::span(op.operands).subspan(2);
  const Coords target = draft.address(scatter.to, base, indices, coords);
  const Id update = draft.element(op.operands[1], coords);
  const Id valid =
      lowering.is_input(home) && scatter.to.fault ? draft.in_range(scatter.to, base, indices, coords) : kNoMask;
  draft.builder().add(
      {ins::Store{scatter.combine}, draft.builder()[update].dtype, {update}, home.at(target), home.buffer, valid});
  lowering.emit(draft);
  lowering.home(op.results[0]) = home;
}

// Over the first result, with the row [n, d].
void lower_attention(Lowering& lowering, const Op& op) {
  const op::Attention& attention = *op.as<op::Attention>();
  const Type& type = lowering.graph().type(op.results[0]);
  const Shape& keys = lowering.graph().type(op.operands[1]).shape;
  Draft draft = lowering.draft();
  draft.note(op.location);
  draft.kernel.tile = attention.tile;
  ensure(draft.kernel.tile.has_value(), "attention is given a tile before lowering");
  const Coords coords = draft.parallel_loops(type.shape);
  const Coords row = draft.row_loops({keys.end() - 2, keys.end()});
  const Expr& query = coords.end()[attention.partial ? -2 : -1];
  const Expr& feature = coords.end()[attention.partial ? -1 : -2];
  const auto element = [&](size_t operand, const Coords& inner) {
    Coords at(coords.begin(), coords.end() - 2);
    at.insert(at.end(), inner.begin(), inner.end());
    const Id id = draft.element(op.operands[operand], at);
    return operand < 3 ? draft.builder().apply(Arith::Cast, type.dtype, {id}) : id;
  };
  const size_t first_span = op.operands.size() - (attention.spans ? 2 : 0);
  std::vector<Id> arguments = {
      draft.builder().add({ins::Product{}, type.dtype, {element(1, row), element(0, {query, row[1]})}})};
  for (size_t side = 3; side < first_span; ++side) arguments.push_back(element(side, {query, row[0]}));
  std::vector<Id> operands = {draft.call(op.regions[0], arguments)[0], element(2, {row[0], feature})};
  for (size_t span = first_span; span < op.operands.size(); ++span)
    operands.push_back(element(span, attention.partial ? Coords{} : Coords{query}));
  const Id mixed =
      draft.builder().add({ins::Attend{attention.zero_if_masked, attention.partial}, type.dtype, std::move(operands)});
  for (int number = 0; const Value result : op.results) {
    Coords at = coords;
    if (number > 0) at.erase(at.end() - (attention.partial ? 1 : 2));  // Statistics have no features.
    const Home& home = lowering.home(result) = lowering.choose_home(result, draft, at);
    draft.builder().store(home.buffer, home.at(at),
                          number == 0 ? mixed : draft.builder().add({ins::Result{number}, type.dtype, {mixed}}));
    ++number;
  }
  lowering.emit(draft);
}

}  // namespace spotweld::loops
