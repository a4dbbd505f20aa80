#include "aten/windows.h"

#include <utility>

namespace spotweld::aten {

std::vector<Window> fixed_windows(const Arguments& args, int spatial) {
  const std::vector<int64_t> sizes = args.integers("kernel_size", spatial);
  const std::vector<int64_t> strides = args.integers("stride").empty() ? sizes : args.integers("stride", spatial);
  std::vector<Window> windows;
  windows.reserve(spatial);
  for (int k = 0; k < spatial; ++k) {
    windows.push_back({sizes[k], strides[k], args.integers("padding", spatial)[k],
                       args.has("dilation") ? args.integers("dilation", spatial)[k] : 1,
                       args.shape()[args.shape().size() - spatial + k]});
  }
  return windows;
}

Tensor slide(const Tensor& x, const std::vector<Window>& windows, const Scalar& fill) {
  const int rank = x.rank();
  const int spatial = static_cast<int>(windows.size());
  const int leading = rank - spatial;
  std::vector<Expr> before(rank, 0);
  std::vector<Expr> after(rank, 0);
  Shape shape = x.shape();
  for (int k = 0; k < spatial; ++k) {
    const Window& window = windows[k];
    const Expr reach = (window.count - 1) * window.stride + (window.size - 1) * window.dilation + 1;
    before[leading + k] = window.padding;
    after[leading + k] = max(reach - window.padding - shape[leading + k], 0);
    shape[leading + k] = window.count;
    shape.emplace_back(window.size);
  }
  Coords map = dims_of(shape);
  for (int k = 0; k < spatial; ++k) {
    map[leading + k] = map[leading + k] * windows[k].stride + map[rank + k] * windows[k].dilation;
  }
  map.resize(rank);
  return x.pad(before, after, fill).view(std::move(shape), std::move(map));
}

Tensor spread(const Tensor& x, int axis, int64_t step) {
  if (step == 1) return x;
  Shape shape = x.shape();
  shape[axis] = shape[axis] * step;
  const Tensor spaced = x.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1, {}).reshape(shape);
  return spaced.slice(axis, 0, shape[axis] - (step - 1));
}

Tensor overlap_add(const Tensor& windows, int axis, const Window& window, const Expr& length) {
  const int last = windows.rank() - 1;
  const int64_t stride = window.stride;
  if (stride > 1 && window.dilation > 1) {
    const Tensor dense = spread(windows, last, window.dilation);
    return overlap_add(dense, axis, {(window.size - 1) * window.dilation + 1, stride, window.padding}, length);
  }
  const int64_t covering = ceil_div(window.size, stride).value();
  const Expr beyond = max(ceil_div(length + window.padding, stride) - windows.size(axis), 0);
  const Tensor padded =
      windows.pad(axis, (covering - 1) * window.dilation, beyond, {}).pad(last, 0, covering * stride - window.size, {});
  Shape shape = windows.shape();
  shape[axis] = length;
  shape.back() = covering;
  Coords map = dims_of(shape);
  const Expr position = map[axis] + window.padding;
  map[axis] = floor_div(position, stride) + map.back() * window.dilation;
  map.back() = mod(position, stride) + (covering - 1 - map.back()) * stride;
  return sum(padded.view(shape, map), {last}).select(-1, 0);
}

Tensor spatial_positions(const Tensor& x, int rank) {
  const Shape all = x.shape();
  const Shape shape(all.end() - rank, all.end());
  return iota(x.builder(), shape, linearize(dims_of(shape), shape));
}

}  // namespace spotweld::aten
