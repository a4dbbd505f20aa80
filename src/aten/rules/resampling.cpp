// Resizing images, and sampling them at the points of a grid.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "aten/rules.h"
#include "aten/selection.h"
#include "aten/strided.h"

namespace spotweld::aten {
namespace {

// The slope parameters of eager's cubic kernels.
constexpr double kCubicSlope = -0.75;
constexpr double kAntialiasedCubicSlope = -0.5;

Tensor cubic_near(const Tensor& t, double a) { return ((a + 2) * t - (a + 3)) * t * t + 1; }
Tensor cubic_far(const Tensor& t, double a) { return ((a * t - 5 * a) * t + 8 * a) * t - 4 * a; }

// For the four samples around a point that is `t` past the second.
std::array<Tensor, 4> cubic_weights(const Tensor& t) {
  return {cubic_far(t + 1, kCubicSlope), cubic_near(t, kCubicSlope), cubic_near(1 - t, kCubicSlope),
          cubic_far(2 - t, kCubicSlope)};
}

// One axis of a resize.
struct Resize {
  int axis = 0;
  int64_t from = 0;
  int64_t to = 0;
  bool align_corners = false;
  bool snaps = false;  // Eager ignores the scale of a nearest resize to the same or to twice the size.
  double step = 0;     // Source pixels for each pixel of the result.
};

using ResizeAxis = std::function<Tensor(const Tensor&, const Resize&)>;

// Eager has a second kernel, for small images and for those with several channels innermost.
bool uses_channels_last_kernel(const Arguments& args) {
  const Type& type = args.operand("self").own.type;
  const int rank = type.rank();
  if (rank == 4 && (args.shape()[2] + args.shape()[3]).value() <= 128) return true;
  Axes order = axis_range(1, rank);
  order[0] = 0;
  order.push_back(1);
  const Coords coords = dims_of(type.shape);
  return rank > 3 && type.shape[1].value() > 3 &&
         dot(coords, layout_of(type).strides) == dot(coords, dense_strides(type.shape, order));
}

// Every method is separable. The last axis goes first, since its reads are the scattered ones.
Rules::Rule resize_with(const ResizeAxis& method, bool interpolates) {
  return [method, interpolates](const Arguments& args) {
    if (interpolates || args.dtype() != DType::U8) require_float(args.self());
    Tensor x = interpolates ? args.promoted("self") : args.self();
    const DType exact = args.dtype() == DType::F64 ? DType::F64 : DType::F32;
    constexpr std::array kScaleNames = {"scales_w", "scales_h", "scales_d"};
    for (int axis = x.rank() - 1; axis >= 2; --axis) {
      Resize resize{axis, x.size(axis).value(), args.shape()[axis].value(), args.flag("align_corners"),
                    uses_channels_last_kernel(args)};
      const double scale = args.real(x.rank() == 3 ? "scales" : kScaleNames.at(x.rank() - 1 - axis), 0);
      const auto from = static_cast<double>(resize.from);
      const auto to = static_cast<double>(resize.to);
      const double step = resize.align_corners ? (to > 1 ? (from - 1) / (to - 1) : 0)
                          : scale > 0          ? 1 / scale
                                               : from / to;
      resize.step = Scalar::of_float(exact, step).as_float();
      x = method(x, resize);
    }
    return x;
  };
}

Tensor take_slices(const Tensor& x, int axis, const Tensor& index) {
  return gather(x, slices_along(x.shape(), axis, index));
}

// Eager finds the nearest pixel in floating point. Where integer arithmetic finds the same ones, a view does.
ResizeAxis nearest(bool from_centers) {
  return [from_centers](const Tensor& x, const Resize& resize) {
    const DType exact = x.dtype() == DType::F64 ? DType::F64 : DType::F32;
    if (resize.snaps && !from_centers && (resize.to == resize.from || resize.to == 2 * resize.from)) {
      return x.remap(resize.axis, resize.to, [&](const Expr& i) { return floor_div(i, resize.to / resize.from); });
    }
    const double offset = from_centers ? 0.5 : 0;
    const auto in_integers = [&](const Expr& i) {
      return floor_div((2 * i + (from_centers ? 1 : 0)) * resize.from, 2 * resize.to);
    };
    bool same = true;
    for (int64_t i = 0; i < resize.to && same; ++i) {
      const int64_t source = Scalar::of_float(exact, (static_cast<double>(i) + offset) * resize.step).as_int();
      same = in_integers(i) == std::min(source, resize.from - 1);
    }
    if (same) return x.remap(resize.axis, resize.to, in_integers);
    return take_slices(x, resize.axis,
                       ((arange(x.builder(), resize.to).to(exact) + offset) * resize.step).to(DType::I32));
  };
}

Tensor source_coordinates(const Tensor& x, const Resize& resize) {
  const Tensor i = arange(x.builder(), resize.to).to(DType::I32).to(x.dtype());
  return resize.align_corners ? i * resize.step : fma(i + 0.5, resize.step, -0.5);
}

Tensor linear(const Tensor& x, const Resize& resize) {
  if (resize.from == resize.to) return x;
  const Tensor coordinate = maximum(source_coordinates(x, resize), 0);
  const Tensor below = minimum(floor(coordinate), resize.from - 1);
  const Tensor t = minimum(coordinate - below, 1).along(resize.axis, x.rank());
  const Tensor index = below.to(DType::I32);
  const Tensor first = take_slices(x, resize.axis, index) * (1 - t);
  return fma(take_slices(x, resize.axis, index + 1), t, first);
}

Tensor cubic(const Tensor& x, const Resize& resize) {
  const Tensor coordinate = source_coordinates(x, resize);
  const Tensor below = minimum(floor(coordinate), resize.from - 1);
  const std::array<Tensor, 4> weights = cubic_weights(minimum(coordinate - below, 1));
  Tensor result = literal(x, 0);
  for (int k = 0; k < 4; ++k) {
    const Tensor sample = take_slices(x, resize.axis, below.to(DType::I32) + (k - 1));
    result = fma(sample, weights.at(k).along(resize.axis, x.rank()), result);
  }
  return result;
}

// Stretches a filter of this radius over the source pixels that one pixel of the result covers.
ResizeAxis antialiased(int radius, Tensor (*filter)(const Tensor& distance)) {
  return [radius, filter](const Tensor& x, const Resize& resize) {
    if (resize.from == resize.to) return x;
    const double stretch = std::max(resize.step, 1.0);
    const double support = radius * stretch;
    const Tensor center = (arange(x.builder(), resize.to).to(x.dtype()).unsqueeze(1) + 0.5) * resize.step;
    const Tensor first = maximum(floor(center - support + 0.5), 0);
    const Tensor end = minimum(floor(center + support + 0.5), resize.from);
    const Tensor source = first + arange(x.builder(), 2 * static_cast<int64_t>(std::ceil(support)) + 1).to(x.dtype());
    const Tensor inside = source < end;
    const Tensor weights = where(inside, filter(abs((source - center + 0.5) * (1 / stretch))), 0);
    const Tensor total = sum(weights, {1});
    const Tensor shares = (weights / where(eq(total, 0), 1, total)).along(resize.axis, x.rank() + 1);
    // Spare taps repeat the last pixel, so that a NaN beyond the filter stays out of the sum.
    const Tensor samples = take_slices(x, resize.axis, minimum(source, end - 1).to(DType::I32));
    return sum(samples * shares, {resize.axis + 1}).select(resize.axis + 1, 0);
  };
}

Tensor triangle_filter(const Tensor& t) { return maximum(1 - t, 0); }

Tensor cubic_filter(const Tensor& t) {
  return where(t < 1, cubic_near(t, kAntialiasedCubicSlope), where(t < 2, cubic_far(t, kAntialiasedCubicSlope), 0));
}

Tensor lanczos_filter(const Tensor& t) {
  const Tensor angle = t * std::numbers::pi;
  return where(eq(t, 0), 1, where(t < 3, sin(angle) * sin(angle / 3) * 3 / (angle * angle), 0));
}

// The values of eager's arguments to grid_sampler.
enum class Interpolation : uint8_t { Linear, Nearest, Cubic };
enum class Beyond : uint8_t { Zeros, Border, Reflection };

// Brings a pixel coordinate inside an axis of `size` pixels, unless zeros lie beyond it.
Tensor fold_inside(const Arguments& args, Tensor coordinate, int64_t size) {
  const auto beyond = static_cast<Beyond>(args.integer("padding_mode"));
  if (beyond == Beyond::Zeros) return coordinate;
  if (beyond == Beyond::Reflection && size > 1) {
    const double low = args.flag("align_corners") ? 0 : -0.5;
    const double period = 2 * (static_cast<double>(size - 1) - 2 * low);
    const Tensor distance = abs(coordinate - low);
    const Tensor rest = distance - floor(distance / period) * period;
    coordinate = minimum(rest, period - rest) + low;
  }
  return where(coordinate > 0, minimum(coordinate, size - 1), 0);
}

struct Tap {
  Tensor pixel;  // A whole number, perhaps outside the image.
  Tensor weight;
};

std::vector<Tap> grid_taps(const Arguments& args, const Tensor& normalized, int64_t size) {
  const auto extent = static_cast<double>(size);
  const Tensor point =
      args.flag("align_corners") ? (normalized + 1) * ((extent - 1) / 2) : fma(normalized + 1, extent / 2, -0.5);
  const auto interpolation = static_cast<Interpolation>(args.integer("interpolation_mode"));
  const Tensor coordinate = interpolation == Interpolation::Cubic ? point : fold_inside(args, point, size);
  const Tensor below = floor(coordinate);
  const Tensor t = coordinate - below;
  switch (interpolation) {
    case Interpolation::Linear: return {{below, 1 - t}, {below + 1, t}};
    case Interpolation::Nearest: return {{elementwise(Arith::Round, {coordinate}), literal(t, 1)}};
    case Interpolation::Cubic: break;
  }
  std::vector<Tap> taps;
  for (const Tensor& weight : cubic_weights(t)) {
    taps.push_back({fold_inside(args, below + (std::ssize(taps) - 1), size), weight});
  }
  return taps;
}

// The weighted sum over every choice of one tap for each axis that `chosen` has no index for yet.
Tensor blend(const Tensor& x, const std::vector<std::vector<Tap>>& taps, const Selection& chosen,
             const Tensor& inside) {
  const size_t axis = chosen.indices.size();
  if (axis == taps.size()) return where(inside, gather(x, chosen).widened(), 0);
  Tensor total = literal(taps[axis][0].weight, -0.0);
  for (const Tap& tap : taps[axis]) {
    Selection next = chosen;
    Shape shape = tap.pixel.shape();
    shape[1] = x.size(1);
    next.indices.push_back(tap.pixel.to(DType::I32).expand(shape));
    const Tensor valid = (tap.pixel >= 0) & (tap.pixel < x.size(2 + static_cast<int>(axis)).value());
    const Tensor sample = blend(x, taps, next, inside & valid);
    total = fma(sample, tap.weight, total);
  }
  return total;
}

Tensor grid_sample(const Arguments& args) {
  const Tensor x = args.tensor("input");
  require_float(x);
  require_same_dtype(x, args.tensor("grid"));
  const int spatial = x.rank() - 2;
  const Tensor grid = args.promoted("grid").unsqueeze(1);
  const Coords coords = dims_of(args.shape());
  Selection start{{{coords[0], coords[1]}}};
  start.addressing.map.resize(x.rank());
  std::vector<std::vector<Tap>> taps;
  taps.reserve(spatial);
  for (int k = 0; k < spatial; ++k)
    taps.push_back(grid_taps(args, grid.select(-1, spatial - 1 - k), x.size(2 + k).value()));
  return blend(x, taps, start, full(args.builder(), Scalar::of_int(DType::Bool, 1)));
}

}  // namespace

void add_resampling_rules(Rules& rules) {
  rules.add("upsample_nearest1d upsample_nearest2d upsample_nearest3d", resize_with(nearest(false), false));
  rules.add("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
            resize_with(nearest(true), false));
  rules.add("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", resize_with(linear, true));
  rules.add("upsample_bicubic2d", resize_with(cubic, true));
  rules.add("_upsample_bilinear2d_aa", resize_with(antialiased(1, triangle_filter), true));
  rules.add("_upsample_bicubic2d_aa", resize_with(antialiased(2, cubic_filter), true));
  rules.add("_upsample_lanczos2d_aa", resize_with(antialiased(3, lanczos_filter), true));
  rules.add("grid_sampler_2d grid_sampler_3d", grid_sample);
}

}  // namespace spotweld::aten
