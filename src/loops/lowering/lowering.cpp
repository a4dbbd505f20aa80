#include "loops/lowering/lowering.h"

#include <algorithm>

#include "loops/analysis.h"
#include "loops/reindex.h"

namespace spotweld::loops {

// Eager's strides take a size as max(size, 1), which is just the size wherever there is an element to address.
Expr address_in(const Shape& shape, std::vector<Expr> strides) {
  for (const Expr& size : shape) {
    const Expr padded = max(size, 1);
    if (size.is_constant() || padded == size) continue;
    for (Expr& stride : strides) {
      if (const auto rest = exact_quotient(stride, padded)) stride = *rest * size;
    }
  }
  return dot(dims_of(shape), strides);
}

Lowering::Lowering(const Graph& graph, Program& program, double launch_work)
    : graph_(graph),
      program_(program),
      launch_work_(launch_work),
      seed_(add_buffer({Origin::Seed, {DType::I64}, 1})),
      homes_(graph.value_count()) {
  std::vector<bool> constant;
  for (const Input& input : graph_.inputs()) constant.push_back(input.constant);
  residences_ = choose_residences(graph_, constant, false, launch_work_);
  for (const Input& input : graph_.inputs()) {
    program_.inputs.push_back(hold(input.value, Origin::Input).buffer);
    program_.buffers.back().name = input.name;
    give_ownership(input.value);
  }
}

Lowering::Lowering(const Lowering& outer, const Graph& region, const std::vector<Home>& inputs,
                   const std::vector<Home>& targets, int seed)
    : graph_(region),
      program_(outer.program_),
      launch_work_(outer.launch_work_),
      is_region_(true),
      seed_(seed),
      homes_(region.value_count()) {
  std::vector<bool> constant;
  for (size_t k = 0; k < inputs.size(); ++k) {
    const Value input = graph_.inputs()[k].value;
    homes_[input.id] = inputs[k];
    constant.push_back(program_.buffers[inputs[k].buffer].constant);
    if (std::ranges::count(targets, inputs[k].buffer, &Home::buffer) == 0) continue;
    give_ownership(input);
    overwritten_.insert(inputs[k].buffer);
  }
  residences_ = choose_residences(graph_, constant, true, launch_work_);
}

int Lowering::add_buffer(Buffer buffer) {
  program_.buffers.push_back(std::move(buffer));
  return static_cast<int>(program_.buffers.size()) - 1;
}

std::vector<int> Lowering::buffers_of(const std::vector<Value>& values) const {
  std::vector<int> buffers;
  for (const Value value : values) {
    const Home& home = homes_[value.id];
    ensure(home && program_.buffers[home.buffer].origin != Origin::Temporary, "the host holds what it is given");
    buffers.push_back(home.buffer);
  }
  return buffers;
}

Home Lowering::new_home(Origin origin, const Type& type, const Expr& address, bool constant) {
  return {add_buffer({origin, type, type.empty() ? 0 : max(greatest(address) + 1, 0), constant}), address};
}

const Home& Lowering::hold(Value value, Origin origin) {
  const Type& type = graph_.type(value);
  const Expr address = type.layout ? address_in(type.shape, type.layout->strides) : 0;
  return homes_[value.id] = new_home(origin, type, address, residences_[value.id].constant);
}

const Home& Lowering::destination(const Op& op) {
  const Value result = op.results[0];
  if (op.is<op::Place>()) return hold(result, Origin::Placed);
  return homes_[result.id] = new_home(Origin::Temporary, graph_.type(result), op.as<op::Pack>()->address,
                                      residences_[result.id].constant);
}

Home Lowering::temporary(const Type& type, const std::vector<int>& order, bool constant) {
  return new_home(Origin::Temporary, {type.dtype, type.shape},
                  dot(dims_of(type.shape), dense_strides(type.shape, order)), constant);
}

Home Lowering::choose_home(Value value, Draft& draft, const Coords& coords) {
  const Residence& residence = residences_[value.id];
  if (residence.destination != nullptr && !draft.kernel.tile && !homes_[residence.destination->results[0].id]) {
    const Home& home = destination(*residence.destination);
    return {home.buffer, home.at(residence.coords)};
  }
  const Home home = temporary(graph_.type(value), draft.dimension_order(coords, tiled_), residence.constant);
  if (!residence.constant) owners_[home.buffer] = value;
  if (draft.kernel.tile) tiled_.insert(home.buffer);
  return home;
}

std::optional<Home> Lowering::take_over(const Op& op, size_t result) {
  const std::optional<size_t> position = updated_operand(op, result);
  if (!position) return std::nullopt;
  const Home home = homes_[op.operands[*position].id];
  const auto owner = owners_.find(home.buffer);
  if (owner == owners_.end() || owner->second != op.operands[*position]) return std::nullopt;
  if (is_input(home) && !residences_[op.results[result].id].updates_input) return std::nullopt;
  if (!updates_) updates_.emplace(graph_);
  const std::optional<std::vector<Value>> readers = updates_->to_store_before_overwriting(op, *position, homes_);
  if (!readers) return std::nullopt;
  owner->second = op.results[result];
  for (const Value reader : *readers) homes_[reader.id] = pointwise(reader, reader);
  return home;
}

void Lowering::emit(Draft& draft) {
  draft.kernel.body = without_dead_code(draft.builder().body());
  draft.kernel.locations = draft.locations();
  draft.kernel.prepare = std::ranges::all_of(draft.kernel.body, [&](const Instr& instr) {
    return instr.buffer < 0 || program_.buffers[instr.buffer].constant;
  });
  program_.tasks.emplace_back(normalize_loops(std::move(draft.kernel)));
}

void Lowering::finish(Draft& draft, const Home& home, const Coords& coords, Id value) {
  draft.builder().store(home.buffer, home.at(coords), value);
  emit(draft);
}

void Lowering::compute_into(const Home& home, Value value) {
  Draft draft = this->draft();
  const Coords coords = draft.parallel_loops(graph_.type(value).shape);
  finish(draft, home, coords, draft.element(value, coords));
}

Home Lowering::pointwise(Value source, Value value) {
  Draft draft = this->draft();
  const Coords coords = draft.parallel_loops(graph_.type(source).shape);
  const Id element = draft.element(source, coords);
  Home home = choose_home(value, draft, coords);
  finish(draft, home, coords, element);
  return home;
}

Home Lowering::selector(Value value) {
  const Home home = temporary(graph_.type(value), {}, false);
  compute_into(home, value);
  return home;
}

void Lowering::store_if_it_can_fault(Value value) {
  Draft draft = this->draft();
  draft.element(value, draft.parallel_loops(graph_.type(value).shape));
  if (can_fault(draft.builder().body())) homes_[value.id] = pointwise(value, value);
}

void Lowering::stage(Value value, const Home& target, const Location& location) {
  if (const Home& home = homes_[value.id]; home && !is_input(home) &&
                                           program_.buffers[home.buffer].origin != Origin::Opaque &&
                                           !overwritten_.contains(home.buffer)) {
    writes_.push_back({value, home, target});
    return;
  }
  Draft draft = this->draft();
  draft.note(location);
  const Coords coords = draft.parallel_loops(graph_.type(value).shape);
  const Id element = draft.element(value, coords);
  writes_.push_back({value, temporary(graph_.type(value), draft.dimension_order(coords, tiled_), false), target});
  finish(draft, writes_.back().staged, coords, element);
}

void Lowering::deliver(Value output, const Home& target) {
  if (homes_[output.id].buffer == target.buffer && homes_[output.id].address == target.address) return;
  if (overwritten_.contains(target.buffer)) {
    stage(output, target, {});
  } else {
    compute_into(target, output);
  }
}

void Lowering::commit_writes() {
  for (const auto& [value, staged, target] : writes_) {
    Draft draft = this->draft();
    const Type& type = graph_.type(value);
    const Coords coords = draft.parallel_loops(type.shape);
    finish(draft, target, coords, draft.builder().load(staged.buffer, type.dtype, staged.at(coords)));
  }
}

}  // namespace spotweld::loops
