#include "quantize/products.h"

#include <algorithm>

#include "graph/chosen_matrices.h"

namespace spotweld::quantize {
namespace {

using aten::Tensor;

// Where a product finds its operands. It runs over `shape`, whose last `group_axes` are summed.
struct Domain {
  Shape shape;
  int group_axes = 1;
  Coords in_x;  // The group of the activations.
  Coords in_weight;

  Value with_elements(const Tensor& groups, Coords map) const {
    Shape whole = shape;
    whole.push_back(groups.size(-1));
    map.push_back(dims_of(whole).back());
    return groups.view(whole, std::move(map)).value();
  }
};

Tensor multiply(const Tensor& x, const Weight& weight, const Domain& domain) {
  Builder& builder = x.builder();
  const auto& [shape, group_axes, in_x, in_weight] = domain;
  const std::vector<Value> quantized = builder.quantize(in_groups(x.to(DType::F32)).value());
  return x.with(builder.quantized_dot(
      {domain.with_elements(x.with(quantized[0]), in_x), domain.with_elements(weight.bytes, in_weight),
       builder.view(quantized[2], shape, in_x), builder.view(quantized[1], shape, in_x),
       weight.scales.view(shape, in_weight).widened().value()},
      {weight.bits, group_axes}));
}

Expr group_count(const Expr& channels) { return ceil_div(channels, group_size(channels.value())); }

Domain linear_domain(const Tensor& x, const Tensor& w) {
  const int batch = x.rank() - 2;
  Shape matrices = w.shape();
  matrices.resize(batch);
  Shape shape = x.shape();
  shape.back() = w.size(-2);
  shape.push_back(group_count(x.size(-1)));
  Coords in_x = dims_of(shape);
  const Coords in_weight = {linearize(dims_of(matrices), matrices), in_x[batch + 1], in_x.back()};
  in_x.erase(in_x.end() - 2);
  return {shape, 1, in_x, in_weight};
}

Tensor with_one_tap(const Tensor& w) {
  return w.reshape({w.count(aten::axis_range(0, w.rank() - 2)), w.size(-2), 1, w.size(-1)});
}

Tensor multiply_integers(const Tensor& x, const Tensor& w, const Domain& domain) {
  const Tensor groups = in_groups(x);
  const Tensor codes = x.with(x.builder().pack(groups.value(), linearize(dims_of(groups.shape()), groups.shape())));
  const Tensor sums = sum(codes.to(DType::I32), {x.rank()}).select(-1, 0);
  return x.with(x.builder().quantized_dot(
      {domain.with_elements(codes, domain.in_x), domain.with_elements(encode_integers(w), domain.in_weight),
       sums.view(domain.shape, domain.in_x).value()},
      {.group_axes = domain.group_axes}));
}

// Over [group, pixel loops..., out, window..., groups of channels]. Each pixel of the input has scales of its own.
Tensor convolve_in_groups(const Tensor& input, const Tensor& w, const op::Convolution& attributes, const Shape& result,
                          const std::function<Tensor(const Tensor&, const Tensor&, const Domain&)>& product) {
  const int spatial = input.rank() - 2;
  const Shape kernel = w.shape();
  const Shape window(kernel.begin() + 2, kernel.end());
  const Expr outputs = floor_div(kernel[0], attributes.groups);
  const Tensor weight = w.move_axis(1, -1).reshape({attributes.groups, outputs, element_count(window), kernel[1]});
  Shape image = input.move_axis(1, -1).shape();
  Shape pixels(result.begin() + 1, result.end());
  pixels[0] = result[0];
  // A window of one pixel with no stride reads the input in step with the result, so all pixels are one loop.
  const bool in_step = std::equal(pixels.begin(), pixels.end(), image.begin());
  const Shape loops = in_step ? Shape{element_count(pixels)} : pixels;
  image.pop_back();
  if (in_step) image = loops;
  image.insert(image.end(), {attributes.groups, kernel[1]});

  Shape shape = {attributes.groups};
  shape.insert(shape.end(), loops.begin(), loops.end());
  shape.push_back(outputs);
  shape.insert(shape.end(), window.begin(), window.end());
  shape.push_back(group_count(kernel[1]));
  const Coords at = dims_of(shape);
  const std::span tap = std::span(at).subspan(loops.size() + 2, spatial);
  Coords in_x = {at[1]};
  for (int k = 0; k < spatial && !in_step; ++k)
    in_x.push_back(at[k + 2] * attributes.stride[k] + tap[k] * attributes.dilation[k]);
  in_x.insert(in_x.end(), {at[0], at.back()});
  const Tensor sums = product(
      input.move_axis(1, -1).reshape(image), weight,
      {shape, spatial + 1, in_x, {at[0], at[loops.size() + 1], linearize(tap, window) * shape.back() + at.back()}});
  pixels.push_back(kernel[0]);
  return sums.move_axis(0, -2).reshape(pixels).move_axis(-1, 1);
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& w, int bits) {
  return multiply(x, encode(with_one_tap(w), bits), linear_domain(x, w));
}

Tensor chosen_linear(const Tensor& x, const Tensor& stack, const Tensor& choices, int bits) {
  const auto chosen = [](const Tensor& from, const Tensor& index) {
    return from.with(choose_from(from.builder(), from.value(), index.value()));
  };
  Weight weight = encode(with_one_tap(stack), bits);
  for (Tensor* part : {&weight.bytes, &weight.scales}) *part = chosen(*part, choices.flatten());
  return multiply(x, weight, linear_domain(x, chosen(stack, choices)));
}

Tensor integer_linear(const Tensor& x, const Tensor& w) {
  return multiply_integers(x, with_one_tap(w), linear_domain(x, w));
}

Tensor convolution(const Tensor& input, const Tensor& w, const op::Convolution& attributes, const Shape& result,
                   int bits) {
  return convolve_in_groups(input, w, attributes, result,
                            [&](const Tensor& x, const Tensor& matrix, const Domain& domain) {
                              return multiply(x, encode(matrix, bits), domain);
                            });
}

Tensor integer_convolution(const Tensor& input, const Tensor& w, const op::Convolution& attributes,
                           const Shape& result) {
  return convolve_in_groups(input, w, attributes, result, multiply_integers);
}

Tensor lookup(const Tensor& table, const Tensor& index, op::Addressing addressing, int bits) {
  Weight weight = encode(table.reshape({1, table.size(0), 1, table.size(1)}), bits);
  for (Tensor* part : {&weight.bytes, &weight.scales}) {
    const Tensor source = part->select(0, 0).slice(0, 0, table.size(0));
    Shape shape = index.shape();
    for (int axis = 1; axis < source.rank(); ++axis) shape.push_back(source.size(axis));
    const Coords at = dims_of(shape);
    addressing.map = {std::nullopt};
    addressing.map.insert(addressing.map.end(), at.begin() + index.rank(), at.end());
    const Tensor rows = index.view(shape, {at.begin(), at.begin() + index.rank()});
    *part = table.with(table.builder().gather(source.value(), {rows.value()}, addressing));
  }
  const Tensor groups = decode(weight);
  Shape shape = index.shape();
  shape.push_back(groups.size(-2) * groups.size(-1));
  return groups.reshape(shape).slice(-1, 0, table.size(1));
}

}  // namespace spotweld::quantize
