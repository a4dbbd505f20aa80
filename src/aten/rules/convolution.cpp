// Convolutions in any number of dimensions, and the unfolding of images into patches.
#include <algorithm>
#include <utility>

#include "aten/rules.h"
#include "aten/selection.h"
#include "aten/windows.h"

namespace spotweld::aten {
namespace {

Tensor convolve(const Tensor& x, const Tensor& weight, op::Convolution convolution) {
  return x.with(x.builder().convolution(x.value(), weight.value(), std::move(convolution)));
}

// Puts `step - 1` zeros between neighbours.
Tensor spread(const Tensor& x, int axis, int64_t step) {
  if (step == 1) return x;
  Shape shape = x.shape();
  shape[axis] = shape[axis] * step;
  const Tensor spaced = x.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1, {}).reshape(shape);
  return spaced.slice(axis, 0, shape[axis] - (step - 1));
}

// A transposed convolution is a plain one of stride 1 with the weights flipped. Along an axis whose stride divides the
// window, each of the `stride` phases of the output meets its own share of the weights, so the phases become channels
// and are interleaved afterwards. Along other axes the input is spread out with zeros.
Tensor convolve_transposed(Tensor x, const Tensor& weight, const op::Convolution& given,
                           const std::vector<int64_t>& padding, const Shape& result) {
  const int spatial = x.rank() - 2;
  Shape phases;
  Shape taps;
  for (int k = 0; k < spatial; ++k) {
    const Expr size = weight.size(2 + k);
    const bool phased = given.dilation[k] == 1 && mod(size, given.stride[k]) == 0;
    phases.emplace_back(phased ? given.stride[k] : 1);
    taps.push_back(floor_div(size, phases[k]));
    const Expr margin = (taps[k] - 1) * given.dilation[k];
    x = (phased ? x : spread(x, 2 + k, given.stride[k])).pad(2 + k, margin, margin, {});
  }

  const Expr inputs = floor_div(weight.size(0), given.groups);
  Shape channels = {given.groups, weight.size(1)};
  channels.insert(channels.end(), phases.begin(), phases.end());
  Shape filter_shape = {element_count(channels), inputs};
  filter_shape.insert(filter_shape.end(), taps.begin(), taps.end());
  const Coords tap = dims_of(filter_shape);
  const Coords channel = delinearize(tap[0], channels);
  Coords source = {channel[0] * inputs + tap[1], channel[1]};
  for (int k = 0; k < spatial; ++k) source.push_back((taps[k] - 1 - tap[2 + k]) * phases[k] + channel[2 + k]);
  const Tensor phased =
      convolve(x, weight.view(filter_shape, source), {std::vector<int64_t>(spatial, 1), given.dilation, given.groups});

  Shape whole = {result[0], result[1]};
  for (int k = 0; k < spatial; ++k) whole.push_back(phased.size(2 + k) * phases[k]);
  Coords map = dims_of(whole);
  std::vector<Expr> before(x.rank(), 0);
  std::vector<Expr> after(x.rank(), 0);
  for (int k = 0; k < spatial; ++k) {
    map[1] = map[1] * phases[k] + mod(map[2 + k], phases[k]);
    map[2 + k] = floor_div(map[2 + k], phases[k]);
    before[2 + k] = -padding[k];
    after[2 + k] = result[2 + k] + padding[k] - whole[2 + k];
  }
  return phased.view(whole, map).pad(before, after, {});
}

Tensor convolution(const Arguments& args) {
  const Tensor x = args.tensor("input");
  const Tensor weight = args.tensor("weight");
  require_same_dtype(x, weight);
  const int spatial = weight.rank() - 2;
  const bool transposed = args.flag("transposed");
  const op::Convolution given{args.integers("stride", spatial), args.integers("dilation", spatial),
                              args.integer("groups")};
  if (x.rank() != weight.rank() || x.size(1) != (transposed ? weight.size(0) : weight.size(1) * given.groups) ||
      mod(weight.size(0), given.groups) != 0) {
    fail(ErrorKind::Runtime, "an input of shape {} does not fit a weight of shape {} in {} groups",
         to_string(x.shape()), to_string(weight.shape()), given.groups);
  }
  const auto is_one = [](int64_t n) { return n == 1; };
  if (x.dtype() != DType::I64 && (transposed || !std::ranges::all_of(given.dilation, is_one))) require_float(x);
  const std::vector<int64_t> padding = args.integers("padding", spatial);
  std::vector<Expr> margins = {0, 0};
  margins.insert(margins.end(), padding.begin(), padding.end());
  const Tensor result = transposed ? convolve_transposed(x, weight, given, padding, args.shape())
                                   : convolve(x.pad(margins, margins, {}), weight, given);
  if (!args.has("bias")) return result;
  require_same_dtype(x, args.tensor("bias"));
  return result + args.promoted("bias").along(1, x.rank());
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

// [..., row, column, i, j] -> [..., i, j, row, column].
Tensor window_first(const Tensor& x) { return x.transpose(-4, -2).transpose(-3, -1); }

Tensor image_to_columns(const Arguments& args) {
  const Tensor x = args.self();
  if (x.dtype() != DType::Bool) require_float(x);
  return window_first(slide(x, patches(args, x.shape()), {})).reshape(args.shape());
}

// Adds each element to the pixel that it would have been read from. Those from the padding go to a spare pixel.
Tensor columns_to_image(const Arguments& args) {
  const Tensor image = literal(args.self(), 0).expand(args.shape());
  const Expr pixels = image.size(-1) * image.size(-2);
  const Tensor sources =
      slide(spatial_positions(image, 2), patches(args, args.shape()), Scalar::of_int(DType::I64, pixels.value()));
  const Shape planes = {floor_div(image.count(), pixels), pixels + 1};
  const Selection targets = slices_along(planes, 1, window_first(sources));
  const Tensor sums =
      scatter(literal(image, 0).expand(planes), targets, args.self().reshape(targets.shape()), Arith::Add);
  return sums.slice(1, 0, pixels).reshape(args.shape());
}

}  // namespace

void add_convolution_rules(Rules& rules) {
  rules.add("convolution", convolution);
  rules.add("im2col", image_to_columns);
  rules.add("col2im", columns_to_image);
}

}  // namespace spotweld::aten
