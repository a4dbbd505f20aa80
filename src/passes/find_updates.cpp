// PyTorch writes `cache[layer, :, i] = x` as an update of a view, which is then put back between the other slices.
// Taken literally, that copies all of the cache. So does a write through a reshaping view, and each `out[i] = x` of a
// loop.
#include <algorithm>
#include <set>

#include "graph/rewrite.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

// Updates of one tensor in a row. Fewer fuse with their readers, or become one kernel for each part.
constexpr int kMinChain = 4;
// A reshaped tensor's elements for each one that is updated. That scatter is serial, where a copy has threads and
// vectors.
constexpr int64_t kMinElementsPerUpdate = 8;

size_t position_of_input(const Graph& graph, Value value) {
  return std::ranges::find(graph.inputs(), value, &Input::value) - graph.inputs().begin();
}

// The positions of the inputs that the graph overwrites.
std::set<size_t> written_inputs(const Graph& graph) {
  std::set<size_t> written;
  for (const Op& op : graph.ops()) {
    if (op.is<op::Write>()) written.insert(position_of_input(graph, op.operands[0]));
  }
  return written;
}

// Whether the value is a region's state, a written input, or an update of either. The host's tensors have layouts.
bool is_state(const Graph& graph, Value value, const std::set<size_t>& written) {
  const Op* op = graph.producer(value);
  while (op != nullptr && op->is<op::Scatter>()) op = graph.producer(value = op->operands[0]);
  if (op != nullptr) return op->is<op::Branch>() || op->is<op::Loop>();
  return !graph.type(value).layout || written.contains(position_of_input(graph, value));
}

// For a view that only permutes dimensions, and adds or drops those of size 1, its coordinates in its source's.
std::optional<Coords> inverse_of(const op::View& view, const Shape& shape, const Shape& source) {
  if (element_count(shape) != element_count(source)) return std::nullopt;
  const Coords dims = dims_of(shape);
  const Coords source_dims = dims_of(source);
  Coords inverse;
  for (const Expr& dim : dims) {
    const size_t position = std::ranges::find(view.map, dim) - view.map.begin();
    if (dim != 0 && position == view.map.size()) return std::nullopt;
    inverse.push_back(dim == 0 ? Expr(0) : source_dims[position]);
  }
  return substitute(view.map, VarKind::Dim, inverse) == source_dims ? std::optional(inverse) : std::nullopt;
}

class Updater {
 public:
  Updater(Builder& builder, Value base) : builder_(builder), base_(base), result_(base) {}

  // The base with the parts in place of its elements, if some of those are what they replace. Element d of the joined
  // parts goes to at(d).
  std::optional<Value> run(const std::vector<Value>& parts, int axis, const Coords& at) {
    put_parts(parts, axis, at);
    return kept_ ? std::optional(result_) : std::nullopt;
  }

 private:
  void put_parts(const std::vector<Value>& parts, int axis, const Coords& at) {
    Expr start = 0;
    for (const Value part : parts) {
      const Shape shape = builder_.shape(part);
      Coords coords = dims_of(shape);
      coords[axis] = coords[axis] + start;
      start = start + shape[axis];
      put(part, substitute(at, VarKind::Dim, coords));
    }
  }

  // Makes element d of `value` the element at(d) of the result.
  void put(Value value, const Coords& at) {
    const Op* producer = builder_.graph().producer(value);
    if (producer != nullptr &&
        (producer->is<op::View>() || producer->is<op::Concat>() || producer->is<op::Scatter>())) {
      const Op op = *producer;  // The graph grows.
      if (const auto* concat = op.as<op::Concat>()) {
        put_parts(op.operands, concat->axis, at);
        return;
      }
      if (op.is<op::View>() ? put_view(op, at) : put_scatter(op, at)) return;
    }
    result_ = builder_.scatter(result_, value, {}, {{{at.begin(), at.end()}}});
  }

  bool put_view(const Op& op, const Coords& at) {
    const op::View& view = *op.as<op::View>();
    if (op.operands[0] == base_ && view.map == at) return kept_ = true;
    const std::optional<Coords> inverse =
        inverse_of(view, builder_.shape(op.results[0]), builder_.shape(op.operands[0]));
    if (inverse) put(op.operands[0], substitute(at, VarKind::Dim, *inverse));
    return inverse.has_value();
  }

  // An index keeps its meaning only in a dimension that the base has as it is.
  bool put_scatter(const Op& op, const Coords& at) {
    op::Scatter scatter = *op.as<op::Scatter>();
    const Shape shape = builder_.shape(op.results[0]);
    const Coords dims = dims_of(shape);
    Coords direct;
    for (const std::optional<Expr>& entry : scatter.to.map) direct.push_back(entry.value_or(0));
    const Coords composed = substitute(at, VarKind::Dim, direct);
    std::vector<std::optional<Expr>> map(composed.begin(), composed.end());
    auto previous = at.begin();
    for (size_t k = 0; k < dims.size(); ++k) {
      if (scatter.to.map[k]) continue;
      const auto found = std::find(previous, at.end(), dims[k]);
      if (found == at.end() || builder_.shape(base_)[found - at.begin()] != shape[k]) return false;
      map[found - at.begin()] = std::nullopt;
      previous = found + 1;
    }
    put(op.operands[0], at);
    scatter.to.map = std::move(map);
    result_ = builder_.scatter(result_, op.operands[1], {op.operands.begin() + 2, op.operands.end()}, scatter);
    return true;
  }

  Builder& builder_;
  Value base_;
  Value result_;
  bool kept_ = false;
};

// The tensors of this shape that the Concat's first and last parts are views of.
std::vector<Value> bases_of(const Graph& graph, const std::vector<Value>& parts, const Shape& shape) {
  std::vector<Value> bases;
  for (const Value part : {parts.front(), parts.back()}) {
    const Op* view = graph.producer(part);
    if (view != nullptr && view->is<op::View>() && graph.type(view->operands[0]).shape == shape)
      bases.push_back(view->operands[0]);
  }
  return bases;
}

// For each value, whether it is one of a long chain of Concats, each made of the one before.
std::vector<bool> find_chains(const Graph& graph) {
  std::vector<int> lengths(graph.value_count());
  std::vector<std::pair<Value, Value>> links;
  for (const Op& op : graph.ops()) {
    if (!op.is<op::Concat>()) continue;
    for (const Value base : bases_of(graph, op.operands, graph.type(op.results[0]).shape)) {
      lengths[op.results[0].id] = std::max(lengths[op.results[0].id], lengths[base.id] + 1);
      links.emplace_back(op.results[0], base);
    }
  }
  std::vector<bool> is_chained(graph.value_count());
  std::ranges::reverse(links);
  for (const auto& [result, base] : links) {
    if (is_chained[result.id] || lengths[result.id] >= kMinChain) is_chained[result.id] = is_chained[base.id] = true;
  }
  return is_chained;
}

bool is_reshape(const Graph& graph, const Op* op) {
  if (op == nullptr || !op->is<op::View>()) return false;
  const Shape& from = graph.type(op->operands[0]).shape;
  const Shape& to = graph.type(op->results[0]).shape;
  return element_count(from) == element_count(to) &&
         linearize(op->as<op::View>()->map, from) == linearize(dims_of(to), to);
}

// The same scatter on the tensor that it has reshaped. An index that is out of range gives one that is too.
Value scatter_before_reshape(Builder& builder, const Op& op, Value base) {
  const op::Scatter& scatter = *op.as<op::Scatter>();
  const Shape viewed = builder.shape(op.results[0]);
  const Shape shape = builder.shape(op.operands[1]);
  const auto number = [&](const Expr& value) { return builder.iota(shape, value); };
  const auto apply = [&](Arith arith, Value a, const Expr& b) { return builder.apply(arith, {a, number(b)}); };
  Value position = number(0);
  Value is_valid = builder.constant(Scalar::of_int(DType::Bool, 1), shape);
  auto next = op.operands.begin() + 2;
  for (size_t dim = 0; dim < viewed.size(); ++dim) {
    const std::optional<Expr>& direct = scatter.to.map[dim];
    Value index = direct ? number(*direct) : builder.cast(*next++, DType::I64);
    if (!direct) {
      const Value wrapped = scatter.to.wrap ? apply(Arith::Add, index, viewed[dim]) : index;
      const Value given = builder.apply(Arith::Select, {apply(Arith::Lt, index, 0), wrapped, index});
      index = apply(Arith::Max, apply(Arith::Min, given, viewed[dim] - 1), 0);
      is_valid = builder.apply(Arith::And, {is_valid, builder.apply(Arith::Eq, {index, given})});
    }
    position = builder.apply(Arith::Add, {apply(Arith::Mul, position, viewed[dim]), index});
  }
  const Shape sizes = builder.shape(base);
  std::vector<Value> indices(sizes.size());
  for (size_t dim = sizes.size(); dim-- > 0;) {
    indices[dim] = apply(Arith::Rem, position, sizes[dim]);
    position = apply(Arith::TruncDiv, position, sizes[dim]);
  }
  if (scatter.to.fault) indices[0] = builder.apply(Arith::Select, {is_valid, indices[0], number(-1)});
  const op::Addressing to{.map = std::vector<std::optional<Expr>>(sizes.size()), .fault = scatter.to.fault};
  return builder.scatter(base, op.operands[1], std::move(indices), {to, scatter.combine});
}

// For an update of a reshaped state that is reshaped back to `shape`.
std::optional<Value> update_before_reshape(Builder& builder, Value updated, const Shape& shape,
                                           const std::set<size_t>& written) {
  const Graph& graph = builder.graph();
  if (graph.producer(updated) == nullptr || shape.empty() || element_count(shape).range().lo <= 0) return std::nullopt;
  const Op op = *graph.producer(updated);  // The graph grows.
  const auto is_few = [&](const Expr& count) {
    return estimate(count) * kMinElementsPerUpdate <= estimate(element_count(shape));
  };
  if (op.is<op::Scatter>()) {
    const Op* view = graph.producer(op.operands[0]);
    if (!is_reshape(graph, view) || !is_few(element_count(builder.shape(op.operands[1])))) return std::nullopt;
    const Value base = view->operands[0];
    if (builder.shape(base) != shape || !is_state(graph, base, written)) return std::nullopt;
    return scatter_before_reshape(builder, op, base);
  }
  if (!op.is<op::Concat>()) return std::nullopt;
  const Shape viewed = builder.shape(updated);
  for (const Value base : bases_of(graph, op.operands, shape)) {
    Expr changed = 0;
    for (const Value part : op.operands) {
      if (bases_of(graph, {part}, shape).empty()) changed = changed + element_count(builder.shape(part));
    }
    if (!is_few(changed) || !is_state(graph, base, written)) continue;
    const Coords at = delinearize(linearize(dims_of(viewed), viewed), shape);
    if (const auto result = Updater(builder, base).run(op.operands, op.as<op::Concat>()->axis, at)) return result;
  }
  return std::nullopt;
}

}  // namespace

Graph find_updates(const Graph& graph) {
  const std::set<size_t> written = written_inputs(graph);
  const std::vector<bool> is_chained = find_chains(graph);
  const auto rule = [&](Builder& builder, const Op& op,
                        const std::vector<Value>& parts) -> std::optional<std::vector<Value>> {
    if (is_reshape(graph, &op)) {
      const auto updated = update_before_reshape(builder, parts[0], graph.type(op.results[0]).shape, written);
      return updated ? std::optional(std::vector{*updated}) : std::nullopt;
    }
    if (!op.is<op::Concat>()) return std::nullopt;
    const Shape& shape = graph.type(op.results[0]).shape;
    for (const Value base : bases_of(builder.graph(), parts, shape)) {
      const bool is_worth_it = is_chained[op.results[0].id] || is_state(builder.graph(), base, written);
      // `x[i] += y` ends by assigning the slice to itself, which leaves the base.
      const auto is_own = [&](Value part) { return !bases_of(builder.graph(), {part}, shape).empty(); };
      if (!is_worth_it && !std::ranges::all_of(parts, is_own)) continue;
      const auto updated = Updater(builder, base).run(parts, op.as<op::Concat>()->axis, dims_of(shape));
      if (updated && (is_worth_it || updated == base)) return {{*updated}};
    }
    return std::nullopt;
  };
  return rewrite(graph, rule);
}

}  // namespace spotweld
