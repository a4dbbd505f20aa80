#include "loops/lowering/draft.h"

#include <algorithm>
#include <numeric>

#include "loops/reindex.h"

namespace spotweld::loops {

Coords Draft::parallel_loops(const Shape& shape) {
  Coords coords = row_loops(shape);
  kernel.parallel = kernel.rank();
  return coords;
}

Coords Draft::row_loops(const Shape& shape) {
  Coords coords;
  for (const Expr& extent : shape) {
    coords.push_back(Expr::counter(VarKind::Loop, kernel.rank(), extent));
    if (extent != 1) kernel.extents.push_back(extent);
  }
  return coords;
}

Coords Draft::loops(const Shape& shape, std::span<const int> axes) {
  Shape kept = shape;
  for (size_t k = axes.size(); k-- > 0;) kept.erase(kept.begin() + axes[k]);
  Coords coords = parallel_loops(kept);
  return interleave(std::move(coords), axes, row_loops(select_axes(shape, axes)));
}

std::vector<int> Draft::dimension_order(const Coords& coords, const std::set<int>& tiled) {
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

}  // namespace spotweld::loops
