// Backward operators that lack a good decomposition. Those of convolution and attention are beside their rules.
#include <utility>

#include "aten/pull_back.h"
#include "aten/rules.h"
#include "aten/selection.h"
#include "aten/windows.h"

namespace spotweld::aten {
namespace {

constexpr int64_t kMaxOverlappingWindows = 9;  // The longest sum that is unrolled.

// Each window's gradient goes to the element that was its largest.
Tensor max_pool_backward(const Arguments& args, int spatial) {
  const Tensor x = args.self();
  const Tensor gradient = args.tensor("grad_output");
  const Axes axes = axis_range(x.rank() - spatial, x.rank());
  Shape planes = x.shape();
  planes.resize(x.rank() - spatial);
  Shape windows = planes;
  planes.push_back(x.count(axes));
  windows.push_back(gradient.count(axes));
  const Selection largest = elements_along(planes, x.rank() - spatial, args.tensor("indices").reshape(windows));
  return scatter(literal(x, 0).expand(planes), largest, gradient.reshape(windows), Arith::Add).reshape(x.shape());
}

// Where each element lies in few windows, it asks each whether it was the largest. Unlike a scatter, that fuses.
Tensor fixed_max_pool_backward(const Arguments& args, int spatial) {
  const Tensor x = args.self();
  const int rank = x.rank();
  const std::vector<Window> windows = fixed_windows(args, spatial);
  std::vector<Expr> before(rank, 0);
  std::vector<Expr> after(rank, 0);
  Shape shape = x.shape();
  for (const Window& window : windows)
    shape.push_back(ceil_div((window.size - 1) * window.dilation + 1, window.stride));
  if (element_count(std::span(shape).subspan(rank)).value() > kMaxOverlappingWindows || x.empty()) {
    return max_pool_backward(args, spatial);
  }
  Coords map = dims_of(shape);
  for (int k = 0, axis = rank - spatial; k < spatial; ++k, ++axis) {
    const auto last_window = [&](const Expr& element) {
      return floor_div(element + windows[k].padding, windows[k].stride);
    };
    before[axis] = shape[rank + k] - 1;
    after[axis] = max(last_window(shape[axis] - 1) + 1 - args.tensor("indices").size(axis), 0);
    map[axis] = last_window(map[axis]) + map[rank + k];
  }
  map.resize(rank);
  const auto around = [&](const Tensor& pooled) { return pooled.pad(before, after, {}).view(shape, map); };
  const Coords dims = dims_of(shape);
  const Tensor own = iota(
      x.builder(), shape,
      linearize(std::span(dims).subspan(rank - spatial, spatial), std::span(shape).subspan(rank - spatial, spatial)));
  const Tensor shares = where(eq(around(args.tensor("indices")), own), around(args.tensor("grad_output")).widened(), 0);
  return sum(shares, axis_range(rank, rank + spatial)).reshape(x.shape());
}

Tensor unfold_backward(const Arguments& args) {
  const Tensor windows = args.promoted("grad_in");
  if (args.shape().empty()) return windows;
  const int axis = args.axis("dim", windows.rank() - 1);
  const int64_t step = args.integer("step");
  if (step <= 0) fail(ErrorKind::Runtime, "step is {} but must be > 0", step);
  if (windows.empty()) return literal(windows, 0);
  return overlap_add(windows, axis, {args.integer("size"), step}, args.shape()[axis]);
}

// The weight is v * g / |v|, with the norm over all axes but `dim`.
Results weight_norm_backward(const Arguments& args) {
  const Tensor gradient = args.tensor("grad_w").widened();
  const Tensor v = args.tensor("saved_v").widened();
  Axes others = axis_range(0, v.rank());
  std::erase(others, args.axis("dim", v.rank()));
  const Tensor along = sum(gradient * v, others);
  const Tensor norm = args.tensor("saved_norms").widened().reshape(along.shape());
  const Tensor scale = args.tensor("saved_g").widened().reshape(along.shape()) / norm;
  return {scale * (gradient - v * (along / (norm * norm))), along / norm};
}

Tensor hardshrink_backward(const Arguments& args) {
  const Tensor x = args.promoted("self");
  const Tensor limit = args.promoted("lambd");
  return where((x >= -limit) & (x <= limit), 0, args.promoted("grad_out"));
}

}  // namespace

void add_gradient_rules(Rules& rules) {
  using Args = const Arguments&;
  const auto derive = [&](const std::string& forward, const std::vector<std::string>& inputs = {"self"}) {
    rules.add(forward + "_backward", [name = "aten." + forward + ".default", inputs](Args args) {
      require_float(args.tensor("grad_output"));
      return pull_back(args, name, args.tensor("grad_output"), inputs);
    });
  };
  for (const int n : {1, 2, 3}) {
    for (const char* family : {"upsample_nearest", "_upsample_nearest_exact", "reflection_pad", "replication_pad"}) {
      derive(fmt::format("{}{}d", family, n));
    }
  }
  for (const char* method : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
                             "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "_upsample_lanczos2d_aa"}) {
    derive(method);
  }
  for (const int n : {2, 3}) {
    derive(fmt::format("avg_pool{}d", n));
    derive(fmt::format("_adaptive_avg_pool{}d", n));
    derive(fmt::format("grid_sampler_{}d", n), {"input", "grid"});
    rules.add(fmt::format("max_pool{}d_with_indices_backward", n),
              [n](Args args) { return fixed_max_pool_backward(args, n); });
    rules.add(fmt::format("adaptive_max_pool{0}d_backward fractional_max_pool{0}d_backward", n),
              [n](Args args) { return max_pool_backward(args, n); });
  }
  rules.add("_weight_norm_interface_backward", weight_norm_backward);
  rules.add("unfold_backward", unfold_backward);
  rules.add("hardshrink_backward", hardshrink_backward);
}

}  // namespace spotweld::aten
