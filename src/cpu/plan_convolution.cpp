// Convolutions run with channels innermost, so that a tile's lanes are output channels and its rows are pixels.
#include <algorithm>

#include "cpu/amx.h"
#include "cpu/blocking.h"
#include "cpu/packing.h"
#include "cpu/panels.h"
#include "cpu/tile.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kMinTiledChannels = 4;  // Output channels in a group.
constexpr int64_t kMinUnmergedRows = 16;  // A shorter loop of pixels would leave much of its last tile unused.
constexpr int64_t kAmpleResults = 8 * 9 * 64 * 64;  // Eight of Winograd's blocks.
constexpr int64_t kMaxBatchParts = 8;               // Their sum is still unrolled.
constexpr int64_t kMinChannelsLast = 8;             // Fewer channels than this fill too little of a vector.
// A wide window along short rows is mostly masked loads, which take longer than two transposes.
constexpr int64_t kMaxShortRow = 32;
constexpr int64_t kMinWideWindow = 25;
// Equal panels divide evenly among threads, and can be packed one at a time, in the cache.
constexpr double kRaggedPanelCost = 1.1;

class ConvolutionPlanner {
 public:
  ConvolutionPlanner(Builder& builder, LayoutGuesser& layouts, const op::Convolution& attributes, Value input,
                     Value weight, Shape result)
      : builder_(builder),
        layouts_(layouts),
        attributes_(attributes),
        input_(input),
        weight_(weight),
        result_(std::move(result)),
        kernel_(builder.shape(weight)),
        spatial_(static_cast<int>(result_.size()) - 2),
        group_channels_(floor_div(kernel_[0], attributes.groups)) {}

  Value build(const Target& target) {
    const bool tiled = is_float(builder_.dtype(input_)) && ample_extent(group_channels_) >= kMinTiledChannels &&
                       element_count(kernel_) != kernel_[0] && element_count(result_) != result_[1] &&
                       !has_groups_within_vectors(target);
    return tiled ? build_tiled(target) : build_plain();
  }

 private:
  // A tile would leave half of its lanes or more empty, where a plain vector spans several groups.
  bool has_groups_within_vectors(const Target& target) const {
    const int64_t lanes = target.vector_bytes() / 4;
    return group_channels_.is_constant() && group_channels_ == kernel_[1] && group_channels_.value() < lanes &&
           lanes % group_channels_.value() == 0 && attributes_.groups * group_channels_.value() >= lanes &&
           builder_.dtype(input_) != DType::F64 && !sums_images() && !has_stored_panels();
  }

  std::vector<int> channels_last() const {
    std::vector<int> order = sequence(1, spatial_ + 2);
    order[0] = 0;
    order.push_back(1);
    return order;
  }

  // The weight as [group, out, in, window...].
  Value weight_by_group() const {
    Shape split = kernel_;
    split[0] = group_channels_;
    split.insert(split.begin(), attributes_.groups);
    return builder_.reshape(weight_, split);
  }

  bool has_stored_panels() const {
    const Value weight = weight_by_group();
    return lies_in_stored_panels(builder_.graph(), layouts_, weight, 1);
  }

  // The input's coordinates for a pixel [n, spatial...] of the result, a place in the window and a channel.
  Coords input_coords(std::span<const Expr> pixel, std::span<const Expr> window, const Expr& channel) const {
    Coords coords = {pixel[0], channel};
    for (int k = 0; k < spatial_; ++k) {
      coords.push_back(pixel[k + 1] * attributes_.stride[k] + window[k] * attributes_.dilation[k]);
    }
    return coords;
  }

  // Vectors run along the pixels of a planar image. Otherwise they run along the result's channels, or along those that
  // each result sums. An image is transposed first if that saves more than it costs.
  void pack_for_plain() {
    bool planar = layouts_.guess(builder_.graph(), input_).stride(spatial_ + 1) == 1;
    const auto is_wide_from = [&](int dim) {
      return estimate(element_count(std::span(kernel_).subspan(dim))) >= kMinWideWindow;
    };
    const bool is_cramped = planar ? ample_extent(result_.back()) <= kMaxShortRow &&
                                         ample_extent(kernel_[0]) > kMaxShortRow && is_wide_from(2)
                                   : ample_extent(builder_.shape(input_)[1]) < kMinChannelsLast && is_wide_from(1);
    if (is_cramped) {
      planar = !planar;
      input_ = pack_dense(builder_, input_, planar ? sequence(0, spatial_ + 2) : channels_last());
    }
    if (planar || has_stored_panels()) return;
    if (ample_extent(kernel_[0]) >= kMinChannelsLast) {
      std::vector<int> order = sequence(1, spatial_ + 2);
      order.push_back(0);
      weight_ = pack_dense(builder_, weight_, order);
    } else if (ample_extent(kernel_[1]) >= kMinChannelsLast) {
      weight_ = pack_dense(builder_, weight_, channels_last());
    }
  }

  // Depthwise and other narrow convolutions: a reduction over [n, out, spatial..., in, window...].
  Value build_plain() {
    pack_for_plain();
    Shape shape = result_;
    shape.insert(shape.end(), kernel_.begin() + 1, kernel_.end());
    const Coords dims = dims_of(shape);
    Coords pixel(dims.begin() + 1, dims.begin() + spatial_ + 2);
    pixel[0] = dims[0];
    Coords weight_coords(dims.begin() + spatial_ + 1, dims.end());
    weight_coords[0] = dims[1];
    const Expr channel = floor_div(dims[1], group_channels_) * kernel_[1] + weight_coords[1];
    const Value input = builder_.view(input_, shape, input_coords(pixel, std::span(weight_coords).subspan(2), channel));
    const Value wide = widen(builder_, input);
    return builder_.dot(wide, widen(builder_, builder_.view(weight_, shape, weight_coords)),
                        sequence(spatial_ + 2, static_cast<int>(shape.size())));
  }

  // The form of a weights' gradient: the channels are a batch of images, whose own channels are the last spatial axis.
  // They stay innermost, as the forward pass has them, and the sum runs over one image after another.
  bool sums_images() const {
    return spatial_ > 1 && result_[0] == 1 && kernel_.back() == 1 && attributes_.stride.back() == 1 &&
           estimate(element_count(kernel_)) >
               estimate(kernel_[0] * kernel_[1] * element_count(std::span(result_).subspan(2, spatial_ - 1)));
  }

  // Few results of long sums give threads little to share, so parts of the batch are summed apart.
  int64_t batch_parts() const {
    if (!sums_images() || !kernel_[1].is_constant()) return 1;
    const int64_t results = std::max<int64_t>(estimate(element_count(result_)), 1);
    int64_t parts = std::clamp<int64_t>(kAmpleResults / results, 1, kMaxBatchParts);
    while (kernel_[1].value() % parts != 0) --parts;
    return parts;
  }

  // The pixels [n, spatial...] as loops, the last of which a tile's rows follow. A window of one pixel with no stride
  // reads the input in step with the result, so then all of them are one loop.
  Shape pixel_loops() const {
    Shape pixels(result_.begin() + 1, result_.end());
    pixels[0] = result_[0];
    const Shape input = builder_.shape(input_);
    if (std::equal(input.begin() + 2, input.end(), result_.begin() + 2)) return {element_count(pixels)};
    if (sums_images() && attributes_.stride.end()[-2] == 1 && ample_extent(pixels.back()) < kMinUnmergedRows) {
      pixels.end()[-2] = pixels.end()[-2] * pixels.back();
      pixels.pop_back();
    }
    std::erase(pixels, Expr(1));
    return pixels;
  }

  // How many elements of the sum are neighbours in a channels-last image.
  int64_t contiguous_depth() const {
    const bool joins_window = attributes_.groups == 1 && attributes_.dilation.back() == 1;
    return ample_extent(kernel_[1] * (joins_window ? kernel_.back() : 1));
  }

  // A Dot over [group, part, pixel loops..., out, window..., in], or with `in` before the window.
  Value build_tiled(const Target& target) {
    const Shape loops = pixel_loops();
    Shape pixels(result_.begin() + 1, result_.end());
    pixels[0] = result_[0];
    const DType dtype = arithmetic_type(builder_.dtype(input_));
    const bool planar = sums_images();
    const int64_t row_stride =
        estimate((planar ? 1 : builder_.shape(input_)[1]) * attributes_.stride.back() * byte_size(dtype));
    const bool is_stored = has_stored_panels();
    const int64_t rows = ample_extent(loops.back());
    const int64_t columns = ample_extent(group_channels_);
    const Pairs pairs = planar ? Pairs::None
                               : choose_pairs(builder_.dtype(input_), ample_extent(element_count(pixels)), columns,
                                              contiguous_depth(), target);
    const int64_t widest = pairs == Pairs::Amx ? std::min<int64_t>(columns, Amx::kSide) : columns;
    const op::Tile tile = choose_tile(rows, widest, dtype, row_stride, target,
                                      is_stored ? stored_panel_width(dtype) : 1, kRaggedPanelCost)
                              .tile;

    const int channel = planar ? 0 : spatial_;  // Its place among the variables of the sum.
    std::vector<int> order = sequence(3, spatial_ + 3);
    order.insert(order.begin() + channel, 2);
    order.insert(order.begin(), 0);
    order.push_back(1);
    const Value ordered = builder_.permute(weight_by_group(), order);
    const Value panels = is_stored ? ordered : pack_panels(builder_, ordered, 1, tile.lanes);
    const Value image = pack_dense(builder_, pairs != Pairs::None ? input_ : widen(builder_, input_),
                                   planar ? sequence(0, spatial_ + 2) : channels_last());

    const int64_t parts = batch_parts();
    const Expr part_length = floor_div(kernel_[1], parts);
    Shape shape = {attributes_.groups, parts};
    shape.insert(shape.end(), loops.begin(), loops.end());
    shape.emplace_back(group_channels_);
    const int kept = static_cast<int>(shape.size());
    shape.insert(shape.end(), kernel_.begin() + 2, kernel_.end());
    shape.insert(shape.begin() + kept + channel, part_length);
    const Coords dims = dims_of(shape);
    const Coords pixel = delinearize(linearize(std::span(dims).subspan(2, loops.size()), loops), pixels);
    Coords weight_coords(dims.begin() + kept - 1, dims.end());
    weight_coords[0] = dims[0];
    weight_coords[1 + channel] = dims[1] * part_length + dims[kept + channel];
    weight_coords.push_back(dims[kept - 1]);
    const Value first = builder_.view(image, shape,
                                      input_coords(pixel, std::span(dims).subspan(planar ? kept + 1 : kept),
                                                   dims[0] * kernel_[1] + weight_coords[1 + channel]));
    Value sums = builder_.dot(widen(builder_, first), widen(builder_, builder_.view(panels, shape, weight_coords)),
                              sequence(kept, static_cast<int>(shape.size())), tile);
    if (parts > 1) sums = builder_.reduce(op::Reduction::Sum, sums, {1});

    const Coords out = dims_of(result_);
    Coords out_pixel(out.begin() + 1, out.end());
    out_pixel[0] = out[0];
    Coords map = delinearize(linearize(out_pixel, pixels), loops);
    if (parts == 1) map.insert(map.begin(), 0);
    map.insert(map.begin(), floor_div(out[1], group_channels_));
    map.push_back(attributes_.groups == 1 ? out[1] : mod(out[1], group_channels_));
    return builder_.view(sums, result_, std::move(map));
  }

  Builder& builder_;
  LayoutGuesser& layouts_;
  const op::Convolution& attributes_;
  Value input_;
  Value weight_;
  Shape result_;
  Shape kernel_;
  int spatial_;
  Expr group_channels_;  // Of the result.
};

}  // namespace

Value plan_convolution(Builder& builder, LayoutGuesser& layouts, const op::Convolution& convolution, Value input,
                       Value weight, const Shape& result, const Target& target) {
  return ConvolutionPlanner(builder, layouts, convolution, input, weight, result).build(target);
}

}  // namespace spotweld::cpu
