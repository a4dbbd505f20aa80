// The chosen matrices are a tile's first operand, which is read one element at a time in any layout. So only the other
// operand is packed.
#include "cpu/plan_chosen.h"

#include "cpu/packing.h"
#include "cpu/tile.h"
#include "graph/chosen_matrices.h"

namespace spotweld::cpu {
namespace {

Value multiply_chosen(Builder& builder, const ChosenMatrices& chosen, Value second, const Target& target) {
  const Value first = choose_from(builder, chosen.stack(builder), chosen.choices(builder));
  Shape shape = builder.shape(first);
  const int rank = static_cast<int>(shape.size());
  shape.insert(shape.end() - 1, builder.shape(second).back());
  const auto& [rows, columns, depth] = std::tie(shape[rank - 2], shape[rank - 1], shape[rank]);
  std::optional<op::Tile> tile;
  if (rows != 1 && columns != 1 && depth != 1) {
    const DType dtype = builder.dtype(first);
    tile = choose_tile(ample_extent(rows), ample_extent(columns), arithmetic_type(dtype),
                       likely_extent(depth) * byte_size(dtype), target)
               .tile;
    second = pack_panels(builder, widen(builder, second), rank - 2, tile->lanes);
  }
  const Coords dims = dims_of(shape);
  const auto spread = [&](Value operand, int second_last, int last) {
    Coords map(dims.begin(), dims.end() - 3);
    map.insert(map.end(), {dims[second_last], dims[last]});
    return widen(builder, builder.view(operand, shape, std::move(map)));
  };
  const Value elements = spread(first, rank - 2, rank);
  return builder.dot(elements, spread(second, rank, rank - 1), {rank}, tile);
}

}  // namespace

std::optional<Value> plan_chosen_product(Builder& builder, Value a, Value b, const Target& target) {
  if (!is_float(builder.dtype(a))) return std::nullopt;
  if (const auto chosen = find_chosen_matrices(builder.graph(), a)) return multiply_chosen(builder, *chosen, b, target);
  if (!find_chosen_matrices(builder.graph(), b)) return std::nullopt;
  const auto chosen = find_chosen_matrices(builder.graph(), swap_last(builder, b));
  if (!chosen) return std::nullopt;
  return swap_last(builder, multiply_chosen(builder, *chosen, swap_last(builder, a), target));
}

}  // namespace spotweld::cpu
