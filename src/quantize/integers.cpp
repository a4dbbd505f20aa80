#include "quantize/integers.h"

#include <algorithm>

#include "graph/attributes.h"
#include "graph/regions.h"
#include "graph/repeats.h"
#include "quantize/products.h"

namespace spotweld::quantize {
namespace {

using aten::Tensor;

constexpr int64_t kMinByteDepth = op::kMinGroup;
constexpr int64_t kMaxByteDepth = (1 << 17) - 1;  // Longer sums could leave I32.
constexpr int64_t kMinByteColumns = 12;           // Most of a strip.
// With fewer rows, laying out an operand in each call takes longer than a plain reduction.
constexpr int64_t kMinRowsToInterleave = 5;

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

// (codes - zero) * scale. All three have the shape of the value.
struct Affine {
  Tensor codes;
  std::optional<Tensor> zero = std::nullopt;
  std::optional<Tensor> scale = std::nullopt;

  template <class Change>
  Affine with_each(const Change& change) const {
    return {change(codes), zero ? std::optional(change(*zero)) : zero, scale ? std::optional(change(*scale)) : scale};
  }
};

// Half types are left out, since eager rounds each dequantised element to them.
std::optional<Affine> find_affine(const Tensor& x) {
  if (is_byte(x.dtype())) return Affine{x};
  const Op* producer = x.builder().graph().producer(x.value());
  if (producer == nullptr || is_half(x.dtype()) || producer->operands.empty()) return std::nullopt;
  const op::Kind kind = producer->kind;
  const Tensor first = x.with(producer->operands[0]);
  const Tensor last = x.with(producer->operands.back());
  const auto is = [&](Arith arith) { return kind == op::Kind(op::Elementwise{arith}); };
  if (const auto* view = std::get_if<op::View>(&kind)) {
    const std::optional<Affine> source = find_affine(first);
    if (!source) return std::nullopt;
    return source->with_each([&](const Tensor& part) { return part.view(x.shape(), view->map); });
  }
  if (is(Arith::Cast)) {
    const bool keeps_value = is_float(x.dtype()) || (!is_float(first.dtype()) && x.dtype() != DType::Bool &&
                                                     byte_size(x.dtype()) > byte_size(first.dtype()));
    return keeps_value ? find_affine(first) : std::nullopt;
  }
  // Narrow integers could wrap.
  if (!(is(Arith::Sub) && byte_size(x.dtype()) >= 4) && !(is(Arith::Mul) && is_float(x.dtype()))) return std::nullopt;
  const Op* inner = x.builder().graph().producer(first.value());
  if (inner != nullptr && inner->kind == kind) return std::nullopt;  // It bounds the recursion.
  std::optional<Affine> found = find_affine(first);
  if (!found || found->scale || (is(Arith::Sub) && found->zero)) return std::nullopt;
  (is(Arith::Sub) ? found->zero : found->scale) = last;
  return found;
}

// With I8 codes, and without a zero point that is known to be 0.
Affine with_signed_codes(Affine x) {
  if (x.codes.dtype() == DType::U8) {
    x.codes = (x.codes ^ 128).bitcast(DType::I8);
    x.zero = x.zero ? x.zero->to(DType::F64) - 128 : aten::full(x.codes.builder(), Scalar::of_float(DType::F64, -128));
  }
  if (const auto known = x.zero ? x.zero->constant() : std::nullopt; known && known->as_float() == 0) x.zero.reset();
  return x;
}

// Cuts the scale and the zero point down to size 1 in all dimensions along which they repeat. Those in [first, end)
// must be among them.
std::optional<Affine> uniform_along(Affine x, int first, int end) {
  for (std::optional<Tensor>* part : {&x.zero, &x.scale}) {
    if (!*part) continue;
    const Tensor whole = **part;
    const std::optional<Scalar> known = whole.constant();
    const Tensor distinct = known ? aten::full(whole.builder(), *known, Shape(whole.rank(), 1))
                                  : whole.with(without_repeats(whole.builder(), whole.value(), 0, whole.rank()));
    if (distinct.count(aten::axis_range(first, end)) != 1) return std::nullopt;
    *part = distinct;
  }
  return with_signed_codes(x);
}

bool has_fixed_elements(const Tensor& x) {
  const Op* op = x.builder().graph().producer(x.value());
  return std::ranges::all_of(x.shape(), &Expr::is_constant) && (op == nullptr || !op::uses_sizes(op->kind));
}

// Also where the scales are not known to be.
Factor codes_of(const Factor& whole, const Tensor& codes) {
  const Graph& graph = codes.builder().graph();
  Value root = codes.value();
  while (graph.producer(root) != nullptr && graph.producer(root)->is<op::View>())
    root = graph.producer(root)->operands[0];
  const auto input = std::ranges::find(graph.inputs(), root, &Input::value);
  return {codes, whole.is_frozen || (input != graph.inputs().end() && input->constant)};
}

bool suits_bytes(const Expr& depth) {
  return depth.is_constant() && depth.value() >= kMinByteDepth && depth.value() <= kMaxByteDepth;
}

// Frozen sums are packed, so that a file holds them, and not a second copy of the codes to compute them from.
Tensor sum_of_codes(const Factor& codes, const aten::Axes& axes) {
  const Tensor sums = sum(codes.tensor.to(DType::I32), axes);
  if (!codes.is_frozen || !sums.count().is_constant()) return sums;
  const Tensor flat = sums.flatten().pad(0, 0, mod(-sums.count(), op::kStripColumns), Scalar::of_int(DType::I32, 0));
  const Tensor packed = flat.with(flat.builder().pack(flat.value(), dims_of(flat.shape())[0]));
  return packed.slice(0, 0, sums.count()).reshape(sums.shape());
}

// The sums of the products of (a - a.zero) and (b - b.zero), times the scales. They are found in F64, which holds them
// exactly. `sum_of_a` and `sum_of_b` give the sums of the codes. Everything broadcasts against `sums`.
Tensor dequantize_sums(const Tensor& sums, const Affine& a, const Affine& b, const Expr& depth,
                       const std::function<Tensor()>& sum_of_a, const std::function<Tensor()>& sum_of_b) {
  if (!a.zero && !b.zero && !a.scale && !b.scale) return sums;
  const auto wide = [](const Tensor& x) { return x.to(DType::F64); };
  Tensor total = wide(sums);
  if (a.zero) total = total - wide(*a.zero) * wide(sum_of_b());
  if (b.zero) {
    const Tensor rest = a.zero ? wide(sum_of_a()) - wide(*a.zero) * depth.value() : wide(sum_of_a());
    total = total - wide(*b.zero) * rest;
  }
  for (const std::optional<Tensor>& scale : {a.scale, b.scale}) {
    if (scale) total = total * wide(*scale);
  }
  return total;
}

// Which of x [batch..., m, k] and w [batch..., n, k] to interleave: a frozen one, or else the smaller. The kernels read
// the other where it lies.
std::optional<Tensor> exact_product(const Factor& x, const Factor& w) {
  const auto distinct = [](const Factor& factor) {
    return factor.tensor.with(without_repeats(factor.tensor.builder(), factor.tensor.value()));
  };
  const auto cost = [&](const Factor& own, const Factor& other) -> std::optional<int64_t> {
    if (other.is_frozen || !has_fixed_elements(distinct(own))) return std::nullopt;
    const int64_t columns = own.tensor.size(-2).value();
    const int64_t rows = other.tensor.size(-2).range().hi;
    if (own.is_frozen) return columns >= kMinByteColumns ? std::optional(0) : std::nullopt;
    if (std::min(rows, columns) < kMinRowsToInterleave || std::max(rows, columns) < kMinByteColumns)
      return std::nullopt;
    return distinct(own).count().value();
  };
  const std::optional<int64_t> direct = cost(w, x);
  const std::optional<int64_t> swapped = cost(x, w);
  if (direct && (!swapped || *direct <= *swapped)) return integer_linear(x.tensor, distinct(w));
  if (swapped) return integer_linear(w.tensor, distinct(x)).transpose(-1, -2);
  return std::nullopt;
}

// Padding a dequantised tensor with 0 is padding its codes with the zero point.
std::optional<Affine> find_padded_affine(const Tensor& x) {
  const Op* op = x.builder().graph().producer(x.value());
  const std::optional<op::Pad> pad =
      op != nullptr && op->is<op::Pad>() ? std::optional(*op->as<op::Pad>()) : std::nullopt;
  const std::optional<Affine> found = find_affine(pad ? x.with(op->operands[0]) : x);
  if (!found) return std::nullopt;
  const std::optional<Scalar> zero = found->zero ? found->zero->constant() : Scalar::of_int(DType::I64, 0);
  std::optional<Affine> uniform = uniform_along(*found, 1, x.rank());
  if (!pad || !uniform) return uniform;
  if (!zero || pad->fill.as_float() != 0 || pad->before[0] != 0 || x.size(0) != found->codes.size(0))
    return std::nullopt;
  const double fill = zero->as_float() - (found->codes.dtype() == DType::U8 ? 128 : 0);
  if (!(fill >= -128 && fill <= 127) || fill != static_cast<int>(fill)) return std::nullopt;
  std::vector<Expr> after;
  after.reserve(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis)
    after.push_back(x.size(axis) - pad->before[axis] - found->codes.size(axis));
  uniform->codes = uniform->codes.pad(pad->before, after, Scalar::of_int(DType::I8, static_cast<int>(fill)));
  return uniform;
}

}  // namespace

bool may_multiply_bytes(const Graph& graph) {
  const auto has_bytes = [](const Graph& part) {
    return std::ranges::any_of(part.ops(), [&](const Op& op) {
      return op.kind == op::Kind(op::Elementwise{Arith::Cast}) && is_byte(part.type(op.operands[0]).dtype);
    });
  };
  return std::ranges::any_of(graph.ops(),
                             [&](const Op& op) { return std::ranges::any_of(op.regions, may_multiply_bytes); }) ||
         (has_bytes(graph) &&
          any_op(graph, [](const Op& op) { return op.is<op::Matmul>() || op.is<op::Convolution>(); }));
}

std::optional<Tensor> matmul_of_bytes(const Factor& a, const Factor& b) {
  const int last = a.tensor.rank() - 1;
  const Expr depth = a.tensor.size(last);
  if (!suits_bytes(depth) || (!is_float(a.tensor.dtype()) && byte_size(a.tensor.dtype()) < 4)) return std::nullopt;
  std::optional<Affine> x = find_affine(a.tensor);
  std::optional<Affine> w = x ? find_affine(b.tensor) : std::nullopt;
  if (!x || !w || (!is_float(a.tensor.dtype()) && (x->zero || w->zero))) return std::nullopt;
  x = uniform_along(*x, last, last + 1);
  w = uniform_along(*w, last - 1, last);
  if (!x || !w) return std::nullopt;
  const std::optional<Tensor> sums = exact_product(codes_of(a, x->codes), codes_of(b, w->codes.transpose(-1, -2)));
  if (!sums) return std::nullopt;
  const auto sum_along = [](const Factor& whole, const Tensor& codes, int axis) {
    return sum_of_codes(codes_of(whole, codes.with(without_repeats(codes.builder(), codes.value()))), {axis});
  };
  const Tensor total = dequantize_sums(
      *sums, *x, *w, depth, [&] { return sum_along(a, x->codes, last); },
      [&] { return sum_along(b, w->codes, last - 1); });
  return is_float(a.tensor.dtype()) || total.dtype() == DType::I32 ? total : total.to(DType::I64);
}

std::optional<Tensor> convolution_of_bytes(const Factor& input, const Tensor& weight, const op::Convolution& attributes,
                                           const Shape& result) {
  const int rank = weight.rank();
  if (input.is_frozen || !is_float(weight.dtype()) || !has_fixed_elements(weight)) return std::nullopt;
  const Expr depth = weight.count(aten::axis_range(1, rank));
  const Expr columns = floor_div(weight.size(0), attributes.groups);
  if (!suits_bytes(depth) || !suits_bytes(weight.size(1)) || columns.value() < kMinByteColumns) return std::nullopt;
  const std::optional<Affine> x = find_padded_affine(input.tensor);
  std::optional<Affine> w = x ? find_affine(weight) : std::nullopt;
  if (w) w = uniform_along(*w, 1, rank);
  if (!x || !w) return std::nullopt;
  const auto along_channels = [](const Tensor& part) { return part.rank() == 0 ? part : part.transpose(0, 1); };
  const auto sum_of_windows = [&] {
    Shape split = x->codes.shape();
    split[1] = weight.size(1);
    split.insert(split.begin() + 1, attributes.groups);
    const Tensor pixels = sum(x->codes.reshape(split).to(DType::I32), {2}).select(2, 0);
    Shape window = weight.shape();
    window[0] = attributes.groups;
    window[1] = 1;
    const Tensor ones = aten::full(weight.builder(), Scalar::of_int(DType::I32, 1), window);
    const Tensor sums = weight.with(weight.builder().convolution(pixels.value(), ones.value(), attributes));
    return attributes.groups == 1
               ? sums
               : sums.remap(1, weight.size(0), [&](const Expr& out) { return floor_div(out, columns); });
  };
  return dequantize_sums(integer_convolution(x->codes, w->codes, attributes, result), *x, w->with_each(along_channels),
                         depth, sum_of_windows,
                         [&] { return along_channels(sum_of_codes({w->codes, true}, aten::axis_range(1, rank))); });
}

}  // namespace spotweld::quantize
