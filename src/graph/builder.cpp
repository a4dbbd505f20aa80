#include "graph/builder.h"

#include <algorithm>

#include "graph/type_rules.h"

namespace spotweld {
namespace {

bool is_empty(const Shape& shape) { return std::ranges::find(shape, Expr(0)) != shape.end(); }

// Gives coordinates that were made for a larger shape the ranges of `domain`.
Expr over(const Expr& e, const Shape& domain) {
  const auto is_wider = [&](const Var& var) {
    if (var.kind != VarKind::Dim || static_cast<size_t>(var.id) >= domain.size()) return false;
    const Expr extent = greatest(Expr(var)) + 1;
    return extent != domain[var.id] && always_at_most(domain[var.id], extent);
  };
  if (std::ranges::none_of(e.vars(), is_wider)) return e;
  return substitute(e, [&](const Var& var) -> std::optional<Expr> {
    if (!is_wider(var)) return std::nullopt;
    return Expr::counter(VarKind::Dim, var.id, domain[var.id]);
  });
}

op::Addressing over(op::Addressing addressing, const Shape& domain) {
  for (std::optional<Expr>& entry : addressing.map) {
    if (entry) entry = is_empty(domain) ? 0 : over(*entry, domain);
  }
  return addressing;
}

// The expressions `inner` at the coordinates `outer`, unless one grows too complex.
std::optional<Coords> compose(Coords inner, const Coords& outer) {
  for (Expr& e : inner) {
    e = substitute(e, VarKind::Dim, outer);
    if (e.complexity() > kMaxMapComplexity) return std::nullopt;
  }
  return inner;
}

// The map of a reshape. Runs of dimensions with equal products are mapped apart, which keeps the expressions small
// even where sizes are symbolic.
Coords reshape_map(std::span<const Expr> from, std::span<const Expr> to) {
  const Coords dims = dims_of(to);
  Coords map;
  size_t to_begin = 0;
  for (size_t from_end = 1; from_end <= from.size(); ++from_end) {
    const auto run = from.subspan(map.size(), from_end - map.size());
    const Expr count = element_count(run);
    size_t length = 0;
    Expr product = 1;
    while (to_begin + length < to.size() && product != count) product = product * to[to_begin + length++];
    if (product != count && from_end < from.size()) continue;
    const Expr position = linearize(std::span(dims).subspan(to_begin, length), to.subspan(to_begin, length));
    for (const Expr& e : delinearize(position, run)) map.push_back(e);
    to_begin += length;
  }
  return map;
}

}  // namespace

// An op that obeys its contract and is not yet in the graph.
struct Builder::Draft {
  op::Kind kind;
  std::vector<Value> operands;
  std::vector<Type> types;
  std::vector<Graph> regions;
};

Builder::Draft Builder::draft(op::Kind kind, std::vector<Value> operands, const Type& stated,
                              std::vector<Graph> regions) const {
  std::vector<Type> types = result_types(*graph_, kind, operands, {&stated, 1}, regions);
  return {std::move(kind), std::move(operands), std::move(types), std::move(regions)};
}

std::vector<Value> Builder::append(Draft op) {
  return graph_
      ->add_op(std::move(op.kind), std::move(op.operands), std::move(op.types), location_, std::move(op.regions))
      .results;
}

std::vector<Value> Builder::append_unless_empty(Draft op, std::optional<Scalar> fill) {
  const auto empty = [&](Value value) { return is_empty(graph_->type(value).shape); };
  if (!is_empty(op.types.front().shape) && std::ranges::none_of(op.operands, empty)) return append(std::move(op));
  std::vector<Value> results;
  results.reserve(op.types.size());
  for (const Type& type : op.types) {
    results.push_back(filled(results.empty() && fill ? *fill : Scalar::of_int(type.dtype, 0), type));
  }
  return results;
}

Value Builder::filled(Scalar value, const Type& like) { return append(draft(op::Constant{value}, {}, like))[0]; }

Value Builder::constant(Scalar value, Shape shape) { return filled(value, {.shape = std::move(shape)}); }

Value Builder::undefined(DType dtype, Shape shape) {
  return append_unless_empty(draft(op::Undefined{}, {}, {dtype, std::move(shape)}))[0];
}

Value Builder::iota(Shape shape, Expr value) {
  value = is_empty(shape) ? 0 : over(value, shape);
  if (value.is_constant()) return constant(Scalar::of_int(DType::I64, value.value()), std::move(shape));
  return append(draft(op::Iota{std::move(value)}, {}, {.shape = std::move(shape)}))[0];
}

Value Builder::random(Shape shape, int64_t stream) {
  return append_unless_empty(draft(op::Random{stream}, {}, {.shape = std::move(shape)}))[0];
}

Value Builder::apply(Arith arith, std::vector<Value> operands) {
  const Signature signature = info(arith).signature;
  ensure(signature != Signature::Convert && signature != Signature::Split, "casts and frexp have their own methods");
  return append_unless_empty(draft(op::Elementwise{arith}, std::move(operands)))[0];
}

Value Builder::cast(Value source, DType to) {
  return dtype(source) == to ? source : append_unless_empty(draft(op::Elementwise{Arith::Cast}, {source}, {to}))[0];
}

Value Builder::bitcast(Value source, DType to) {
  return dtype(source) == to ? source : append_unless_empty(draft(op::Elementwise{Arith::Bitcast}, {source}, {to}))[0];
}

std::pair<Value, Value> Builder::frexp(Value source) {
  const std::vector<Value> results = append_unless_empty(draft(op::Elementwise{Arith::Frexp}, {source}));
  return {results[0], results[1]};
}

Value Builder::check(Value value, Value ok, Fault fault) {
  return append_unless_empty(draft(op::Check{std::move(fault)}, {value, ok}))[0];
}

Value Builder::view(Value source, Shape shape, Coords map) {
  const Type type = {.dtype = dtype(source), .shape = std::move(shape)};
  if (is_empty(type.shape)) return filled(Scalar::of_int(type.dtype, 0), type);
  for (Expr& e : map) e = over(e, type.shape);
  Draft op = draft(op::View{map}, {source}, type);
  if (type.shape == graph_->type(source).shape && map == dims_of(type.shape)) return source;
  if (const Op* producer = graph_->producer(source)) {
    if (const auto* inner = producer->as<op::Constant>()) return filled(inner->value, type);
    if (const auto* inner = producer->as<op::Iota>()) {
      if (const auto value = compose({inner->value}, map)) return iota(type.shape, value->front());
    }
    if (const auto* inner = producer->as<op::View>()) {
      if (auto both = compose(inner->map, map)) return view(producer->operands[0], type.shape, *std::move(both));
    }
  }
  return append(std::move(op))[0];
}

Value Builder::reshape(Value source, Shape shape) {
  const Shape from = this->shape(source);
  if (const Expr surplus = element_count(from) - element_count(shape); surplus.is_constant() && surplus != 0) {
    fail(ErrorKind::Internal, "broken invariant: {} cannot be reshaped to {}", to_string(from), to_string(shape));
  }
  Coords map = is_empty(shape) ? Coords() : reshape_map(from, shape);
  return view(source, std::move(shape), std::move(map));
}

Value Builder::permute(Value source, const std::vector<int>& order) {
  const Shape from = shape(source);
  std::vector<int> sorted = order;
  std::ranges::sort(sorted);
  ensure(order.size() == from.size(), "a permutation names each dimension once");
  Shape to(from.size());
  Coords map(from.size());
  for (int k = 0; k < std::ssize(order); ++k) ensure(sorted[k] == k, "a permutation names each dimension once");
  for (int k = 0; k < std::ssize(order); ++k) {
    to[k] = from[order[k]];
    map[order[k]] = Expr::counter(VarKind::Dim, k, to[k]);
  }
  return view(source, std::move(to), std::move(map));
}

Value Builder::broadcast(Value source, Shape shape) {
  const Shape from = this->shape(source);
  const auto stretches = [](const Expr& size, const Expr& to) { return size == 1 || size == to; };
  if (from.size() > shape.size() || !std::equal(from.rbegin(), from.rend(), shape.rbegin(), stretches)) {
    fail(ErrorKind::Internal, "broken invariant: {} cannot be broadcast to {}", to_string(from), to_string(shape));
  }
  Coords map = counters(VarKind::Dim, from, static_cast<int>(shape.size() - from.size()));  // 0 where the size is 1.
  return view(source, std::move(shape), std::move(map));
}

Value Builder::slice(Value source, int axis, const Expr& start, const Expr& length, const Expr& step) {
  Shape to = shape(source);
  ensure(static_cast<size_t>(axis) < to.size(), "a slice's axis is out of range");
  to[axis] = length;
  Coords map = dims_of(to);
  map[axis] = start + map[axis] * step;
  return view(source, std::move(to), std::move(map));
}

Value Builder::pad(Value source, const std::vector<Expr>& before, const std::vector<Expr>& after, Scalar fill) {
  const Shape from = shape(source);
  ensure(before.size() == from.size() && after.size() == from.size(), "padding needs two amounts for each dimension");
  ensure(fill.dtype() == dtype(source), "a pad's fill has another dtype than its source");
  Type type = {.shape = from};
  Shape kept = from;
  Coords map(from.size());
  op::Pad pad{before, fill};
  for (int k = 0; k < std::ssize(from); ++k) {
    type.shape[k] = before[k] + from[k] + after[k];
    kept[k] = max(min(before[k], 0) + from[k] + min(after[k], 0), 0);
    map[k] = Expr::counter(VarKind::Dim, k, kept[k]) - min(before[k], 0);
    pad.before[k] = max(before[k], 0);
  }
  if (is_empty(kept)) return filled(fill, type);
  const Value cropped = view(source, kept, std::move(map));
  return kept == type.shape ? cropped : append(draft(std::move(pad), {cropped}, type))[0];
}

Value Builder::concat(const std::vector<Value>& parts, int axis) {
  Draft op = draft(op::Concat{axis}, parts);
  std::erase_if(op.operands, [&](Value part) { return is_empty(graph_->type(part).shape); });
  return op.operands.size() == 1 ? op.operands[0] : append_unless_empty(std::move(op))[0];
}

std::vector<Value> Builder::reduction(op::Reduce reduce, std::vector<Value> operands) {
  std::ranges::sort(reduce.axes);
  Draft op = draft(reduce, std::move(operands));
  const Value source = op.operands[0];
  const Type type = op.types[0];
  const bool single = std::ranges::all_of(reduce.axes, [&](int axis) { return graph_->type(source).shape[axis] == 1; });
  // A sum of floats starts from +0.0, so it is not its one term when that is -0.0.
  const bool adds = reduce.kind == op::Reduction::Dot || (reduce.kind == op::Reduction::Sum && is_float(type.dtype));
  if (!single || adds) return append_unless_empty(std::move(op), identity_of(reduce.kind, type.dtype));
  std::vector<Value> results = {reshape(source, type.shape)};
  if (op.types.size() == 2) results.push_back(filled(Scalar::of_int(DType::I64, 0), type));
  return results;
}

Value Builder::reduce(op::Reduction kind, Value source, std::vector<int> axes) {
  const std::vector<Value> results = reduction({kind, std::move(axes)}, {source});
  ensure(results.size() == 1, "ArgMin and ArgMax need arg_reduce");
  return results[0];
}

std::pair<Value, Value> Builder::arg_reduce(op::Reduction kind, Value source, std::vector<int> axes) {
  const std::vector<Value> results = reduction({kind, std::move(axes)}, {source});
  ensure(results.size() == 2, "arg_reduce is for ArgMin and ArgMax");
  return {results[0], results[1]};
}

Value Builder::dot(Value a, Value b, std::vector<int> axes, std::optional<op::Tile> tile) {
  return reduction({op::Reduction::Dot, std::move(axes), tile}, {a, b})[0];
}

std::vector<Value> Builder::scan(std::vector<Value> sources, op::Scan scan, Graph combine) {
  return append_unless_empty(draft(std::move(scan), std::move(sources), {}, {std::move(combine)}));
}

Value Builder::codelet(std::vector<Value> sources, Graph body) {
  return append_unless_empty(draft(op::Codelet{}, std::move(sources), {}, {std::move(body)}))[0];
}

Value Builder::sort(Value keys, op::Sort sort) { return append_unless_empty(draft(sort, {keys}))[0]; }

Value Builder::search(Value boundaries, Value values, bool right) {
  return append_unless_empty(draft(op::Search{right}, {boundaries, values}))[0];
}

// An index has nothing to be clamped to in a dimension that turns out empty.
void Builder::require_target(const op::Addressing& addressing, const Shape& target, const Shape& domain) {
  for (size_t k = 0; k < target.size() && k < addressing.map.size(); ++k) {
    if (addressing.map[k] || target[k].is_constant()) continue;
    require(min(element_count(domain), 1), target[k],
            addressing.fault.value_or(Fault{ErrorKind::Index, "an empty tensor is indexed"}));
  }
}

Value Builder::gather(Value source, std::vector<Value> indices, op::Addressing from) {
  ensure(!indices.empty(), "a gather needs an index operand");
  const Shape domain = shape(indices[0]);
  from = over(std::move(from), domain);
  if (!from.fault) {  // Nothing may be raised, so a source that turns out empty reads as zeros.
    Shape spare = shape(source);
    for (size_t k = 0; k < spare.size(); ++k)
      spare[k] = from.map.at(k) || spare[k].is_constant() ? 0 : max(1 - spare[k], 0);
    if (spare != Shape(spare.size()))
      source = pad(source, Shape(spare.size()), spare, Scalar::of_int(dtype(source), 0));
  }
  require_target(from, shape(source), domain);
  indices.insert(indices.begin(), source);
  const Value result = append_unless_empty(draft(op::Gather{from}, std::move(indices)))[0];
  if (!from.fault || is_empty(domain) || !is_empty(shape(source))) return result;
  return check(result, filled(Scalar::of_int(DType::Bool, 0), graph_->type(result)), *from.fault);
}

Value Builder::scatter(Value base, Value updates, std::vector<Value> indices, op::Scatter scatter) {
  scatter.to = over(std::move(scatter.to), shape(updates));
  require_target(scatter.to, shape(base), shape(updates));
  indices.insert(indices.begin(), {base, updates});
  Draft op = draft(std::move(scatter), std::move(indices));
  return is_empty(shape(updates)) ? base : append_unless_empty(std::move(op))[0];
}

Value Builder::matmul(Value a, Value b) { return append_unless_empty(draft(op::Matmul{}, {a, b}))[0]; }

Value Builder::convolution(Value input, Value weight, op::Convolution convolution) {
  return append_unless_empty(draft(std::move(convolution), {input, weight}))[0];
}

std::vector<Value> Builder::attention(std::vector<Value> operands, op::Attention attention, Graph score) {
  return append(draft(attention, std::move(operands), {}, {std::move(score)}));
}

std::vector<Value> Builder::quantize(Value source) { return append(draft(op::Quantize{}, {source})); }

Value Builder::quantized_dot(std::vector<Value> operands, op::QuantizedDot dot) {
  return append(draft(dot, std::move(operands)))[0];
}

std::vector<Value> Builder::library(op::Library library, std::vector<Value> operands, const Type& result) {
  return append(draft(std::move(library), std::move(operands), result));
}

std::vector<Value> Builder::branch(Value index, std::vector<Value> operands, std::vector<Graph> arms) {
  operands.insert(operands.begin(), index);
  return append(draft(op::Branch{}, std::move(operands), {}, std::move(arms)));
}

std::vector<Value> Builder::loop(Value go, std::vector<Value> state, const std::vector<Value>& operands, Graph body) {
  state.insert(state.begin(), go);
  state.insert(state.end(), operands.begin(), operands.end());
  return append(draft(op::Loop{}, std::move(state), {}, {std::move(body)}));
}

Value Builder::pack(Value source, Expr address) {
  const Shape domain = shape(source);
  address = is_empty(domain) ? 0 : over(address, domain);
  return append_unless_empty(draft(op::Pack{std::move(address)}, {source}))[0];
}

Value Builder::place(Value source, std::vector<Expr> strides, bool complex) {
  const Type type = {dtype(source), shape(source), Layout{std::move(strides), 0, complex}};
  return append(draft(op::Place{}, {source}, type))[0];
}

Value Builder::alias(Value base, const Type& type, Expr byte_offset) {
  return append(draft(op::Alias{std::move(byte_offset)}, {base}, type))[0];
}

void Builder::write(Value input, Value value) {
  Draft op = draft(op::Write{}, {input, value});
  if (!is_empty(shape(input))) append(std::move(op));
}

void Builder::require(const Expr& low, const Expr& high, const Fault& fault) {
  if (always_at_most(low, high)) return;
  if (low.is_constant() && high.is_constant()) throw Error(fault.kind, fault.message);
  append(draft(op::Require{high - low, fault}, {}));
}

void Builder::require_equal(const Expr& a, const Expr& b, const Fault& fault) {
  require(a, b, fault);
  require(b, a, fault);
}

Scalar identity_of(op::Reduction kind, DType dtype) {
  switch (kind) {
    case op::Reduction::Prod: return Scalar::of_int(dtype, 1);
    case op::Reduction::Min:
    case op::Reduction::ArgMin: return Scalar::highest(dtype);
    case op::Reduction::Max:
    case op::Reduction::ArgMax: return Scalar::lowest(dtype);
    case op::Reduction::Sum:
    case op::Reduction::Dot: break;
  }
  return Scalar::of_int(dtype, 0);
}

}  // namespace spotweld
