// Elements of a tensor chosen by index tensors: what gathers read and scatters write.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "aten/tensor.h"

namespace spotweld::aten {

// How indices are checked. The default clamps, for indices that a rule has computed itself.
struct Bounds {
  std::optional<ErrorKind> error = std::nullopt;  // What eager raises for an index out of range.
  bool wrap = false;                              // A negative index counts from the end.
};

struct Selection {
  op::Addressing addressing;
  std::vector<Tensor> indices;  // All in the selection's shape.
  Shape shape() const { return indices.at(0).shape(); }
};

// As torch.gather: `index` has the rank of `source`, and gives the coordinate along `axis`. Axes of the source that
// have size 1 broadcast.
Selection elements_along(const Shape& source, int axis, const Tensor& index, const Bounds& bounds = {});

// As source[indices], where nullopt is a whole axis.
Selection subscript(const Shape& source, const std::vector<std::optional<Tensor>>& indices, const Bounds& bounds = {});

// As torch.index_select, but that the axes of `index`, however many, replace `axis`.
Selection slices_along(const Shape& source, int axis, const Tensor& index, const Bounds& bounds = {});

// The position of the mask among the indices, if there is one. A mask beside other indices is Unsupported.
std::optional<int> masked_axis(const std::vector<std::optional<Tensor>>& indices);
// `source` with the axes that a mask covers, from `axis` on, merged into one.
Shape masked_shape(Shape source, int axis, const Tensor& mask);

// The row-major positions of the mask's true elements, of which there are `count`.
Tensor true_positions(const Tensor& mask, const Expr& count);

Tensor gather(const Tensor& source, const Selection& selection);
// The gather of `slices_along`, with clamped indices.
Tensor take_slices(const Tensor& x, int axis, const Tensor& index);
inline Tensor rows_at(const Tensor& x, const Tensor& index) { return take_slices(x, 0, index); }

// What one of eager's names, such as "amax", accumulates. A "mean" is a sum, still to be divided.
std::pair<op::Reduction, Arith> named_reduction(std::string_view name);

// `updates` broadcasts to the selection's shape. Half types combine in F32, and the result is then F32.
Tensor scatter(const Tensor& base, const Selection& selection, const Tensor& updates,
               std::optional<Arith> combine = std::nullopt);

}  // namespace spotweld::aten
