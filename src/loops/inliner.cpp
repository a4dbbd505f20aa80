#include "loops/inliner.h"

#include <algorithm>

#include "graph/builder.h"
#include "support/hash.h"
#include "support/overloaded.h"

namespace spotweld::loops {
namespace {

// The result of `instr` that stands for `value`, a result of `op`.
Id result_for(BodyBuilder& builder, Id instr, const Op& op, Value value, DType dtype) {
  const int number = value.id - op.results[0].id;
  return number == 0 ? instr : builder.add({ins::Result{number}, dtype, {instr}});
}

Id apply(BodyBuilder& builder, const Graph& graph, const Op& op, Value value, std::vector<Id> operands) {
  const Id first = builder.apply(op.as<op::Elementwise>()->arith, graph.type(op.results[0]).dtype, std::move(operands));
  return result_for(builder, first, op, value, graph.type(value).dtype);
}

Arith step_of(op::Reduction kind) {
  switch (kind) {
    case op::Reduction::Sum: return Arith::Add;
    case op::Reduction::Prod: return Arith::Mul;
    case op::Reduction::Min:
    case op::Reduction::ArgMin: return Arith::Min;
    case op::Reduction::Max:
    case op::Reduction::ArgMax: return Arith::Max;
    case op::Reduction::Dot: break;
  }
  return Arith::Fma;
}

}  // namespace

Coords interleave(Coords kept, std::span<const int> axes, std::span<const Expr> reduced) {
  for (size_t k = 0; k < axes.size(); ++k) kept.insert(kept.begin() + axes[k], reduced[k]);
  return kept;
}

Shape select_axes(const Shape& shape, std::span<const int> axes) {
  Shape selected;
  for (const int axis : axes) selected.push_back(shape[axis]);
  return selected;
}

Combine lower_combine(const Graph& region) {
  BodyBuilder builder;
  std::vector<Id> ids(region.value_count());
  int number = 0;
  for (const Input& input : region.inputs()) {
    ids[input.value.id] = builder.add({ins::Parameter{number++}, region.type(input.value).dtype});
  }
  for (const Op& op : region.ops()) {
    ensure(op.is<op::Constant>() || op.is<op::Elementwise>(), "a scalar region holds elementwise ops");
    std::vector<Id> operands;
    for (const Value operand : op.operands) operands.push_back(ids[operand.id]);
    for (const Value result : op.results) {
      ids[result.id] = op.is<op::Constant>() ? builder.constant(op.as<op::Constant>()->value)
                                             : apply(builder, region, op, result, operands);
    }
  }
  Combine combine{builder.body(), {}};
  for (const Value output : region.outputs()) combine.results.push_back(ids[output.id]);
  return combine;
}

size_t Inliner::KeyHash::operator()(const Key& key) const {
  uint64_t hash = hash_combine(key.value.id, key.mask);
  for (const Expr& coordinate : key.coords) hash = hash_combine(hash, coordinate.hash());
  return hash;
}

void Inliner::note(const Location& location) {
  if (!location.file.empty() && std::ranges::count(locations_, location) == 0) locations_.push_back(location);
}

Id Inliner::element(Value value, const Coords& coords, Id mask) {
  const DType dtype = graph_.type(value).dtype;
  if (builder_.is_false(mask)) return builder_.constant(Scalar::of_int(dtype, 0));
  if (const Home& home = homes_[value.id]) return builder_.load(home.buffer, dtype, home.at(coords), mask);
  Key key{value, coords, mask};
  if (const auto known = known_.find(key); known != known_.end()) return known->second;
  const Op& op = *graph_.producer(value);
  note(op.location);
  const Id id = compute(op, value, coords, mask);
  known_.emplace(std::move(key), id);
  return id;
}

std::vector<Id> Inliner::elements(std::span<const Value> values, const Coords& coords, Id mask) {
  std::vector<Id> ids;
  for (const Value value : values) ids.push_back(element(value, coords, mask));
  return ids;
}

Id Inliner::compute(const Op& op, Value value, const Coords& coords, Id mask) {
  const Type& type = graph_.type(value);
  const auto zero = [&] { return builder_.constant(Scalar::of_int(DType::I64, 0)); };
  return std::visit(
      Overloaded{
          [&](const op::Constant& constant) { return builder_.constant(constant.value); },
          [&](const op::Undefined&) { return builder_.constant(Scalar::of_int(type.dtype, 0)); },
          [&](const op::Iota& iota) { return builder_.index(substitute(iota.value, VarKind::Dim, coords)); },
          [&](const op::Random& draw) { return random(draw, type.shape, coords); },
          [&](const op::Elementwise&) {
            return apply(builder_, graph_, op, value, elements(op.operands, coords, mask));
          },
          [&](const op::Check& check) {
            return builder_.add({check, type.dtype, elements(op.operands, coords, mask), 0, -1, mask});
          },
          [&](const op::View& view) {
            return element(op.operands[0], substitute(view.map, VarKind::Dim, coords), mask);
          },
          [&](const op::Pad&) { return pad(op, coords, mask); },
          [&](const op::Concat&) { return concat(op, coords, mask); },
          [&](const op::Reduce&) { return value == op.results[0] ? unrolled_reduction(op, coords, mask) : zero(); },
          [&](const op::Scan&) { return single_step_scan(op, value.id - op.results[0].id, coords, mask); },
          [&](const op::Sort&) { return zero(); },
          [&](const op::Search&) { return search(op, coords, mask); },
          [&](const op::Gather& gather) {
            const Value source = op.operands[0];
            const std::span indices = std::span(op.operands).subspan(1);
            return element(source, address(gather.from, graph_.type(source).shape, indices, coords, mask), mask);
          },
          [&](const auto&) -> Id { broken_invariant("an op that needs its own kernel has had one"); },
      },
      op.kind);
}

Coords Inliner::address(const op::Addressing& addressing, const Shape& shape, std::span<const Value> indices,
                        const Coords& coords, Id mask) {
  Coords target;
  auto index = indices.begin();
  for (const std::optional<Expr>& direct : addressing.map) {
    target.push_back(direct ? substitute(*direct, VarKind::Dim, coords)
                            : builder_.indirect(element(*index++, coords, mask), shape[target.size()], addressing.wrap,
                                                addressing.fault, mask));
  }
  return target;
}

Id Inliner::in_range(const op::Addressing& addressing, const Shape& shape, std::span<const Value> indices,
                     const Coords& coords) {
  Id valid = kNoMask;
  auto index = indices.begin();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (addressing.map[dim]) continue;
    const Id position = builder_.apply(Arith::Cast, DType::I64, {element(*index++, coords)});
    const Id lowest = builder_.index(addressing.wrap ? -shape[dim] : 0);
    valid = builder_.both(valid, builder_.apply(Arith::Le, DType::Bool, {lowest, position}));
    valid = builder_.both(valid, builder_.apply(Arith::Lt, DType::Bool, {position, builder_.index(shape[dim])}));
  }
  return valid;
}

Id Inliner::inside(const Expr& coordinate, const Expr& extent) {
  const Id above = builder_.holds(coordinate);
  return builder_.both(above, builder_.holds(extent - 1 - coordinate));
}

// Streams differ in their keys and elements in their counters, so a draw can be repeated wherever it is read.
Id Inliner::random(const op::Random& random, const Shape& shape, const Coords& coords) {
  const Id seed = builder_.load(seed_buffer_, DType::I64, 0);
  const Id stream = builder_.constant(Scalar::of_int(DType::I64, static_cast<int64_t>(hash_combine(0, random.stream))));
  const Id key = builder_.apply(Arith::Xor, DType::I64, {seed, stream});
  return builder_.apply(Arith::Philox, DType::I64, {key, builder_.index(linearize(coords, shape))});
}

Id Inliner::pad(const Op& op, const Coords& coords, Id mask) {
  const op::Pad& pad = *op.as<op::Pad>();
  const Shape& source = graph_.type(op.operands[0]).shape;
  const Shape& padded = graph_.type(op.results[0]).shape;
  Coords shifted;
  Id present = kNoMask;
  for (size_t k = 0; k < coords.size(); ++k) {
    shifted.push_back(coords[k] - pad.before[k]);
    if (source[k] != padded[k]) present = builder_.both(present, inside(shifted[k], source[k]));
  }
  const Id value = element(op.operands[0], shifted, builder_.both(mask, present));
  return present == kNoMask ? value : builder_.select(present, value, builder_.constant(pad.fill));
}

Id Inliner::concat(const Op& op, Coords coords, Id mask) {
  const int axis = op.as<op::Concat>()->axis;
  std::optional<Id> joined;
  for (const Value part : op.operands) {
    const Expr extent = graph_.type(part).shape[axis];
    const Id here = inside(coords[axis], extent);
    const Id value = element(part, coords, builder_.both(mask, here));
    joined = joined ? builder_.select(here, value, *joined) : value;
    coords[axis] = coords[axis] - extent;
  }
  return joined.value();
}

Id Inliner::unrolled_reduction(const Op& op, const Coords& coords, Id mask) {
  const op::Reduce& reduce = *op.as<op::Reduce>();
  const Type& source = graph_.type(op.operands[0]);
  const Shape row = select_axes(source.shape, reduce.axes);
  const Arith step = step_of(reduce.kind);
  // A sum starts from +0.0, as in eager, so that it is never -0.0.
  std::optional<Id> total;
  if (step == Arith::Add || step == Arith::Fma) total = builder_.constant(identity_of(reduce.kind, source.dtype));
  for (int64_t position = 0; position < element_count(row).value(); ++position) {
    std::vector<Id> terms = elements(op.operands, interleave(coords, reduce.axes, delinearize(position, row)), mask);
    if (step != Arith::Fma) {
      total = total ? builder_.apply(step, source.dtype, {*total, terms[0]}) : terms[0];
    } else if (is_float(source.dtype)) {
      total = builder_.apply(step, source.dtype, {terms[0], terms[1], total.value()});
    } else {
      total =
          builder_.apply(Arith::Add, source.dtype, {total.value(), builder_.apply(Arith::Mul, source.dtype, terms)});
    }
  }
  return total.value();
}

Id Inliner::single_step_scan(const Op& op, size_t result, const Coords& coords, Id mask) {
  std::vector<Id> parameters;
  for (const Scalar& initial : op.as<op::Scan>()->initial) parameters.push_back(builder_.constant(initial));
  for (const Id id : elements(op.operands, coords, mask)) parameters.push_back(id);
  return call(op.regions[0], parameters)[result];
}

std::vector<Id> Inliner::call(const Graph& region, const std::vector<Id>& arguments) {
  Combine combine = lower_combine(region);
  const std::vector<Id> ids = builder_.splice(combine.body, {}, [&](const Instr& instr) {
    const auto* parameter = instr.as<ins::Parameter>();
    return parameter != nullptr ? std::optional(arguments[parameter->number]) : std::nullopt;
  });
  for (Id& result : combine.results) result = ids[result];
  return combine.results;
}

Id Inliner::search(const Op& op, const Coords& coords, Id mask) {
  const Shape& shape = graph_.type(op.operands[0]).shape;
  const Home& home = homes_[op.operands[0].id];
  const int last = static_cast<int>(shape.size()) - 1;
  const std::optional<Expr> stride = slope(home.address, VarKind::Dim, last);
  ensure(home && stride, "a search's boundaries are evenly spaced in memory");
  Coords first(coords.begin(), coords.begin() + last);
  first.emplace_back(0);
  return builder_.add({ins::Search{op.as<op::Search>()->right, shape[last], stride.value_or(0)},
                       DType::I64,
                       {element(op.operands[1], coords, mask)},
                       home.at(first),
                       home.buffer,
                       mask});
}

}  // namespace spotweld::loops
