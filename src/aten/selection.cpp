#include "aten/selection.h"

#include <algorithm>
#include <utility>

namespace spotweld::aten {
namespace {

op::Addressing addressing(std::vector<std::optional<Expr>> map, const Shape& source, const Bounds& bounds) {
  op::Addressing result{std::move(map), bounds.wrap};
  if (!bounds.error) return result;
  std::string axes;
  for (size_t k = 0; k < source.size(); ++k) {
    if (result.map[k]) continue;
    axes += fmt::format("{}dimension {} with size {}", axes.empty() ? "" : " or ", k, to_string(source[k]));
  }
  result.fault = Fault{*bounds.error, "index is out of bounds for " + axes};
  return result;
}

void require_index(const Tensor& index, const Bounds& bounds) {
  if (index.dtype() != DType::I64 && index.dtype() != DType::I32) {
    fail(bounds.error.value_or(ErrorKind::Internal), "indices must be int64 or int32, but got {}",
         name_of(index.dtype()));
  }
}

std::vector<Value> index_values(const Selection& selection) {
  std::vector<Value> values;
  values.reserve(selection.indices.size());
  for (const Tensor& index : selection.indices) values.push_back(index.value());
  return values;
}

}  // namespace

Selection elements_along(const Shape& source, int axis, const Tensor& index, const Bounds& bounds) {
  require_index(index, bounds);
  const Coords coords = dims_of(index.shape());
  std::vector<std::optional<Expr>> map(source.size());
  for (int k = 0; k < std::ssize(source); ++k) {
    if (k != axis) map[k] = source[k] == 1 ? Expr(0) : coords[k];
  }
  return {addressing(std::move(map), source, bounds), {index}};
}

Selection subscript(const Shape& source, const std::vector<std::optional<Tensor>>& indices, const Bounds& bounds) {
  const int rank = static_cast<int>(source.size());
  if (std::ssize(indices) > rank) fail(ErrorKind::Index, "too many indices for tensor of dimension {}", rank);
  Axes indexed;
  Axes whole;
  std::vector<Tensor> given;
  Shape block;
  for (int k = 0; k < rank; ++k) {
    const std::optional<Tensor> index = k < std::ssize(indices) ? indices[k] : std::nullopt;
    (index ? indexed : whole).push_back(k);
    if (!index) continue;
    require_index(*index, bounds);
    given.push_back(*index);
    block = broadcast_shapes(block, index->shape());
  }
  if (indexed.empty()) fail(ErrorKind::Unsupported, "it has no index tensor");

  // The indices' axes take the place of the indexed ones if those are adjacent, and otherwise come first.
  const int first = indexed.back() - indexed.front() + 1 == std::ssize(indexed) ? indexed.front() : 0;
  Shape shape;
  for (const int axis : whole) shape.push_back(source[axis]);
  shape.insert(shape.begin() + first, block.begin(), block.end());

  const Coords coords = dims_of(shape);
  std::vector<std::optional<Expr>> map(rank);
  for (int k = 0; k < std::ssize(whole); ++k) map[whole[k]] = coords[k < first ? k : k + block.size()];
  for (Tensor& index : given) {
    if (!block.empty()) index = index.expand(block).along(first, static_cast<int>(shape.size()));
    index = index.expand(shape);
  }
  return {addressing(std::move(map), source, bounds), std::move(given)};
}

Selection slices_along(const Shape& source, int axis, const Tensor& index, const Bounds& bounds) {
  std::vector<std::optional<Tensor>> indices(axis);
  indices.emplace_back(index);
  return subscript(source, indices, bounds);
}

std::optional<int> masked_axis(const std::vector<std::optional<Tensor>>& indices) {
  const auto mask =
      std::ranges::find_if(indices, [](const auto& index) { return index && !is_signed(index->dtype()); });
  if (mask == indices.end()) return std::nullopt;
  if (std::ranges::count_if(indices, [](const auto& index) { return index.has_value(); }) > 1) {
    fail(ErrorKind::Unsupported, "it mixes a mask with other indices");
  }
  return static_cast<int>(mask - indices.begin());
}

Shape masked_shape(Shape source, int axis, const Tensor& mask) {
  const auto covered = source.begin() + axis;
  if (axis + mask.rank() > std::ssize(source) || Shape(covered, covered + mask.rank()) != mask.shape()) {
    fail(ErrorKind::Index, "The shape of the mask {} does not match the shape of the indexed tensor {}",
         to_string(mask.shape()), to_string(source));
  }
  source.insert(source.erase(covered, covered + mask.rank()), mask.count());
  return source;
}

// Each goes to its rank among them, and the false ones to a spare place at the end.
Tensor true_positions(const Tensor& mask, const Expr& count) {
  const Tensor chosen = mask.to(DType::Bool).flatten();
  const Tensor taken = accumulate(op::Reduction::Sum, chosen.to(DType::I64), 0);
  const Tensor places = where(chosen, taken - 1, size_like(taken, count));
  const Tensor positions = iota(mask.builder(), {count + 1}, 0);
  return scatter(positions, slices_along(positions.shape(), 0, places), arange(mask.builder(), chosen.count()))
      .slice(0, 0, count);
}

Tensor take_slices(const Tensor& x, int axis, const Tensor& index) {
  return gather(x, slices_along(x.shape(), axis, index));
}

Tensor gather(const Tensor& source, const Selection& selection) {
  return source.with(source.builder().gather(source.value(), index_values(selection), selection.addressing));
}

std::pair<op::Reduction, Arith> named_reduction(std::string_view name) {
  if (name == "sum" || name == "add" || name == "mean") return {op::Reduction::Sum, Arith::Add};
  if (name == "prod" || name == "multiply") return {op::Reduction::Prod, Arith::Mul};
  if (name == "amax" || name == "max") return {op::Reduction::Max, Arith::Max};
  if (name == "amin" || name == "min") return {op::Reduction::Min, Arith::Min};
  fail(ErrorKind::Runtime, "reduce argument must be either sum, prod, mean, amax or amin, got {}", name);
}

Tensor scatter(const Tensor& base, const Selection& selection, const Tensor& updates, std::optional<Arith> combine) {
  const DType dtype = combine ? arithmetic_type(base.dtype()) : base.dtype();
  if (combine && dtype == DType::Bool)
    combine = combine == Arith::Add || combine == Arith::Max ? Arith::Or : Arith::And;
  const Value start = base.to(dtype).value();
  const Value values = updates.to(dtype).expand(selection.shape()).value();
  return base.with(
      base.builder().scatter(start, values, index_values(selection), op::Scatter{selection.addressing, combine}));
}

}  // namespace spotweld::aten
