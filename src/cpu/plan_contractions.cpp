// Rewrites each Matmul and Convolution as a Dot over views, choosing its tile and what to pack.
//
// A tile reads one operand as vectors, which must be packed into panels, and the other one element at a time, in any
// layout. Packing the smaller operand is cheaper, so a linear layer usually packs its activations and reads its weights
// where they lie. Its result then comes out transposed, and stays so for as long as its consumers let it.
#include <algorithm>
#include <numeric>

#include "cpu/backend.h"
#include "cpu/tile.h"
#include "graph/rewrite.h"

namespace spotweld::cpu {
namespace {

constexpr double kPackCyclesPerVector = 8;  // A read from the last-level cache, a transpose and a write.
constexpr int64_t kMinTiledProducts = 512;  // Below this, a plain reduction has less code and is no slower.
constexpr int64_t kMinTiledChannels = 4;    // Output channels in a group.
constexpr int64_t kMinChannelsLast = 8;     // Fewer channels than this fill too little of a vector.

// What is known of a value that is a view of an input.
struct InputView {
  Expr address;
  bool constant = false;
};

std::optional<InputView> as_input_view(const Graph& graph, Value value) {
  Coords coords = dims_of(graph.type(value).shape);
  for (const Op* op = graph.producer(value); op != nullptr; op = graph.producer(value)) {
    const auto* view = op->as<op::View>();
    if (view == nullptr) return std::nullopt;
    Coords mapped;
    for (const Expr& coordinate : view->map) mapped.push_back(substitute(coordinate, VarKind::Dim, coords));
    coords = std::move(mapped);
    value = op->operands[0];
  }
  const Type& type = graph.type(value);
  if (!type.layout) return std::nullopt;
  return InputView{dot(coords, type.layout->strides),
                   std::ranges::find(graph.inputs(), value, &Input::value)->constant};
}

std::optional<int64_t> stride_of(const std::optional<InputView>& view, int dim) {
  return view ? coefficient(view->address, VarKind::Dim, dim) : std::nullopt;
}

std::vector<int> sequence(int begin, int end) {
  std::vector<int> numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

// Dense, with the dimensions laid out in `order`.
Value pack_dense(Builder& builder, Value value, const std::vector<int>& order) {
  const Shape shape = builder.shape(value);
  return builder.pack(value, dot(dims_of(shape), dense_strides(shape, order)));
}

// [outer..., depth..., columns] as [outer..., panel, depth..., width].
Value pack_panels(Builder& builder, Value value, int outer, int width) {
  Shape shape = builder.shape(value);
  Coords coords = dims_of(shape);
  shape.insert(shape.begin() + outer, ceil_div(shape.back(), width));
  coords.insert(coords.begin() + outer, floor_div(coords.back(), width));
  shape.back() = width;
  coords.back() = mod(coords.back(), width);
  return builder.pack(value, linearize(coords, shape));
}

Value widen(Builder& builder, Value value) { return builder.cast(value, arithmetic_type(builder.dtype(value))); }

Value swap_last(Builder& builder, Value value) {
  std::vector<int> order = sequence(0, builder.graph().type(value).rank());
  std::swap(order[order.size() - 1], order[order.size() - 2]);
  return builder.permute(value, order);
}

// Cuts each batch dimension along which a view repeats itself down to one, so that nothing is packed twice.
Value without_repeats(Builder& builder, Value value) {
  const Op* op = builder.graph().producer(value);
  if (op == nullptr || !op->is<op::View>()) return value;
  const Coords map = op->as<op::View>()->map;
  for (int dim = 0; dim + 2 < builder.graph().type(value).rank(); ++dim) {
    if (std::ranges::none_of(map, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); })) {
      value = builder.slice(value, dim, 0, 1);
    }
  }
  return value;
}

// Whether stepping along a matrix's rows or columns takes a division.
bool is_awkward(const Graph& graph, Value value) {
  const Op* op = graph.producer(value);
  if (op == nullptr || !op->is<op::View>()) return false;
  const int rank = graph.type(value).rank();
  const std::optional<InputView> input = as_input_view(graph, value);
  return std::ranges::any_of(input ? Coords{input->address} : op->as<op::View>()->map, [&](const Expr& e) {
    return !coefficient(e, VarKind::Dim, rank - 1) || !coefficient(e, VarKind::Dim, rank - 2);
  });
}

// A product whose first operand is [batch..., rows, depth] and second [batch..., depth, columns].
struct Product {
  Value first;
  Value second;
  std::optional<op::Tile> tile = std::nullopt;
  bool packs = true;
  double cycles = 0;
};

Product plan_product(const Graph& graph, Value first, Value second, const Target& target) {
  const Type& type = graph.type(second);
  const int last = type.rank() - 1;
  const int64_t rows = graph.type(first).shape[last - 1].value();
  const int64_t depth = type.shape[last - 1].value();
  const int64_t columns = type.shape[last].value();
  const DType dtype = arithmetic_type(type.dtype);
  const int64_t row_stride = stride_of(as_input_view(graph, first), last - 1).value_or(depth) * byte_size(type.dtype);
  const TileChoice choice = choose_tile(rows, columns, dtype, row_stride, target);
  const std::optional<InputView> input = as_input_view(graph, second);
  // Packing costs more than it saves if few tiles would read the result.
  const bool in_place = stride_of(input, last) == 1 && !is_awkward(graph, second) && !input.value().constant &&
                        (rows <= int64_t{2} * choice.tile.rows || columns <= choice.tile.lanes);
  const bool free = in_place || (input && input->constant);
  const double vectors = static_cast<double>(columns * byte_size(dtype)) / target.vector_bytes();
  return {first, second, choice.tile, !in_place,
          static_cast<double>(depth) * (choice.cycles + (free ? 0 : kPackCyclesPerVector * vectors))};
}

Value build_product(Builder& builder, Product product) {
  const Shape first_shape = builder.shape(product.first);
  const int rank = static_cast<int>(first_shape.size());
  Shape shape = first_shape;
  shape.insert(shape.end() - 1, builder.shape(product.second).back());
  if (product.tile) {
    product.first = without_repeats(builder, product.first);
    product.second = without_repeats(builder, product.second);
    if (is_awkward(builder.graph(), product.first))
      product.first = pack_dense(builder, product.first, sequence(0, rank));
    if (product.packs) {
      // Weights that are packed once stay narrow in memory, and are widened in registers.
      const bool weights = as_input_view(builder.graph(), product.second).value_or(InputView{}).constant;
      product.second = pack_panels(builder, weights ? product.second : widen(builder, product.second), rank - 2,
                                   product.tile->lanes);
    }
  }
  const Coords dims = dims_of(shape);
  const auto spread = [&](Value operand, const Expr& second_last, const Expr& last) {
    const Shape own = builder.shape(operand);
    Coords map;
    for (int dim = 0; dim + 2 < rank; ++dim) map.push_back(own[dim] == 1 ? 0 : dims[dim]);
    map.insert(map.end(), {second_last, last});
    return widen(builder, builder.view(operand, shape, std::move(map)));
  };
  const Value first = spread(product.first, dims[rank - 2], dims[rank]);
  return builder.dot(first, spread(product.second, dims[rank], dims[rank - 1]), {rank}, product.tile);
}

Value matmul(Builder& builder, Value a, Value b, const Target& target) {
  const Shape shape = builder.shape(a);
  const int64_t rows = shape[shape.size() - 2].value();
  const int64_t depth = shape.back().value();
  const int64_t columns = builder.shape(b).back().value();
  if (!is_float(builder.dtype(a)) || std::min({rows, columns, depth}) == 1 ||
      rows * columns * depth < kMinTiledProducts) {
    return build_product(builder, {a, b});
  }
  const Value b_transposed = swap_last(builder, b);
  const Value a_transposed = swap_last(builder, a);
  const Product direct = plan_product(builder.graph(), a, b, target);
  const Product swapped = plan_product(builder.graph(), b_transposed, a_transposed, target);
  // A transposed result may have to be turned back.
  const double turning = kPackCyclesPerVector / 2 * static_cast<double>(rows * columns * 4) / target.vector_bytes();
  if (direct.cycles <= swapped.cycles + turning) return build_product(builder, direct);
  return swap_last(builder, build_product(builder, swapped));
}

// Convolutions run with channels innermost, so that a tile's lanes are output channels and its rows are pixels.
class ConvolutionPlanner {
 public:
  ConvolutionPlanner(Builder& builder, const op::Convolution& attributes, Value input, Value weight, Shape result)
      : builder_(builder),
        attributes_(attributes),
        input_(input),
        weight_(weight),
        result_(std::move(result)),
        kernel_(builder.shape(weight)),
        spatial_(static_cast<int>(result_.size()) - 2),
        group_channels_(kernel_[0].value() / attributes.groups) {}

  Value build(const Target& target) {
    const int64_t depth = element_count(kernel_).value() / kernel_[0].value();
    const bool tiled = is_float(builder_.dtype(input_)) && group_channels_ >= kMinTiledChannels && depth > 1 &&
                       element_count(result_).value() > result_[1].value();
    return tiled ? build_tiled(target) : build_plain();
  }

 private:
  std::vector<int> channels_last() const {
    std::vector<int> order = sequence(1, spatial_ + 2);
    order[0] = 0;
    order.push_back(1);
    return order;
  }

  // The input's coordinates for a pixel [n, spatial...] of the result, a place in the window and a channel.
  Coords input_coords(std::span<const Expr> pixel, std::span<const Expr> window, const Expr& channel) const {
    Coords coords = {pixel[0], channel};
    for (int k = 0; k < spatial_; ++k) {
      coords.push_back(pixel[k + 1] * attributes_.stride[k] + window[k] * attributes_.dilation[k]);
    }
    return coords;
  }

  // Depthwise and other narrow convolutions: a reduction over [n, out, spatial..., in, window...].
  Value build_plain() {
    const Op* producer = builder_.graph().producer(input_);
    const Value unpadded = producer != nullptr && producer->is<op::Pad>() ? producer->operands[0] : input_;
    const bool planar = stride_of(as_input_view(builder_.graph(), unpadded), spatial_ + 1) == 1;
    if (!planar && kernel_[0].value() >= kMinChannelsLast) {
      std::vector<int> order = sequence(1, spatial_ + 2);
      order.push_back(0);
      weight_ = pack_dense(builder_, weight_, order);
    }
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

  // The pixels [n, spatial...] as loops, the last of which a tile's rows follow. A window of one pixel with no stride
  // reads the input in step with the result, so then all of them are one loop.
  Shape pixel_loops() const {
    Shape pixels(result_.begin() + 1, result_.end());
    pixels[0] = result_[0];
    const Shape input = builder_.shape(input_);
    if (std::equal(input.begin() + 2, input.end(), result_.begin() + 2)) return {element_count(pixels)};
    std::erase(pixels, Expr(1));
    return pixels;
  }

  // A Dot over [group, pixel loops..., out, window..., in].
  Value build_tiled(const Target& target) {
    const Shape loops = pixel_loops();
    Shape pixels(result_.begin() + 1, result_.end());
    pixels[0] = result_[0];
    const DType dtype = arithmetic_type(builder_.dtype(input_));
    const int64_t row_stride = (builder_.shape(input_)[1] * attributes_.stride.back() * byte_size(dtype)).value();
    const op::Tile tile = choose_tile(loops.back().value(), group_channels_, dtype, row_stride, target).tile;

    Shape split = kernel_;
    split[0] = group_channels_;
    split.insert(split.begin(), attributes_.groups);
    std::vector<int> order = sequence(2, spatial_ + 3);
    order[0] = 0;
    order.insert(order.end(), {2, 1});
    const Value panels =
        pack_panels(builder_, builder_.permute(builder_.reshape(weight_, split), order), 1, tile.lanes);
    const Value image = pack_dense(builder_, widen(builder_, input_), channels_last());

    Shape shape = {attributes_.groups};
    shape.insert(shape.end(), loops.begin(), loops.end());
    shape.emplace_back(group_channels_);
    const int kept = static_cast<int>(shape.size());
    shape.insert(shape.end(), kernel_.begin() + 2, kernel_.end());
    shape.push_back(kernel_[1]);
    const Coords dims = dims_of(shape);
    const Coords pixel = delinearize(linearize(std::span(dims).subspan(1, loops.size()), loops), pixels);
    Coords weight_coords(dims.begin() + kept - 1, dims.end());
    weight_coords[0] = dims[0];
    weight_coords.push_back(dims[kept - 1]);
    const Value first = builder_.view(
        image, shape, input_coords(pixel, std::span(dims).subspan(kept), dims[0] * kernel_[1] + dims.back()));
    const Value sums = builder_.dot(first, widen(builder_, builder_.view(panels, shape, weight_coords)),
                                    sequence(kept, static_cast<int>(shape.size())), tile);

    const Coords out = dims_of(result_);
    Coords out_pixel(out.begin() + 1, out.end());
    out_pixel[0] = out[0];
    Coords map = delinearize(linearize(out_pixel, pixels), loops);
    map.insert(map.begin(), floor_div(out[1], group_channels_));
    map.push_back(attributes_.groups == 1 ? out[1] : mod(out[1], group_channels_));
    return builder_.view(sums, result_, std::move(map));
  }

  Builder& builder_;
  const op::Convolution& attributes_;
  Value input_;
  Value weight_;
  Shape result_;
  Shape kernel_;
  int spatial_;
  int64_t group_channels_;  // Of the result.
};

}  // namespace

Graph plan_contractions(const Graph& graph, const Target& target) {
  return rewrite(
      graph, [&](Builder& builder, const Op& op, const std::vector<Value>& in) -> std::optional<std::vector<Value>> {
        if (op.is<op::Matmul>()) return {{matmul(builder, in[0], in[1], target)}};
        const auto* convolution = op.as<op::Convolution>();
        if (convolution == nullptr) return std::nullopt;
        const Shape& result = graph.type(op.results[0]).shape;
        return {{ConvolutionPlanner(builder, *convolution, in[0], in[1], result).build(target)}};
      });
}

}  // namespace spotweld::cpu
