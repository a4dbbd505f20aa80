#include "graph/chosen_matrices.h"

#include <algorithm>

namespace spotweld {
namespace {

bool uses_dims(std::span<const Expr> coords, int first, int end) {
  return std::ranges::any_of(coords, [&](const Expr& e) {
    return std::ranges::any_of(
        e.vars(), [&](const Var& var) { return var.kind == VarKind::Dim && first <= var.id && var.id < end; });
  });
}

// Moves `value` and `coords` back through a view, if there is one.
void look_through_view(const Graph& graph, Value& value, Coords& coords) {
  const Op* op = graph.producer(value);
  if (op == nullptr || !op->is<op::View>()) return;
  coords = substitute(op->as<op::View>()->map, VarKind::Dim, coords);
  value = op->operands[0];
}

}  // namespace

Value ChosenMatrices::choices(Builder& builder) const {
  const Value given = builder.view(index, batch_shape, index_map);
  const Shape count = {stack_shape[0]};
  return builder.gather(builder.iota(count, dims_of(count)[0]), {given},
                        {{std::nullopt}, addressing.wrap, addressing.fault});
}

std::optional<ChosenMatrices> find_chosen_matrices(const Graph& graph, Value matrices) {
  const Shape& shape = graph.type(matrices).shape;
  const int batch = static_cast<int>(shape.size()) - 2;
  Coords coords = dims_of(shape);
  look_through_view(graph, matrices, coords);
  const Op* op = graph.producer(matrices);
  if (op == nullptr || !op->is<op::Gather>() || op->operands.size() != 2) return std::nullopt;
  ChosenMatrices chosen{op->operands[0],           {}, {}, op->operands[1], {shape.begin(), shape.end() - 2}, coords,
                        op->as<op::Gather>()->from};
  look_through_view(graph, chosen.index, chosen.index_map);
  if (uses_dims(chosen.index_map, batch, batch + 2)) return std::nullopt;

  const std::vector<std::optional<Expr>>& map = chosen.addressing.map;
  const Expr count = graph.type(chosen.source).shape[std::ranges::find(map, std::optional<Expr>()) - map.begin()];
  chosen.stack_shape = {count, shape[batch], shape[batch + 1]};
  const Coords in_stack = dims_of(chosen.stack_shape);
  Coords renamed(batch, 0);
  renamed.insert(renamed.end(), in_stack.begin() + 1, in_stack.end());
  for (const std::optional<Expr>& direct : map) {
    const Expr at = direct ? substitute(*direct, VarKind::Dim, coords) : 0;
    if (uses_dims({&at, 1}, 0, batch)) return std::nullopt;
    chosen.stack_map.push_back(direct ? substitute(at, VarKind::Dim, renamed) : in_stack[0]);
  }
  return count.range().lo > 0 ? std::optional(chosen) : std::nullopt;
}

Value choose_from(Builder& builder, Value stack, Value choices) {
  Shape shape = builder.shape(choices);
  const auto batch = std::ssize(shape);
  const Shape whole = builder.shape(stack);
  shape.insert(shape.end(), whole.begin() + 1, whole.end());
  const Coords at = dims_of(shape);
  op::Addressing from{{std::nullopt}};
  from.map.insert(from.map.end(), at.begin() + batch, at.end());
  return builder.gather(stack, {builder.view(choices, shape, {at.begin(), at.begin() + batch})}, std::move(from));
}

bool chooses_matrices(const Graph& graph, const Op& op) {
  const auto* gather = op.as<op::Gather>();
  if (gather == nullptr || gather->from.fault || op.operands.size() != 2) return false;
  const std::vector<std::optional<Expr>>& map = gather->from.map;
  const Type& type = graph.type(op.results[0]);
  const int first = type.rank() + 1 - static_cast<int>(map.size());
  Value index = op.operands[1];
  Coords coords = dims_of(type.shape);
  if (map.size() < 3 || map[0] || first < 0 || !std::equal(map.begin() + 1, map.end(), coords.begin() + first))
    return false;
  look_through_view(graph, index, coords);
  return !uses_dims(coords, first, type.rank());
}

}  // namespace spotweld
