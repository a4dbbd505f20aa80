// Sliding windows over the trailing axes of a tensor, for pooling, convolution and unfolding.
#pragma once

#include <cstdint>
#include <vector>

#include "aten/arguments.h"
#include "aten/tensor.h"

namespace spotweld::aten {

// Along one axis.
struct Window {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  Expr count = 1;  // Of the window's positions.
};

// A pooling operator's, which have as many positions as its first result has elements.
std::vector<Window> fixed_windows(const Arguments& args, int spatial);

// [leading..., spatial...] -> [leading..., position..., place in window...], with `fill` beyond the edges.
Tensor slide(const Tensor& x, const std::vector<Window>& windows, const Scalar& fill);

// Adds windows that overlap back together, along an `axis` of their positions, which becomes `length` long. The last
// axis holds the places in a window. Each element reads the few windows that cover it, which fuses.
Tensor overlap_add(const Tensor& windows, int axis, const Window& window, const Expr& length);

// Puts `step - 1` zeros between neighbours.
Tensor spread(const Tensor& x, int axis, int64_t step);

// Each element's position in row-major order over the last `rank` axes of `x`, in the shape of those axes.
Tensor spatial_positions(const Tensor& x, int rank);

}  // namespace spotweld::aten
