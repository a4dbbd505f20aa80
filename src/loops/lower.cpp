// Gives each stored value of a graph a buffer, a layout and the kernels that fill it.
#include <algorithm>
#include <numeric>
#include <set>

#include "loops/analysis.h"
#include "loops/inliner.h"
#include "loops/program.h"
#include "loops/reindex.h"
#include "loops/residence.h"

namespace spotweld::loops {
namespace {

// A kernel under construction.
class Draft : public Inliner {
 public:
  using Inliner::Inliner;

  // Coordinates over `shape`, with a new variable for each dimension longer than 1. The row's come last.
  Coords parallel_loops(const Shape& shape) {
    Coords coords = row_loops(shape);
    kernel.parallel = kernel.rank();
    return coords;
  }
  Coords row_loops(const Shape& shape) {
    Coords coords;
    for (const Expr& extent : shape) {
      coords.push_back(Expr::counter(VarKind::Loop, kernel.rank(), extent));
      if (extent != 1) kernel.extents.push_back(extent);
    }
    return coords;
  }
  // Coordinates over `shape` whose row runs along `axes`.
  Coords loops(const Shape& shape, std::span<const int> axes) {
    Shape kept = shape;
    for (size_t k = axes.size(); k-- > 0;) kept.erase(kept.begin() + axes[k]);
    Coords coords = parallel_loops(kept);
    return interleave(std::move(coords), axes, row_loops(select_axes(shape, axes)));
  }

  // The dimensions behind `coords`, outermost first, in the order in which the loads so far run through memory. Loads
  // of a contraction's result overrule the rest, since only a kernel that follows them can be its epilogue.
  std::vector<int> dimension_order(const Coords& coords, const std::set<int>& tiled) {
    kernel.body = builder().body();
    if (std::ranges::any_of(kernel.body, [&](const Instr& instr) { return tiled.contains(instr.buffer); })) {
      for (Instr& instr : kernel.body) instr.buffer = tiled.contains(instr.buffer) ? instr.buffer : -1;
    }
    const std::vector<int> vars = memory_order(kernel);
    std::vector<int> order(coords.size());
    std::iota(order.begin(), order.end(), 0);
    if (kernel.tile) return order;
    std::ranges::sort(order, {}, [&](int dim) {
      const auto place = coords[dim].is_constant() ? vars.begin() : std::ranges::find(vars, coords[dim].var().id);
      return std::pair(place, dim);
    });
    return order;
  }

  Kernel kernel;
};

class Lowering {
 public:
  explicit Lowering(const Graph& graph)
      : graph_(graph), residences_(choose_residences(graph)), homes_(graph.value_count()) {}

  Program run() {
    seed_ = add_buffer({Origin::Seed, {DType::I64}, 1});
    for (const Input& input : graph_.inputs()) {
      program_.inputs.push_back(hold(input.value, Origin::Input).buffer);
      program_.buffers.back().name = input.name;
    }
    for (const Op& op : graph_.ops()) {
      try {
        lower(op);
      } catch (const Error& error) {
        fail(error.kind(), "{}, at {}", error.what(), to_string(op.location));
      }
    }
    // Inputs are overwritten last, since every op sees them as they were on entry.
    for (const auto& [input, staged] : writes_) {
      Draft draft = this->draft();
      const Type& type = graph_.type(input);
      const Coords coords = draft.parallel_loops(type.shape);
      finish(draft, homes_[input.id], coords, draft.builder().load(staged.buffer, type.dtype, staged.at(coords)));
    }
    program_.outputs = buffers_of(graph_.outputs());
    return std::move(program_);
  }

 private:
  Draft draft() const { return {graph_, homes_, seed_}; }

  int add_buffer(Buffer buffer) {
    program_.buffers.push_back(std::move(buffer));
    return static_cast<int>(program_.buffers.size()) - 1;
  }

  std::vector<int> buffers_of(const std::vector<Value>& values) const {
    std::vector<int> buffers;
    for (const Value value : values) {
      const Home& home = homes_[value.id];
      ensure(home && program_.buffers[home.buffer].origin != Origin::Temporary, "the host holds what it is given");
      buffers.push_back(home.buffer);
    }
    return buffers;
  }

  Home new_home(Origin origin, const Type& type, const Expr& address, bool constant) {
    return {add_buffer({origin, type, type.empty() ? 0 : address.range().hi + 1, constant}), address};
  }

  // The home of something of the host's.
  const Home& hold(Value value, Origin origin) {
    const Type& type = graph_.type(value);
    const Expr address = type.layout ? dot(dims_of(type.shape), type.layout->strides) : 0;
    return homes_[value.id] = new_home(origin, type, address, residences_[value.id].constant);
  }

  // The home of the result of a Place or Pack.
  const Home& destination(const Op& op) {
    const Value result = op.results[0];
    if (op.is<op::Place>()) return hold(result, Origin::Placed);
    return homes_[result.id] = new_home(Origin::Temporary, graph_.type(result), op.as<op::Pack>()->address,
                                        residences_[result.id].constant);
  }

  Home temporary(const Type& type, const std::vector<int>& order, bool constant) {
    return new_home(Origin::Temporary, {type.dtype, type.shape, std::nullopt, Form::Tensor, type.device},
                    dot(dims_of(type.shape), dense_strides(type.shape, order)), constant);
  }

  // Where to compute a stored value: where it is wanted anyway, or else laid out like what `draft` reads.
  Home choose_home(Value value, Draft& draft, const Coords& coords) {
    const Residence& residence = residences_[value.id];
    if (residence.destination != nullptr && !draft.kernel.tile && !homes_[residence.destination->results[0].id]) {
      const Home& home = destination(*residence.destination);
      return {home.buffer, home.at(residence.coords)};
    }
    return temporary(graph_.type(value), draft.dimension_order(coords, tiled_), residence.constant);
  }

  void emit(Draft& draft) {
    draft.kernel.body = without_dead_code(draft.builder().body());
    draft.kernel.locations = draft.locations();
    draft.kernel.prepare = std::ranges::all_of(draft.kernel.body, [&](const Instr& instr) {
      return instr.buffer < 0 || program_.buffers[instr.buffer].constant;
    });
    program_.tasks.emplace_back(normalize_loops(std::move(draft.kernel)));
  }

  void finish(Draft& draft, const Home& home, const Coords& coords, Id value) {
    draft.builder().store(home.buffer, home.at(coords), value);
    emit(draft);
  }

  void lower(const Op& op) {
    ensure(!op.is<op::Matmul>() && !op.is<op::Convolution>(), "contractions are rewritten before lowering");
    if (const auto* call = op.as<op::Call>()) {
      ensure(call->opaque, "only opaque calls reach lowering");
      for (const Value result : op.results) hold(result, Origin::Opaque);
      program_.tasks.emplace_back(OpaqueStep{call->id, call->name, buffers_of(op.operands), buffers_of(op.results)});
    } else if (const auto* alias = op.as<op::Alias>()) {
      const int base = buffers_of(op.operands)[0];
      program_.tasks.emplace_back(AliasStep{hold(op.results[0], Origin::Aliased).buffer, base, alias->byte_offset});
    } else if (op.is<op::Write>()) {
      stage_write(op);
    } else if (op.is<op::Place>() || op.is<op::Pack>()) {
      copy(op);
    } else if (op.is<op::Attention>()) {
      attention(op);
    } else if (op.is<op::Scatter>()) {
      scatter(op);
    } else if ((op.is<op::Reduce>() || op.is<op::Scan>() || op.is<op::Sort>()) && !is_unrolled(graph_, op)) {
      along_row(op);
    } else {
      for (const Value result : op.results) {
        if (!residences_[result.id].stored) continue;
        homes_[result.id] = op.is<op::Concat>() ? concat(op) : pointwise(result, result);
      }
    }
  }

  // Computes `source` into the home chosen for `value`.
  Home pointwise(Value source, Value value) {
    Draft draft = this->draft();
    const Coords coords = draft.parallel_loops(graph_.type(source).shape);
    const Id element = draft.element(source, coords);
    Home home = choose_home(value, draft, coords);
    finish(draft, home, coords, element);
    return home;
  }

  void copy(const Op& op) {
    const Value source = op.operands[0];
    const Value result = op.results[0];
    if (homes_[result.id]) return;  // The source was computed there.
    if (graph_.type(source).empty()) {
      destination(op);
      return;
    }
    Draft draft = this->draft();
    draft.note(op.location);
    const Coords coords = draft.parallel_loops(graph_.type(source).shape);
    const Id element = draft.element(source, coords);
    if (const auto* pack = op.as<op::Pack>()) {
      const Instr& load = draft.builder()[element];
      const Expr shift = load.index - Home{0, pack->address}.at(coords);
      if (draft.builder().body().size() == 1 && load.is<ins::Load>() && shift.is_constant()) {
        homes_[result.id] = {load.buffer, pack->address + shift};  // It lies that way already.
        return;
      }
    }
    finish(draft, destination(op), coords, element);
  }

  // The new value goes to a temporary first. Fusion removes it where it can prove that no write overtakes a read.
  void stage_write(const Op& op) {
    const Value input = op.operands[0];
    const Value value = op.operands[1];
    if (graph_.type(input).empty() || residences_[value.id].in_place) return;
    if (const Home& home = homes_[value.id]; home && program_.buffers[home.buffer].origin != Origin::Input &&
                                             program_.buffers[home.buffer].origin != Origin::Opaque) {
      writes_.emplace_back(input, home);
      return;
    }
    Draft draft = this->draft();
    draft.note(op.location);
    const Coords coords = draft.parallel_loops(graph_.type(value).shape);
    const Id element = draft.element(value, coords);
    writes_.emplace_back(input, temporary(graph_.type(value), draft.dimension_order(coords, tiled_), false));
    finish(draft, writes_.back().second, coords, element);
  }

  Home concat(const Op& op) {
    const int axis = op.as<op::Concat>()->axis;
    Home home;
    Expr start = 0;
    for (const Value part : op.operands) {
      Draft draft = this->draft();
      draft.note(op.location);
      const Shape& shape = graph_.type(part).shape;
      Coords coords = draft.parallel_loops(shape);
      const Id element = draft.element(part, coords);
      if (!home) home = choose_home(op.results[0], draft, coords);
      coords[axis] = coords[axis] + start;
      start = start + shape[axis];
      finish(draft, home, coords, element);
    }
    return home;
  }

  void scatter(const Op& op) {
    const op::Scatter& scatter = *op.as<op::Scatter>();
    const bool in_place = residences_[op.results[0].id].in_place;
    const Home home = in_place ? homes_[op.operands[0].id] : pointwise(op.operands[0], op.results[0]);
    // Updates cannot collide along a dimension that one coordinate of the target follows by itself.
    const Shape& shape = graph_.type(op.operands[1]).shape;
    std::vector<int> colliding;
    for (int dim = 0; dim < std::ssize(shape); ++dim) {
      const auto separates = [&](const std::optional<Expr>& direct) {
        return direct && direct->vars().size() == 1 && coefficient(*direct, VarKind::Dim, dim).value_or(0) != 0;
      };
      if (std::ranges::none_of(scatter.to.map, separates)) colliding.push_back(dim);
    }
    Draft draft = this->draft();
    draft.note(op.location);
    draft.kernel.scatters = true;
    const Coords coords = draft.loops(shape, colliding);
    const Shape& base = graph_.type(op.results[0]).shape;
    const std::span indices = std::span(op.operands).subspan(2);
    const Coords target = draft.address(scatter.to, base, indices, coords);
    const Id update = draft.element(op.operands[1], coords);
    // A bad index is clamped, which must not spoil an element of the caller's.
    const Id valid = in_place && scatter.to.fault ? draft.in_range(scatter.to, base, indices, coords) : kNoMask;
    draft.builder().add(
        {ins::Store{scatter.combine}, draft.builder()[update].dtype, {update}, home.at(target), home.buffer, valid});
    emit(draft);
    homes_[op.results[0].id] = home;
  }

  // Over [batch..., e, m], with the row [n, d].
  void attention(const Op& op) {
    const Value result = op.results[0];
    const DType dtype = graph_.type(result).dtype;
    const Shape& keys = graph_.type(op.operands[1]).shape;
    Draft draft = this->draft();
    draft.note(op.location);
    draft.kernel.tile = op.as<op::Attention>()->tile;
    ensure(draft.kernel.tile.has_value(), "attention is given a tile before lowering");
    const Coords coords = draft.parallel_loops(graph_.type(result).shape);
    const Coords row = draft.row_loops({keys.end() - 2, keys.end()});
    const auto element = [&](size_t operand, const Expr& first, const Expr& second) {
      Coords at(coords.begin(), coords.end() - 2);
      at.insert(at.end(), {first, second});
      const Id id = draft.element(op.operands[operand], at);
      return operand < 3 ? draft.builder().apply(Arith::Cast, dtype, {id}) : id;
    };
    std::vector<Id> arguments = {
        draft.builder().add({ins::Product{}, dtype, {element(1, row[0], row[1]), element(0, coords.back(), row[1])}})};
    for (size_t side = 3; side < op.operands.size(); ++side) arguments.push_back(element(side, coords.back(), row[0]));
    const Id mixed =
        draft.builder().add({ins::Attend{op.as<op::Attention>()->zero_if_masked},
                             dtype,
                             {draft.call(op.regions[0], arguments)[0], element(2, row[0], coords.end()[-2])}});
    homes_[result.id] = choose_home(result, draft, coords);
    tiled_.insert(homes_[result.id].buffer);
    finish(draft, homes_[result.id], coords, mixed);
  }

  // Reduce, Scan and Sort.
  void along_row(const Op& op) {
    const auto* reduce = op.as<op::Reduce>();
    const auto* scan = op.as<op::Scan>();
    const Shape& shape = graph_.type(op.operands[0]).shape;
    const std::vector<int> axes =
        reduce != nullptr ? reduce->axes : std::vector{scan != nullptr ? scan->axis : op.as<op::Sort>()->axis};
    Draft draft = this->draft();
    draft.note(op.location);
    Coords coords = draft.loops(shape, axes);
    Instr instr{ins::Index{}, graph_.type(op.results[0]).dtype};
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
      if (!residences_[result.id].used) continue;
      const Home& home = homes_[result.id] = choose_home(result, draft, coords);
      if (draft.kernel.tile) tiled_.insert(home.buffer);
      draft.builder().store(
          home.buffer, home.at(coords),
          number == 0 ? first : draft.builder().add({ins::Result{number}, graph_.type(result).dtype, {first}}));
    }
    emit(draft);
  }

  const Graph& graph_;
  std::vector<Residence> residences_;
  std::vector<Home> homes_;
  std::vector<std::pair<Value, Home>> writes_;  // Each written input, and where its new value waits.
  std::set<int> tiled_;                         // The buffers that hold contractions' results.
  int seed_ = 0;
  Program program_;
};

}  // namespace

Program lower(const Graph& graph) { return Lowering(graph).run(); }

}  // namespace spotweld::loops
