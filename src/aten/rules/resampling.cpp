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
constexpr int kMaxFractionBits = 22;  // Of the weights with which eager resizes bytes.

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

// The lengths whose ratio is the step, unless the caller gave a scale.
std::pair<Expr, Expr> spanned_lengths(const Resize& resize) {
  if (!resize.align_corners) return {resize.from, resize.to};
  return {(resize.from - 1) * min(resize.to - 1, 1), max(resize.to - 1, 1)};
}

// Source pixels for each pixel of the result, as a 0-d tensor in the precision that eager finds it in.
Tensor step_of(const Tensor& x, const Resize& resize) {
  const DType exact = x.dtype() == DType::F64 ? DType::F64 : DType::F32;
  const auto known = [&](double step) { return full(x.builder(), Scalar::of_float(exact, step)); };
  if (!resize.align_corners && resize.scale > 0) return known(1 / resize.scale);
  const auto [from, to] = spanned_lengths(resize);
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
Rules::Rule resize_with(const ResizeAxis& for_floats, bool interpolates, const ResizeAxis& for_bytes = nullptr) {
  return [for_floats, interpolates, for_bytes](const Arguments& args) {
    const bool has_bytes = args.dtype() == DType::U8 && (!interpolates || for_bytes != nullptr);
    if (!has_bytes) require_float(args.self());
    if (has_bytes && interpolates && args.results()[0].device != Device{})
      fail(ErrorKind::Unsupported, "eager interpolates bytes only on the CPU");
    const ResizeAxis& method = has_bytes && interpolates ? for_bytes : for_floats;
    Tensor x = interpolates && !has_bytes ? args.promoted("self") : args.self();
    constexpr std::array kScaleNames = {"scales_w", "scales_h", "scales_d"};
    for (int axis = x.rank() - 1; axis >= 2; --axis) {
      const double scale = args.real(x.rank() == 3 ? "scales" : kScaleNames.at(x.rank() - 1 - axis), 0);
      x = method(x, {axis, x.size(axis), args.shape()[axis], args.flag("align_corners"), scale,
                     [&] { return uses_channels_last_kernel(args); }});
    }
    return x;
  };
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

// Eager leaves an axis alone if its length stays the same, whatever the scale.
Tensor unless_same_length(const Tensor& x, const Resize& resize, const Tensor& resized) {
  if (!may_equal(resize.from, resize.to)) return resized;
  const Tensor copied = x.remap(resize.axis, resize.to, [&](const Expr& i) { return min(i, resize.from - 1); });
  return where(eq(iota(x.builder(), {}, resize.from - resize.to), 0), copied, resized);
}

Tensor linear(const Tensor& x, const Resize& resize) {
  if (resize.from == resize.to) return x;
  const Tensor coordinate = maximum(source_coordinates(x, resize), 0);
  const Tensor below = minimum(floor(coordinate), size_like(x, resize.from - 1));
  const Tensor t = minimum(coordinate - below, 1).along(resize.axis, x.rank());
  const Tensor index = below.to(DType::I32);
  const Tensor first = take_slices(x, resize.axis, index) * (1 - t);
  return unless_same_length(x, resize, fma(take_slices(x, resize.axis, index + 1), t, first));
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

struct Filter {
  int radius = 1;
  Tensor (*weight)(const Tensor& distance) = nullptr;
};

// What each pixel of the result is made of. All are [pixel, tap].
struct Footprints {
  Tensor pixels;
  Tensor weights;
  Tensor peaks;  // The weights, before any that share a pixel are added up.
};

// Stretches the filter over the source pixels that one pixel of the result covers. `like` has the weights' dtype.
Footprints stretched_footprints(const Tensor& like, const Resize& resize, const Filter& filter) {
  const Tensor step = step_of(like, resize);
  const Tensor stretch = maximum(step, 1);
  const Tensor support = stretch * filter.radius;
  const auto [from, to] = spanned_lengths(resize);
  const Expr reach = step.constant()
                         ? static_cast<int64_t>(std::ceil(filter.radius * std::max(known_step(like, resize), 1.0)))
                         : max(ceil_div(filter.radius * from, max(to, 1)), filter.radius);
  const Tensor center = (arange(like.builder(), resize.to).to(like.dtype()).unsqueeze(1) + 0.5) * step;
  const Tensor first = maximum(floor(center - support + 0.5), 0);
  const Tensor end = minimum(floor(center + support + 0.5), size_like(like, resize.from));
  const Tensor source = first + arange(like.builder(), 2 * reach + 1).to(like.dtype());
  const Tensor weights = where(source < end, filter.weight(abs((source - center + 0.5) * (1 / stretch))), 0);
  const Tensor total = sum(weights, {1});
  const Tensor shares = weights / where(eq(total, 0), 1, total);
  // Spare taps repeat the last pixel, so that a NaN beyond the filter stays out of the sum.
  return {minimum(source, end - 1).to(DType::I32), shares, shares};
}

// Without antialiasing. Taps beyond the border repeat its pixel, and the last of those gets the weight of all.
Footprints plain_footprints(const Tensor& like, const Resize& resize, const Filter& filter) {
  Tensor coordinate = source_coordinates(like, resize).unsqueeze(1);
  if (filter.radius == 1) coordinate = maximum(coordinate, 0);
  const Tensor last = size_like(like, resize.from - 1);
  const Tensor below = minimum(floor(coordinate), last);
  const Tensor t = minimum(coordinate - below, 1);
  std::vector<Tensor> pixels;
  std::vector<Tensor> weights;
  std::vector<Tensor> peaks;
  for (int offset = 1 - filter.radius; offset <= filter.radius; ++offset) {
    const Tensor pixel = clamp(below + offset, 0, last);
    Tensor weight = filter.weight(abs(offset - t));
    if (!pixels.empty()) {
      const Tensor repeats = eq(pixel, pixels.back());
      weight = weight + where(repeats, weights.back(), 0);
      weights.back() = where(repeats, 0, weights.back());
    }
    pixels.push_back(pixel);
    weights.push_back(weight);
    peaks.push_back(weight);
  }
  return {concat(pixels, 1).to(DType::I32), concat(weights, 1), concat(peaks, 1)};
}

Tensor weighted_sum(const Tensor& x, int axis, const Tensor& pixels, const Tensor& weights) {
  const Tensor samples = take_slices(x, axis, pixels).to(weights.dtype());
  return sum(samples * weights.along(axis, x.rank() + 1), {axis + 1}).select(axis + 1, 0);
}

ResizeAxis antialiased(const Filter& filter) {
  return [filter](const Tensor& x, const Resize& resize) {
    if (resize.from == resize.to) return x;
    const Footprints footprints = stretched_footprints(x, resize, filter);
    return unless_same_length(x, resize, weighted_sum(x, resize.axis, footprints.pixels, footprints.weights));
  };
}

// Eager weighs bytes in fixed point, with as many fraction bits as let the largest weight fit an int16, and rounds to
// bytes after each axis.
ResizeAxis in_fixed_point(Footprints (*find)(const Tensor&, const Resize&, const Filter&), const Filter& filter) {
  return [find, filter](const Tensor& x, const Resize& resize) {
    if (resize.from == resize.to) return x;
    const Footprints footprints = find(full(x.builder(), Scalar::of_float(DType::F64, 0)), resize, filter);
    const auto power_of_two = [](const Tensor& bits) { return (1 << bits).to(DType::F64); };
    const Tensor largest = amax(footprints.peaks, {0, 1}).reshape({1});
    const Tensor fits = largest * power_of_two(arange(x.builder(), kMaxFractionBits) + 1) + 0.5 < 1 << 15;
    const Tensor bits = sum(fits.to(DType::I32), {0}).reshape({});
    const Tensor scaled = footprints.weights * power_of_two(bits);
    const Tensor weights = (scaled + copysign(literal(scaled, 0.5), scaled)).to(DType::I32);
    const Tensor total = weighted_sum(x, resize.axis, footprints.pixels, weights) + (1 << (bits - 1));
    return unless_same_length(x, resize, clamp(total >> bits, 0, 255).to(DType::U8));
  };
}

Tensor triangle_filter(const Tensor& t) { return maximum(1 - t, 0); }

Tensor cubic_filter(const Tensor& t, double slope) {
  return where(t < 1, cubic_near(t, slope), where(t < 2, cubic_far(t, slope), 0));
}

Tensor lanczos_filter(const Tensor& t) {
  const Tensor angle = t * std::numbers::pi;
  return where(eq(t, 0), 1, where(t < 3, sin(angle) * sin(angle / 3) * 3 / (angle * angle), 0));
}

constexpr Filter kTriangle{1, triangle_filter};
constexpr Filter kCubic{2, [](const Tensor& t) { return cubic_filter(t, kCubicSlope); }};
constexpr Filter kAntialiasedCubic{2, [](const Tensor& t) { return cubic_filter(t, kAntialiasedCubicSlope); }};
constexpr Filter kLanczos{3, lanczos_filter};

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
  rules.add("upsample_linear1d upsample_trilinear3d", resize_with(linear, true));
  rules.add("upsample_bilinear2d", resize_with(linear, true, in_fixed_point(plain_footprints, kTriangle)));
  rules.add("upsample_bicubic2d", resize_with(cubic, true, in_fixed_point(plain_footprints, kCubic)));
  for (const auto& [name, filter] :
       {std::pair("bilinear", kTriangle), std::pair("bicubic", kAntialiasedCubic), std::pair("lanczos", kLanczos)}) {
    rules.add(fmt::format("_upsample_{}2d_aa", name),
              resize_with(antialiased(filter), true, in_fixed_point(stretched_footprints, filter)));
  }
  rules.add("grid_sampler_2d grid_sampler_3d", grid_sample);
}

}  // namespace spotweld::aten
