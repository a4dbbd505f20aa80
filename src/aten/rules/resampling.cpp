// Resizing images, and sampling them at the points of a grid.
#include <algorithm>
#include <array>
#include <bit>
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
  Expr from = 0;
  Expr to = 0;
  bool align_corners = false;
  double scale = 0;             // As the caller gave it, if positive.
  std::function<bool()> snaps;  // Eager may ignore the scale of a nearest resize to the same or to twice the size.
};

using ResizeAxis = std::function<Tensor(const Tensor&, const Resize&)>;

// Source pixels for each pixel of the result, as a 0-d tensor in the precision that eager finds it in.
Tensor step_of(const Tensor& x, const Resize& resize) {
  const DType exact = x.dtype() == DType::F64 ? DType::F64 : DType::F32;
  const auto known = [&](double step) { return full(x.builder(), Scalar::of_float(exact, step)); };
  if (!resize.align_corners && resize.scale > 0) return known(1 / resize.scale);
  const Expr from = resize.align_corners ? (resize.from - 1) * min(resize.to - 1, 1) : resize.from;
  const Expr to = resize.align_corners ? max(resize.to - 1, 1) : resize.to;
  if (from.is_constant() && to.is_constant())
    return known(static_cast<double>(from.value()) / static_cast<double>(to.value()));
  return size_like(known(0), from) / size_like(known(0), to);
}

double known_step(const Tensor& x, const Resize& resize) {
  const std::optional<Scalar> step = step_of(x, resize).constant();
  if (!step) fail(ErrorKind::Unsupported, "its scale depends on sizes");
  return step->as_float();
}

// Eager has a second kernel, for small images and for those with several channels innermost. Its backward kernels
// find their pixels in the same way.
bool uses_channels_last_kernel(const Arguments& args) {
  if (args.has("grad_output")) return true;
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
    constexpr std::array kScaleNames = {"scales_w", "scales_h", "scales_d"};
    for (int axis = x.rank() - 1; axis >= 2; --axis) {
      const double scale = args.real(x.rank() == 3 ? "scales" : kScaleNames.at(x.rank() - 1 - axis), 0);
      x = method(x, {axis, x.size(axis), args.shape()[axis], args.flag("align_corners"), scale,
                     [&] { return uses_channels_last_kernel(args); }});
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
    // A power of two scales without rounding.
    const Expr factor = exact_quotient(resize.to, resize.from).value_or(0);
    if (factor.is_constant() && std::has_single_bit(static_cast<uint64_t>(factor.value()))) {
      const bool as_scaled = resize.scale <= 0 || resize.scale == static_cast<double>(factor.value());
      if (as_scaled || (factor.value() <= 2 && !from_centers && resize.snaps())) {
        return x.remap(resize.axis, resize.to, [&](const Expr& i) { return floor_div(i, factor); });
      }
    }
    const double offset = from_centers ? 0.5 : 0;
    const auto in_integers = [&](const Expr& i) {
      return floor_div((2 * i + (from_centers ? 1 : 0)) * resize.from, 2 * resize.to);
    };
    bool same = resize.from.is_constant() && resize.to.is_constant();
    const double step = same ? known_step(x, resize) : 0;
    for (int64_t i = 0; same && i < resize.to.value(); ++i) {
      const int64_t source = Scalar::of_float(exact, (static_cast<double>(i) + offset) * step).as_int();
      same = in_integers(i) == min(source, resize.from - 1);
    }
    if (same) return x.remap(resize.axis, resize.to, in_integers);
    if (resize.scale > 0 && !(resize.to - resize.from).is_constant() && !from_centers &&
        (may_equal(resize.to, resize.from) || may_equal(resize.to, 2 * resize.from)) &&
        resize.scale != std::floor(resize.scale)) {
      fail(ErrorKind::Unsupported, "sizes decide whether eager ignores its scale");
    }
    const Tensor source = (arange(x.builder(), resize.to).to(exact) + offset) * step_of(x, resize);
    return take_slices(x, resize.axis, source.to(DType::I32));
  };
}

Tensor source_coordinates(const Tensor& x, const Resize& resize) {
  const Tensor i = arange(x.builder(), resize.to).to(DType::I32).to(x.dtype());
  return resize.align_corners ? i * step_of(x, resize) : fma(i + 0.5, step_of(x, resize), -0.5);
}

Tensor linear(const Tensor& x, const Resize& resize) {
  if (resize.from == resize.to) return x;
  const Tensor coordinate = maximum(source_coordinates(x, resize), 0);
  const Tensor below = minimum(floor(coordinate), size_like(x, resize.from - 1));
  const Tensor t = minimum(coordinate - below, 1).along(resize.axis, x.rank());
  const Tensor index = below.to(DType::I32);
  const Tensor first = take_slices(x, resize.axis, index) * (1 - t);
  const Tensor blended = fma(take_slices(x, resize.axis, index + 1), t, first);
  if (!may_equal(resize.from, resize.to)) return blended;
  const Tensor copied = x.remap(resize.axis, resize.to, [&](const Expr& i) { return min(i, resize.from - 1); });
  return where(eq(iota(x.builder(), {}, resize.from - resize.to), 0), copied, blended);
}

Tensor cubic(const Tensor& x, const Resize& resize) {
  const Tensor coordinate = source_coordinates(x, resize);
  const Tensor below = minimum(floor(coordinate), size_like(x, resize.from - 1));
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
    const double step = known_step(x, resize);
    const double stretch = std::max(step, 1.0);
    const double support = radius * stretch;
    const Tensor center = (arange(x.builder(), resize.to).to(x.dtype()).unsqueeze(1) + 0.5) * step;
    const Tensor first = maximum(floor(center - support + 0.5), 0);
    const Tensor end = minimum(floor(center + support + 0.5), resize.from.value());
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
