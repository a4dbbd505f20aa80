#include "aten/pull_back.h"

#include <algorithm>
#include <utility>

#include "aten/rules.h"
#include "aten/selection.h"
#include "graph/attributes.h"
#include "graph/regions.h"

namespace spotweld::aten {
namespace {

// Adds each element of `gradient` to the element of a tensor of zeros from which it was read.
Tensor add_at(const Shape& source, const Tensor& gradient, const op::Addressing& from, std::vector<Tensor> indices) {
  const Coords dims = dims_of(gradient.shape());
  Selection selection{from};
  auto next = indices.begin();
  for (std::optional<Expr>& entry : selection.addressing.map) {
    if (!entry) {
      selection.indices.push_back(*next++);
    } else if (std::ranges::count(dims, *entry) == 0) {  // Only along a plain coordinate do no two elements collide.
      selection.indices.push_back(iota(gradient.builder(), gradient.shape(), *std::exchange(entry, std::nullopt)));
    }
  }
  if (selection.indices.empty()) {
    selection.indices.push_back(
        iota(gradient.builder(), gradient.shape(), *std::exchange(selection.addressing.map.back(), std::nullopt)));
  }
  return scatter(literal(gradient, 0).expand(source), selection, gradient, Arith::Add);
}

Tensor transpose_view(const Shape& source, const Tensor& gradient, const Coords& map) {
  const Shape shape = gradient.shape();
  const Coords dims = dims_of(shape);
  if (element_count(shape) == element_count(source) && linearize(map, source) == linearize(dims, shape)) {
    return gradient.reshape(source);
  }
  // A permutation, with the axes that it repeats along summed.
  const Coords own = dims_of(source);
  Coords back(shape.size(), 0);
  Axes repeated = axis_range(0, gradient.rank());
  for (size_t k = 0; k < source.size(); ++k) {
    if (source[k] == 1) continue;
    const auto axis = static_cast<int>(std::ranges::find(dims, map[k]) - dims.begin());
    if (std::erase(repeated, axis) == 0 || shape[axis] != source[k]) {
      return add_at(source, gradient, {{map.begin(), map.end()}}, {});
    }
    back[axis] = own[k];
  }
  return sum(gradient, repeated).view(source, back);
}

// The gradient of operand `k`, or nothing where it is zero.
std::optional<Tensor> through(Arith arith, const std::vector<Tensor>& x, size_t k, const Tensor& gradient) {
  switch (arith) {
    case Arith::Cast: return gradient.to(arithmetic_type(x[0].dtype()));
    case Arith::Select: return k == 1 ? where(x[0], gradient, 0) : where(x[0], 0, gradient);
    case Arith::Min: return k == 0 ? where(x[0] < x[1], gradient, 0) : where(x[0] < x[1], 0, gradient);
    case Arith::Max: return k == 0 ? where(x[0] > x[1], gradient, 0) : where(x[0] > x[1], 0, gradient);
    case Arith::Neg: return -gradient;
    case Arith::Abs: return where(x[0] < 0, -gradient, gradient);
    case Arith::Add: return gradient;
    case Arith::Sub: return k == 0 ? gradient : -gradient;
    case Arith::Mul: return gradient * x[1 - k];
    case Arith::Fma: return k == 2 ? gradient : gradient * x[1 - k];
    case Arith::Div: return k == 0 ? gradient / x[1] : -gradient * (x[0] / x[1] / x[1]);
    case Arith::Floor:
    case Arith::Round: return std::nullopt;
    default: fail(ErrorKind::Unsupported, "its gradient needs that of {}", op::name_of(op::Elementwise{arith}));
  }
}

std::optional<Tensor> through(const Op& op, const std::vector<Tensor>& x, size_t k, const Tensor& gradient) {
  const Shape source = x[k].shape();
  if (const auto* apply = op.as<op::Elementwise>()) return through(apply->arith, x, k, gradient);
  if (const auto* view = op.as<op::View>()) return transpose_view(source, gradient, view->map);
  if (const auto* read = op.as<op::Gather>()) return add_at(source, gradient, read->from, {x.begin() + 1, x.end()});
  if (op.is<op::Check>()) return gradient;
  if (const auto* pad = op.as<op::Pad>()) {
    Coords map = dims_of(source);
    for (size_t axis = 0; axis < map.size(); ++axis) map[axis] = map[axis] + pad->before[axis];
    return gradient.view(source, map);
  }
  if (const auto* joined = op.as<op::Concat>()) {
    Expr start = 0;
    for (size_t part = 0; part < k; ++part) start = start + x[part].size(joined->axis);
    return gradient.slice(joined->axis, start, source[joined->axis]);
  }
  if (const auto* total = op.as<op::Reduce>(); total != nullptr && total->kind == op::Reduction::Sum) {
    Shape kept = source;
    for (const int axis : total->axes) kept[axis] = 1;
    return gradient.reshape(kept).expand(source);
  }
  fail(ErrorKind::Unsupported, "its gradient needs that of {}", op::name_of(op.kind));
}

std::vector<Value> differentiate(const Tensor& result, const Tensor& gradient, const std::vector<Tensor>& inputs) {
  const Graph& graph = result.builder().graph();
  const std::vector<Op> ops = graph.ops();  // A copy, because the graph grows.
  std::vector<bool> varies(graph.value_count());
  for (const Tensor& input : inputs) varies[input.value().id] = true;
  for (const Op& op : ops) {
    const bool any = std::ranges::any_of(op.operands, [&](Value operand) -> bool { return varies[operand.id]; });
    for (const Value made : op.results) varies[made.id] = any && is_float(graph.type(made).dtype);
  }

  std::vector<std::optional<Tensor>> gradients(varies.size());
  gradients[result.value().id] = gradient;
  for (auto op = ops.rbegin(); op != ops.rend(); ++op) {
    const std::optional<Tensor> given = gradients[op->results.at(0).id];
    std::vector<Tensor> operands;
    for (const Value operand : op->operands) operands.push_back(result.with(operand));
    for (size_t k = 0; given && k < operands.size(); ++k) {
      if (!varies[op->operands[k].id]) continue;
      std::optional<Tensor>& total = gradients[op->operands[k].id];
      if (const auto part = through(*op, operands, k, *given)) total = total ? *total + *part : *part;
    }
  }
  std::vector<Value> found;
  found.reserve(inputs.size());
  for (const Tensor& x : inputs) {
    found.push_back(gradients[x.value().id].value_or(literal(x.widened(), 0).expand(x.shape())).value());
  }
  return found;
}

}  // namespace

// The forward rule runs in a graph of its own, where no view reaches past the inputs to what they were made from.
std::vector<Tensor> pull_back(const Arguments& args, const std::string& forward, const Tensor& gradient,
                              const std::vector<std::string>& inputs) {
  Graph graph;
  Builder builder(graph);
  builder.set_location(args.builder().location());
  std::vector<Value> outer;
  std::vector<CallOperand> operands;
  const auto take = [&](const Tensor& tensor, const Type& type) {
    outer.push_back(tensor.value());
    const Strided inner{{builder, graph.add_input("", {tensor.dtype(), tensor.shape()})}, type};
    operands.push_back({inner, inner});
    return inner.elements;
  };
  op::Call call = args.call();
  for (const CallOperand& operand : args.operands()) take(operand.own.elements, operand.own.type);
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (args.has(inputs[k])) continue;
    call.arguments.push_back({inputs[k], {op::Argument::Operand{static_cast<int>(operands.size())}}});
    take(literal(gradient, 0).expand(args.results()[k].shape), args.results()[k]);
  }
  const std::vector<Type> result = {{gradient.dtype(), gradient.shape()}};
  const Tensor seed = take(gradient, result[0]).widened();

  Effects effects;
  const Arguments inner(builder, call, operands, result, effects);
  std::vector<Tensor> variables;
  variables.reserve(inputs.size());
  for (const std::string& name : inputs) variables.push_back(inner.tensor(name));
  graph.set_outputs(differentiate(apply_rule(forward, inner).at(0), seed, variables));

  std::vector<Tensor> gradients;
  for (const Value value : inline_region(args.builder(), graph, outer)) gradients.push_back(gradient.with(value));
  return gradients;
}

}  // namespace spotweld::aten
