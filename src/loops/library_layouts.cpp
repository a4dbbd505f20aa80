#include "loops/library_layouts.h"

#include <algorithm>
#include <numeric>

namespace spotweld::loops {
namespace {

constexpr int64_t kCudnnAlignment = 16;  // Bytes, of each tensor and of each row of attention.

const Type& type_at(const Graph& graph, const Op& op, size_t position) {
  return graph.type(position < op.operands.size() ? op.operands[position] : op.results[position - op.operands.size()]);
}

// A dimension of one element never moves, and keeps its stride from `dense`.
std::optional<Layout> as_strided(const Shape& shape, const Expr& address, const std::vector<Expr>& dense) {
  Layout layout{dense, address};
  const Coords dims = dims_of(shape);
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] == 1) continue;
    const std::optional<Expr> stride = slope(address, VarKind::Dim, dim);
    if (!stride || !stride->is_size() || stride->range().lo < 0) return std::nullopt;
    layout.strides[dim] = *stride;
    layout.offset = layout.offset - *stride * dims[dim];
  }
  return layout.offset.is_size() ? std::optional(layout) : std::nullopt;
}

// BLAS takes a matrix whose elements are adjacent along `inner`, and whose lines do not overlap.
bool runs_along(const Shape& shape, Layout& layout, int inner, int outer) {
  if (shape[inner] != 1 && layout.strides[inner] != 1) return false;
  if (shape[outer] != 1 && !always_at_most(shape[inner], layout.strides[outer])) return false;
  layout.strides[inner] = 1;
  if (shape[outer] == 1) layout.strides[outer] = shape[inner];
  return true;
}

}  // namespace

std::vector<int> library_order(const Graph& graph, const Op& op, size_t position) {
  const LibraryFunction& function = *op.as<op::Library>();
  std::vector<int> order(type_at(graph, op, position).shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (function.convolves() && type_at(graph, op, position).dtype != DType::F64) {  // As aten/cudnn.cpp packs them.
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());                // Channels last.
  }
  // The heads of each position lie together, as the projection that follows wants them.
  if (function.routine == LibraryRoutine::Attention && position == op.operands.size()) std::swap(order[1], order[2]);
  return order;
}

std::optional<Layout> library_layout(const Graph& graph, const Op& op, size_t position, const Expr& address) {
  const Type& type = type_at(graph, op, position);
  const std::vector<Expr> dense = dense_strides(type.shape, library_order(graph, op, position));
  std::optional<Layout> layout = as_strided(type.shape, address, dense);
  if (!layout || (layout->strides == dense && layout->offset == 0)) return layout;
  if (op.as<op::Library>()->is_builtin()) return position < op.operands.size() ? layout : std::nullopt;
  const auto aligned = [&](const Expr& e) { return mod(e * byte_size(type.dtype), kCudnnAlignment) == 0; };
  const LibraryRoutine routine = op.as<op::Library>()->routine;
  bool suits = layout->strides == dense;
  if (routine == LibraryRoutine::Matmul && type.rank() == 3) {
    suits = runs_along(type.shape, *layout, 2, 1) || (position < 2 && runs_along(type.shape, *layout, 1, 2));
  } else if (routine == LibraryRoutine::Attention && position <= op.operands.size()) {
    suits = layout->strides[3] == 1 && std::all_of(layout->strides.begin(), layout->strides.end() - 1,
                                                   [&](const Expr& stride) { return stride != 0 && aligned(stride); });
  }
  // cuBLASLt's epilogues read the bias as vectors.
  const bool anywhere = routine == LibraryRoutine::Matmul && type.rank() == 3;
  return suits && (anywhere || aligned(layout->offset)) ? layout : std::nullopt;
}

}  // namespace spotweld::loops
