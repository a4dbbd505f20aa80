// torchvision's operators for object detection.
#include <array>

#include "aten/rules.h"
#include "aten/selection.h"
#include "aten/while_loop.h"

namespace spotweld::aten {
namespace {

// An adaptive grid of samples is cut into squares of this side, of which each iteration of a loop takes a batch.
constexpr int64_t kSquareSide = 2;
constexpr int64_t kSquaresAtOnce = 32;  // Enough work to hide an iteration's launches, with 7x7 bins of 64 channels.
constexpr double kMaxGridSide = 1 << 24;

void require_single_or_double(const Tensor& x) {
  if (!is_float(x.dtype()) || is_half(x.dtype())) fail(ErrorKind::Unsupported, "it needs float32 or float64");
}

// As std::max and std::min, which keep their first operand if either is NaN.
Tensor first_or_larger(const Tensor& a, const Tensor& b) { return where(a < b, b, a); }
Tensor first_or_smaller(const Tensor& a, const Tensor& b) { return where(b < a, b, a); }

// The intersection over union of one box and every box, whose four coordinates each have a vector.
Tensor overlaps(std::span<const Tensor> corners, const Tensor& chosen) {
  Tensor own_area = literal(corners[0], 1);
  Tensor areas = own_area;
  Tensor shared = own_area;
  for (const int axis : {0, 1}) {
    const Tensor low = rows_at(corners[axis], chosen);
    const Tensor high = rows_at(corners[axis + 2], chosen);
    const Tensor length = first_or_smaller(high, corners[axis + 2]) - first_or_larger(low, corners[axis]);
    own_area = own_area * (high - low);
    areas = areas * (corners[axis + 2] - corners[axis]);
    shared = shared * first_or_larger(literal(length, 0), length);
  }
  return shared / (own_area + areas - shared);
}

struct Suppression {
  Tensor order;  // The boxes by falling score.
  Tensor kept;   // For each in that order.
};

// Each iteration takes the best box that is left, and drops the later ones that it overlaps. With "groups", a box
// competes only within its own.
Suppression suppress(const Arguments& args) {
  const Tensor boxes = args.tensor("dets");
  require_single_or_double(boxes);
  if (boxes.dtype() != args.tensor("scores").dtype()) fail(ErrorKind::Unsupported, "its scores have another dtype");
  const Expr count = boxes.size(0);
  const Tensor order = argsort(args.tensor("scores").expand({count}), {.descending = true});
  const Tensor all = full(args.builder(), Scalar::of_int(DType::Bool, 1), {count});
  if (count == 0) return {order, all};
  std::vector<Tensor> fixed;
  for (const int corner : {0, 1, 2, 3}) fixed.push_back(rows_at(boxes.select(1, corner), order));
  fixed.push_back(args.tensor("iou_threshold").to(DType::F64));
  if (args.has("groups")) fixed.push_back(rows_at(args.tensor("groups").expand({count}), order));
  const DType index = count.range().hi <= INT32_MAX ? DType::I32 : DType::I64;
  const Tensor first = full(args.builder(), Scalar::of_int(index, 0));
  const auto drop_overlapping = [&](const std::vector<Tensor>& state, const std::vector<Tensor>& given) {
    const Tensor& best = state[1];
    const Tensor position = arange(best.builder(), count).to(index);
    const Tensor end = size_like(best, count);
    Tensor drops = (position > best) & (overlaps(given, best).to(DType::F64) > given[4]);
    if (given.size() > 5) drops = drops & eq(given[5], rows_at(given[5], best));
    const Tensor kept = state[0] & ~drops;
    const Tensor next = amin(where(kept & (position > best), position, end), {0});
    return NextIteration{next < end, {kept, next}};
  };
  return {order, repeat_while(first < size_like(first, count), {all, first}, fixed, drop_overlapping)[0]};
}

// Regions of interest, as columns. Each has the same number of bins, and each of its bins the same grid of samples.
struct Regions {
  struct Axis {
    Tensor start;
    Tensor bin;   // Its length.
    Tensor grid;  // A whole number.
  };
  Tensor image;
  std::array<Axis, 2> axes;  // Down and across.

  static Regions from(std::span<const Tensor> x) { return {x[0], {{{x[1], x[2], x[3]}, {x[4], x[5], x[6]}}}}; }
  std::vector<Tensor> columns() const {
    return {image, axes[0].start, axes[0].bin, axes[0].grid, axes[1].start, axes[1].bin, axes[1].grid};
  }
  Tensor samples() const { return maximum(axes[0].grid * axes[1].grid, 1); }
};

// Squares of samples, at the same place in each bin of a region: the four pixels around each sample, in a
// channels-last image, and their weights. Both are [square, bin down, bin across, tap down, tap across, channel].
struct Samples {
  Selection pixels;
  Tensor weights;
};

class RegionSampler {
 public:
  // `image` and `pooled` are the shapes of the forward operator's operand and result.
  RegionSampler(const Arguments& args, const Shape& image, const Shape& pooled)
      : image_{image[0], image[2], image[3], image[1]},
        pooled_{pooled[0], pooled[2], pooled[3], pooled[1]},
        ratio_(args.integer("sampling_ratio")),
        regions_(find_regions(args)) {}

  Tensor pool(const Tensor& image) const {
    const auto average = [](const Tensor& from, const Samples& samples) {
      const Tensor total = sum(gather(from, samples.pixels) * samples.weights, {3, 4});
      return total.select(4, 0).select(3, 0);
    };
    const auto add = [&](const Tensor& total, const Tensor& from, const Tensor& region, const Samples& samples) {
      return scatter(total, slices_along(pooled_, 0, region), average(from, samples), Arith::Add);
    };
    const Tensor source = channels_last(image);
    const Tensor total =
        ratio_ > 0 ? average(source, whole_grids()) : for_each_square(literal(image, 0).expand(pooled_), source, add);
    return (total / regions_.samples().along(0, 4)).permute({0, 3, 1, 2});
  }

  Tensor spread(const Tensor& gradient) const {
    const auto add = [](const Tensor& total, const Tensor& shares, const Samples& samples) {
      return scatter(total, samples.pixels, shares.unsqueeze(3).unsqueeze(3) * samples.weights, Arith::Add);
    };
    const auto add_some = [&](const Tensor& total, const Tensor& shares, const Tensor& region, const Samples& samples) {
      return add(total, rows_at(shares, region), samples);
    };
    const Tensor shares = channels_last(gradient / regions_.samples().along(0, 4));
    const Tensor zeros = literal(gradient, 0).expand(image_);
    const Tensor total = ratio_ > 0 ? add(zeros, shares, whole_grids()) : for_each_square(zeros, shares, add_some);
    return total.permute({0, 3, 1, 2});
  }

 private:
  // A copy in which a pixel's channels are one vector.
  static Tensor channels_last(const Tensor& x) {
    const Tensor moved = x.permute({0, 2, 3, 1});
    return x.with(x.builder().pack(moved.value(), linearize(dims_of(moved.shape()), moved.shape())));
  }

  Regions find_regions(const Arguments& args) const {
    const Tensor rois = args.tensor("rois");
    require_single_or_double(rois);
    if (image_[1] == 0 || image_[2] == 0) fail(ErrorKind::Unsupported, "its images are empty");
    const bool aligned = args.flag("aligned");
    const auto edge = [&](int column) {
      return rois.select(1, column) * args.parameter("spatial_scale") - (aligned ? 0.5 : 0.0);
    };
    const auto axis = [&](int column, const Expr& bins) {
      const Tensor length = edge(column + 2) - edge(column);
      const Tensor bin = (aligned ? length : first_or_larger(length, literal(length, 1))) / size_like(length, bins);
      const Tensor grid = ratio_ > 0 ? literal(bin, ratio_).expand(bin.shape()) : -floor(-bin);
      return Regions::Axis{edge(column), bin, where(grid > 0, minimum(grid, kMaxGridSide), 0)};
    };
    const Tensor image = rois.select(1, 0).to(DType::I64);
    const Tensor exists = (image >= 0) & (image < size_like(image, image_[0]));
    return {check(image, exists, ErrorKind::Runtime, "a region's batch index is out of range"),
            {axis(2, pooled_[1]), axis(1, pooled_[2])}};
  }

  // `side` samples from `first` on along one axis, as pixels and weights [square, bin, tap]. Each has two taps.
  std::pair<Tensor, Tensor> taps_along(int number, const Regions::Axis& axis, const Tensor& first, int64_t side) const {
    Builder& builder = first.builder();
    const Expr tap = Expr::counter(VarKind::Dim, 0, 2 * side);
    const Tensor bin = axis.bin.along(0, 3);
    const Tensor grid = axis.grid.along(0, 3);
    const Tensor sample = first.along(0, 3) + iota(builder, {2 * side}, floor_div(tap, 2)).to(bin.dtype());
    const Tensor bins = arange(builder, pooled_[1 + number]).to(bin.dtype()).unsqueeze(1);
    const Tensor point = axis.start.along(0, 3) + bins * bin + (sample + 0.5) * bin / grid;
    const Tensor last = size_like(point, image_[1 + number] - 1);
    const Tensor counts = (sample < grid) & (point >= -1) & (point <= last + 1);
    const Tensor inside = where(counts, clamp(point, 0, last), 0);
    const Tensor below = floor(inside);
    const Tensor is_above = eq(iota(builder, {2 * side}, mod(tap, 2)), 1);
    return {where(is_above, minimum(below + 1, last), below).to(DType::I32),
            where(counts, where(is_above, inside - below, 1 - (inside - below)), 0)};
  }

  Samples squares_at(const Regions& regions, const std::array<Tensor, 2>& first, int64_t side) const {
    const auto [rows, row_weights] = taps_along(0, regions.axes[0], first[0], side);
    const auto [columns, column_weights] = taps_along(1, regions.axes[1], first[1], side);
    const auto down = [](const Tensor& x) { return x.unsqueeze(2).unsqueeze(4); };
    const auto across = [](const Tensor& x) { return x.unsqueeze(1).unsqueeze(3); };
    return {subscript(image_, {regions.image.along(0, 5), down(rows), across(columns)}),
            down(row_weights).unsqueeze(5) * across(column_weights).unsqueeze(5)};
  }

  Samples whole_grids() const {
    const Tensor zeros = literal(regions_.axes[0].bin, 0).expand({pooled_[0]});
    return squares_at(regions_, {zeros, zeros}, ratio_);
  }

  // Each region has a grid of its own size, so all their squares are numbered, and the work follows their number.
  // `add` takes the total, `source`, each square's region and the squares.
  template <class Add>
  Tensor for_each_square(const Tensor& zeros, const Tensor& source, const Add& add) const {
    const auto squares_along = [](const Regions::Axis& axis) {
      return elementwise(Arith::TruncDiv, {axis.grid.to(DType::I64) + (kSquareSide - 1), kSquareSide});
    };
    const Tensor counts = squares_along(regions_.axes[0]) * squares_along(regions_.axes[1]);
    const Tensor ends = accumulate(op::Reduction::Sum, counts, 0);
    const Tensor total = sum(counts, {0}).reshape({});
    std::vector<Tensor> fixed = {source, total, ends, ends - counts};
    for (const Tensor& column : regions_.columns()) fixed.push_back(column);
    const auto add_batch = [&](const std::vector<Tensor>& state, const std::vector<Tensor>& given) {
      // Squares past the end fall below the last region's grid, where they have no weight.
      const Tensor square = state[1] + arange(state[1].builder(), kSquaresAtOnce);
      const Tensor region = search(given[2], minimum(square, given[1] - 1), true);
      std::vector<Tensor> columns;
      for (const Tensor& column : std::span(given).subspan(4)) columns.push_back(rows_at(column, region));
      const Regions chosen = Regions::from(columns);
      const Tensor place = square - rows_at(given[3], region);
      const Tensor width = maximum(squares_along(chosen.axes[1]), 1);
      const Tensor row = elementwise(Arith::TruncDiv, {place, width});
      const auto first = [&](const Tensor& at) { return (at * kSquareSide).to(source.dtype()); };
      const Samples samples = squares_at(chosen, {first(row), first(place - row * width)}, kSquareSide);
      const Tensor next = state[1] + kSquaresAtOnce;
      return NextIteration{next < given[1], {add(state[0], given[0], region, samples), next}};
    };
    return repeat_while(total > 0, {zeros, literal(total, 0)}, fixed, add_batch)[0];
  }

  Shape image_;   // Channels last.
  Shape pooled_;  // Likewise.
  int64_t ratio_;
  Regions regions_;
};

}  // namespace

void add_detection_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("torchvision.nms.default spotweld.grouped_nms.default", [](Args args) {
    const auto [order, kept] = suppress(args);
    return rows_at(order, true_positions(kept, args.shape()[0]));
  });
  rules.add("torchvision.nms.default.length spotweld.grouped_nms.default.length",
            [](Args args) { return sum(suppress(args).kept.to(DType::I64), {0}); });
  rules.add("torchvision.roi_align.default", [](Args args) {
    return RegionSampler(args, args.tensor("input").shape(), args.shape()).pool(args.tensor("input"));
  });
  rules.add("torchvision._roi_align_backward.default", [](Args args) {
    const Tensor gradient = args.tensor("grad");
    return gradient.empty() ? literal(gradient, 0)
                            : RegionSampler(args, args.shape(), gradient.shape()).spread(gradient);
  });
}

}  // namespace spotweld::aten
