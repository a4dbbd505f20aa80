#include "quantize/weight.h"

#include <algorithm>
#include <array>

namespace spotweld::quantize {
namespace {

using aten::Tensor;

constexpr int64_t kGroupOverhead = 8;  // Scaling a group's sums takes about as long as this many of its products.
// A 4-bit group tries to put its largest weight at -kFirstLevel, and then further out in steps, clipping it.
constexpr double kFirstLevel = 6.75;
constexpr double kLevelStep = 0.25;
constexpr int64_t kLevelsTried = 16;

Tensor odd_bits(Tensor x) {
  for (const int shift : {4, 2, 1}) x = x ^ (x >> shift);
  return x & 1;
}

// The F32 matrix R of op::Quantize.
Tensor rotation(Builder& builder, int64_t size) {
  uint64_t negated = 0;
  for (int k = 0; k < size; ++k) negated |= static_cast<uint64_t>(op::rotation_negates(k)) << k;
  const Coords at = dims_of(Shape{size, size});
  const Tensor k = aten::iota(builder, {size, size}, at[0]);
  const Tensor row = aten::iota(builder, {size, size}, mod(at[1], 4) * (size / 4) + floor_div(at[1], 4));
  return (1 - 2 * (odd_bits(k & row) ^ ((static_cast<int64_t>(negated) >> k) & 1))).to(DType::F32);
}

// Multiplies the last axis by `matrix`.
Tensor transform(const Tensor& x, const Tensor& matrix) {
  const Expr size = x.size(-1);
  return matmul(x.reshape({floor_div(x.count(), size), size}), matrix).reshape(x.shape());
}

Tensor reciprocal(const Tensor& scale) { return where(abs(scale) > 1e-37, 1 / scale, 0); }

Tensor nearest_codes(const Tensor& scaled, int bits) {
  const int half = 1 << (bits - 1);
  return clamp(aten::elementwise(Arith::Round, {scaled}), -half, half - 1);
}

// The scale with the least squared error among those tried, for each group. It is negative where that gives the group's
// largest weight the extra code that negative numbers have.
Tensor search_scales(const Tensor& groups, int bits) {
  const int last = groups.rank() - 1;
  const Tensor highest = amax(groups, {last});
  const Tensor lowest = amin(groups, {last});
  const Tensor extreme = where(highest > -lowest, highest, lowest);
  if (bits == 8) return extreme / -128;
  const Tensor x = groups.unsqueeze(last);
  const Tensor level =
      aten::arange(groups.builder(), kLevelsTried).to(DType::F32).unsqueeze(1) * -kLevelStep - kFirstLevel;
  const Tensor codes = nearest_codes(x * (level * reciprocal(extreme).unsqueeze(last)), bits);
  const Tensor agreement = sum(codes * x, {last + 1}).select(-1, 0);
  const Tensor scale = agreement / maximum(sum(codes * codes, {last + 1}).select(-1, 0), 1);
  const Tensor best = arg_reduce(op::Reduction::ArgMax, agreement * scale, {last}).position;
  return sum(where(eq(positions(scale, last), best), scale, 0), {last});
}

// Keeps `x` in memory as a flat list. It is cut into `digits`, whose dimensions are laid out in `order`.
Tensor packed(const Tensor& x, const Shape& digits, const aten::Axes& order) {
  const Tensor laid_out = x.reshape(digits).permute(order);
  const Tensor flat = laid_out.flatten();
  aten::Axes back(order.size());
  for (int axis = 0; axis < std::ssize(order); ++axis) back[order[axis]] = axis;
  return x.with(x.builder().pack(flat.value(), dims_of(flat.shape())[0]))
      .reshape(laid_out.shape())
      .permute(back)
      .reshape(x.shape());
}

// Lays out U8 [batch, columns, groups, bytes of a group] as the micro-kernels read it.
Tensor interleave(const Tensor& bytes) {
  const Shape shape = bytes.shape();
  return packed(
      bytes, {shape[0], floor_div(shape[1], op::kStripColumns), op::kStripColumns, shape[2], floor_div(shape[3], 4), 4},
      {0, 1, 3, 4, 2, 5});
}

// As [batch, padded columns, groups, group size].
Tensor padded_groups(const Tensor& matrix) {
  const Tensor split =
      in_groups(matrix.pad(1, 0, mod(-matrix.size(1), op::kStripColumns), Scalar::of_int(matrix.dtype(), 0)));
  return split.reshape({split.size(0), split.size(1), split.size(2) * split.size(3), split.size(4)});
}

}  // namespace

int64_t group_size(int64_t channels) {
  static constexpr std::array<int64_t, 3> kSizes = {op::kMaxGroup, 32, op::kMinGroup};
  return std::ranges::min(kSizes, {},
                          [&](int64_t size) { return ceil_div(channels, size).value() * (size + kGroupOverhead); });
}

Tensor in_groups(const Tensor& x) {
  const Expr channels = x.size(-1);
  const int64_t size = group_size(channels.value());
  Shape shape = x.shape();
  shape.back() = ceil_div(channels, size);
  shape.emplace_back(size);
  return x.pad(-1, 0, mod(-channels, size), Scalar::of_int(x.dtype(), 0)).reshape(shape);
}

Weight encode(const Tensor& matrix, int bits) {
  const Tensor split = padded_groups(matrix.to(DType::F32));
  const Shape shape = split.shape();
  const int64_t size = shape.back().value();
  const Tensor groups = transform(split, rotation(matrix.builder(), size));
  const Tensor scales =
      packed(search_scales(groups, bits).select(-1, 0).to(DType::BF16),
             {shape[0], floor_div(shape[1], op::kStripColumns), op::kStripColumns, shape[2]}, {0, 1, 3, 2});
  Tensor codes =
      (nearest_codes(groups * reciprocal(scales.widened()).unsqueeze(3), bits) + (1 << (bits - 1))).to(DType::I32);
  if (bits == 4) codes = codes.slice(3, 0, size / 2) | (codes.slice(3, size / 2, size / 2) << 4);
  return {bits, interleave(codes.to(DType::U8)), scales};
}

Tensor encode_integers(const Tensor& matrix) { return interleave(padded_groups(matrix).bitcast(DType::U8) ^ 128); }

Tensor decode(const Weight& part) {
  Tensor codes = part.bytes.to(DType::I32);
  if (part.bits == 4) codes = aten::concat({codes & 15, codes >> 4}, -1);
  const int64_t size = codes.size(-1).value();
  const Tensor rotated =
      (codes - (1 << (part.bits - 1))).to(DType::F32) * part.scales.widened().unsqueeze(part.scales.rank());
  return transform(rotated, rotation(codes.builder(), size).transpose(0, 1) / size);
}

}  // namespace spotweld::quantize
