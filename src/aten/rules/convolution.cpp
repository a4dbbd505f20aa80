// Convolutions in any number of dimensions, and the unfolding of images into patches.
#include <algorithm>
#include <numeric>
#include <utility>

#include "aten/rules.h"
#include "aten/windows.h"

namespace spotweld::aten {
namespace {

constexpr int64_t kMaxParts = 9;  // Convolutions for one transposed convolution. Each is a kernel to compile.

Tensor convolve(const Tensor& x, const Tensor& weight, op::Convolution convolution) {
  return x.with(x.builder().convolution(x.value(), weight.value(), std::move(convolution)));
}

// A transposed convolution is a plain one of stride 1 with the weights flipped. Along an axis whose stride divides the
// window, each of the `stride` phases of the output meets its own share of the weights, so the phases become channels
// and are interleaved afterwards. Along other axes the input is spread out with zeros.
Tensor transposed_at_once(Tensor x, const Tensor& weight, const op::Convolution& given,
                          const std::vector<int64_t>& padding, const Shape& result) {
  const int spatial = x.rank() - 2;
  Shape phases;
  Shape taps;
  std::vector<Expr> unwanted;  // Leading elements of what is computed.
  for (int k = 0; k < spatial; ++k) {
    const Expr size = weight.size(2 + k);
    const bool phased = given.dilation[k] == 1 && mod(size, given.stride[k]) == 0;
    phases.emplace_back(phased ? given.stride[k] : 1);
    taps.push_back(floor_div(size, phases[k]));
    const Expr margin = (taps[k] - 1) * given.dilation[k];
    if (!phased) x = spread(x, 2 + k, given.stride[k]);
    // Places whose every phase the padding would crop are not computed.
    const Expr skipped = floor_div(padding[k], phases[k]);
    unwanted.push_back(padding[k] - skipped * phases[k]);
    const Expr beyond = ceil_div(result[2 + k] + padding[k], phases[k]) - x.size(2 + k);
    const bool trims =
        beyond.is_constant() && margin.is_constant() && skipped.range().hi <= margin.value() && beyond.value() >= 0;
    if (!trims) unwanted.back() = padding[k];
    x = trims ? x.pad(2 + k, margin - skipped, min(beyond, margin), {}) : x.pad(2 + k, margin, margin, {});
  }

  const Expr inputs = floor_div(weight.size(0), given.groups);
  Shape channels = {given.groups, weight.size(1)};  // Those of one phase stay neighbours.
  channels.insert(channels.begin() + 1, phases.begin(), phases.end());
  Shape filter_shape = {element_count(channels), inputs};
  filter_shape.insert(filter_shape.end(), taps.begin(), taps.end());
  const Coords tap = dims_of(filter_shape);
  const Coords channel = delinearize(tap[0], channels);
  Coords source = {channel[0] * inputs + tap[1], channel.back()};
  for (int k = 0; k < spatial; ++k) source.push_back((taps[k] - 1 - tap[2 + k]) * phases[k] + channel[1 + k]);
  const Tensor phased =
      convolve(x, weight.view(filter_shape, source), {std::vector<int64_t>(spatial, 1), given.dilation, given.groups});

  Shape whole = {result[0], result[1]};
  for (int k = 0; k < spatial; ++k) whole.push_back(phased.size(2 + k) * phases[k]);
  Coords map = dims_of(whole);
  std::vector<Expr> before(x.rank(), 0);
  std::vector<Expr> after(x.rank(), 0);
  Coords place = delinearize(map[1], Shape{given.groups, weight.size(1)});
  for (int k = 0; k < spatial; ++k) {
    place.insert(place.end() - 1, mod(map[2 + k], phases[k]));
    map[2 + k] = floor_div(map[2 + k], phases[k]);
    before[2 + k] = -unwanted[k];
    after[2 + k] = result[2 + k] + unwanted[k] - whole[2 + k];
  }
  map[1] = linearize(place, channels);
  return phased.view(whole, map).pad(before, after, {});
}

// One of the `stride` interleaved parts of a transposed convolution's result, along one axis. The weights that meet it
// are `count` taps from `first` on, `step` apart, and they read inputs that are `dilation` apart.
struct Phase {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;
  int64_t dilation = 1;
  int64_t shift = 0;  // Tap `first` makes element j of the part from input j + shift.
};

Phase phase_of(int64_t remainder, int64_t window, int64_t stride, int64_t dilation, int64_t padding) {
  const int64_t common = std::gcd(stride, dilation);
  for (int64_t tap = 0; tap < window; ++tap) {
    const int64_t distance = remainder + padding - tap * dilation;
    if (distance % stride != 0) continue;
    return {tap, stride / common, (window - 1 - tap) / (stride / common) + 1, dilation / common, distance / stride};
  }
  return {};
}

// Each part is a plain convolution of stride 1 with its share of the weights flipped, so no product is with a zero that
// was put between inputs. `chosen` holds the phases of the axes before this one.
Tensor transposed_in_parts(const Tensor& x, const Tensor& weight, const op::Convolution& given,
                           const std::vector<int64_t>& padding, const Shape& result, std::vector<Phase> chosen = {}) {
  const int spatial = x.rank() - 2;
  const auto length = [&](int k) { return ceil_div(result[2 + k], given.stride[k]); };
  if (const int k = static_cast<int>(chosen.size()); k < spatial) {
    std::vector<Tensor> parts;
    chosen.emplace_back();
    for (int64_t remainder = 0; remainder < given.stride[k]; ++remainder) {
      chosen[k] = phase_of(remainder, weight.size(2 + k).value(), given.stride[k], given.dilation[k], padding[k]);
      parts.push_back(transposed_in_parts(x, weight, given, padding, result, chosen).unsqueeze(3 + k));
    }
    const Tensor joined = concat(parts, 3 + k);
    Shape shape = joined.shape();
    shape.erase(shape.begin() + 3 + k);
    shape[2 + k] = result[2 + k];
    Coords map = dims_of(shape);
    map.insert(map.begin() + 3 + k, mod(map[2 + k], given.stride[k]));
    map[2 + k] = floor_div(map[2 + k], given.stride[k]);
    return joined.view(shape, map);
  }

  const Expr inputs = floor_div(weight.size(0), given.groups);
  Shape filter = {result[1], inputs};
  Shape part = {result[0], result[1]};
  std::vector<Expr> before = {0, 0};
  std::vector<Expr> after = {0, 0};
  op::Convolution plain{std::vector<int64_t>(spatial, 1), {}, given.groups};
  for (int k = 0; k < spatial; ++k) {
    const Phase& phase = chosen[k];
    filter.emplace_back(phase.count);
    part.push_back(length(k));
    before.emplace_back((phase.count - 1) * phase.dilation - phase.shift);
    after.push_back(length(k) + phase.shift - x.size(2 + k));
    plain.dilation.push_back(phase.dilation);
  }
  if (element_count(filter) == 0) return literal(x.widened(), 0).expand(part);
  const Coords tap = dims_of(filter);
  Coords source = {floor_div(tap[0], weight.size(1)) * inputs + tap[1], mod(tap[0], weight.size(1))};
  for (int k = 0; k < spatial; ++k)
    source.push_back(chosen[k].first + (chosen[k].count - 1 - tap[2 + k]) * chosen[k].step);
  return convolve(x.pad(before, after, {}), weight.view(filter, source), plain);
}

Tensor convolve_transposed(const Tensor& x, const Tensor& weight, const op::Convolution& given,
                           const std::vector<int64_t>& padding, const Shape& result) {
  bool spreads = false;
  int64_t parts = 1;
  for (int k = 0; k + 2 < x.rank(); ++k) {
    spreads |= given.stride[k] > 1 && (given.dilation[k] > 1 || mod(weight.size(2 + k), given.stride[k]) != 0);
    parts *= weight.size(2 + k).is_constant() ? std::min(given.stride[k], kMaxParts + 1) : kMaxParts + 1;
  }
  return spreads && parts <= kMaxParts ? transposed_in_parts(x, weight, given, padding, result)
                                       : transposed_at_once(x, weight, given, padding, result);
}

Tensor with_margins(const Tensor& x, const std::vector<int64_t>& padding) {
  std::vector<Expr> margins = {0, 0};
  margins.insert(margins.end(), padding.begin(), padding.end());
  return x.pad(margins, margins, {});
}

// The leading part of `x` that has this shape.
Tensor cropped(const Tensor& x, const Shape& shape) { return x.view(shape, dims_of(shape)); }

op::Convolution attributes_of(const Arguments& args, int spatial) {
  return {args.integers("stride", spatial), args.integers("dilation", spatial), args.integer("groups")};
}

Tensor convolution(const Arguments& args) {
  const Tensor x = args.tensor("input");
  const Tensor weight = args.tensor("weight");
  require_same_dtype(x, weight);
  const int spatial = weight.rank() - 2;
  const bool transposed = args.flag("transposed");
  const op::Convolution given = attributes_of(args, spatial);
  if (x.rank() != weight.rank() || x.size(1) != (transposed ? weight.size(0) : weight.size(1) * given.groups) ||
      mod(weight.size(0), given.groups) != 0) {
    fail(ErrorKind::Runtime, "an input of shape {} does not fit a weight of shape {} in {} groups",
         to_string(x.shape()), to_string(weight.shape()), given.groups);
  }
  const auto is_one = [](int64_t n) { return n == 1; };
  if (x.dtype() != DType::I64 && (transposed || !std::ranges::all_of(given.dilation, is_one))) require_float(x);
  const std::vector<int64_t> padding = args.integers("padding", spatial);
  const Tensor result = transposed ? convolve_transposed(x, weight, given, padding, args.shape())
                                   : convolve(with_margins(x, padding), weight, given);
  if (!args.has("bias")) return result;
  require_same_dtype(x, args.tensor("bias"));
  return result + args.promoted("bias").along(1, x.rank());
}

// A convolution in which the batch is summed over and the result's gradient is the window. The input's channels are
// one more spatial axis, along which the tile's rows then run, since a window's own few pixels would not fill it.
Tensor weight_gradient(const Tensor& x, const Tensor& gradient, const op::Convolution& given, const Shape& weight) {
  const Expr batch = x.size(0);
  Shape image = x.shape();
  image[0] = 1;
  image[1] = batch * given.groups;
  for (int k = 2; k < x.rank(); ++k) {  // A stride may leave the last pixels outside every window.
    image[k] = (gradient.size(k) - 1) * given.stride[k - 2] + (weight[k] - 1) * given.dilation[k - 2] + 1;
  }
  image.push_back(weight[1]);
  Coords map = dims_of(image);
  map[0] = mod(map[1], max(batch, 1));
  map[1] = floor_div(map[1], max(batch, 1)) * weight[1] + map.back();
  map.pop_back();
  op::Convolution swapped{given.dilation, given.stride, given.groups};
  swapped.stride.push_back(1);
  swapped.dilation.push_back(1);
  const Tensor sums = convolve(x.view(image, map), gradient.transpose(0, 1).unsqueeze(x.rank()), swapped);
  return sums.select(0, 0).move_axis(-1, 1);
}

Results convolution_backward(const Arguments& args) {
  const Tensor x = args.tensor("input");
  const Tensor weight = args.tensor("weight");
  Tensor gradient = args.tensor("grad_output");
  if (Shape shape = gradient.shape(); !shape[0].is_constant()) {  // The two batches may be different symbols.
    shape[0] = x.size(0);
    gradient = gradient.expand(shape);
  }
  require_float(x);
  require_same_dtype(x, gradient);
  const int spatial = weight.rank() - 2;
  const op::Convolution given = attributes_of(args, spatial);
  const std::vector<int64_t> padding = args.integers("padding", spatial);
  Axes others = axis_range(1, x.rank());
  others[0] = 0;
  const Tensor bias = sum(gradient.widened(), others);
  if (x.empty()) return {x, literal(x, 0).expand(weight.shape()), bias};
  if (!args.flag("transposed")) {
    return {convolve_transposed(gradient, weight, given, padding, x.shape()),
            weight_gradient(with_margins(x, padding), gradient, given, weight.shape()), bias};
  }
  const Tensor padded = with_margins(gradient, padding);
  return {cropped(convolve(padded, weight, given), x.shape()), weight_gradient(padded, x, given, weight.shape()), bias};
}

// The patches of an image whose last two axes have these sizes.
std::vector<Window> patches(const Arguments& args, const Shape& image) {
  std::vector<Window> windows;
  for (int k = 0; k < 2; ++k) {
    Window window{args.integers("kernel_size", 2)[k], args.integers("stride", 2)[k], args.integers("padding", 2)[k],
                  args.integers("dilation", 2)[k]};
    const Expr room = image[image.size() - 2 + k] + 2 * window.padding - window.dilation * (window.size - 1) - 1;
    window.count = floor_div(room, window.stride) + 1;
    windows.push_back(window);
  }
  return windows;
}

// [..., row, column, i, j] -> [..., i, j, row, column], and back.
Tensor window_first(const Tensor& x) { return x.transpose(-4, -2).transpose(-3, -1); }

Tensor image_to_columns(const Arguments& args) {
  const Tensor x = args.self();
  if (x.dtype() != DType::Bool) require_float(x);
  return window_first(slide(x, patches(args, x.shape()), {})).reshape(args.shape());
}

// Adds each element to the pixel that it would have been read from.
Tensor columns_to_image(const Arguments& args) {
  const std::vector<Window> windows = patches(args, args.shape());
  const Tensor columns = args.self().dtype() == DType::Bool ? args.self().to(DType::I32) : args.self().widened();
  if (columns.empty()) return literal(columns, 0).expand(args.shape());
  Shape shape(args.shape().begin(), args.shape().end() - 2);
  const int rows = static_cast<int>(shape.size());
  shape.insert(shape.end(), {windows[0].size, windows[1].size, windows[0].count, windows[1].count});
  const Tensor strips = overlap_add(window_first(columns.reshape(shape)), rows + 1, windows[1], args.shape().back());
  return overlap_add(strips, rows, windows[0], args.shape()[rows]);
}

}  // namespace

void add_convolution_rules(Rules& rules) {
  rules.add("convolution", convolution);
  rules.add("convolution_backward", convolution_backward);
  rules.add("im2col", image_to_columns);
  rules.add("col2im", columns_to_image);
}

}  // namespace spotweld::aten
