#include "quantize/survey.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/regions.h"
#include "graph/repeats.h"
#include "quantize/quantize.h"
#include "quantize/weight.h"

namespace spotweld::quantize {
namespace {

using aten::Tensor;

int64_t elements_of(const Type& type) { return estimate(element_count(type.shape)); }

struct Origin {
  bool is_constant = false;
  std::optional<size_t> weight;  // The largest of the weight matrices that a constant follows from.
};

std::vector<Origin> find_origins(const Graph& graph) {
  std::vector<Origin> origins(graph.value_count());
  for (size_t k = 0; const Input& input : graph.inputs()) {
    origins[input.value.id].is_constant = input.constant;
    if (input.constant && graph.type(input.value).rank() > 1) origins[input.value.id].weight = k;
    ++k;
  }
  const auto size = [&](Value x) {
    const std::optional<size_t> weight = origins[x.id].weight;
    return weight ? elements_of(graph.type(graph.inputs()[*weight].value)) : -1;
  };
  for (const Op& op : graph.ops()) {
    if (!op.is<op::View>() && !is_foldable(graph, op)) continue;
    if (!std::ranges::all_of(op.operands, [&](Value x) { return origins[x.id].is_constant; })) continue;
    const Origin origin = op.operands.empty() ? Origin{true} : origins[std::ranges::max(op.operands, {}, size).id];
    for (const Value result : op.results) origins[result.id] = origin;
  }
  return origins;
}

// Nothing unless `w` is a strided view of an input, perhaps in another dtype.
std::optional<Matrix> find_matrix(const Tensor& w) {
  const Graph& graph = w.builder().graph();
  const Coords dims = dims_of(w.shape());
  Coords at = dims;
  Value source = w.value();
  for (const Op* op = graph.producer(source); op != nullptr; op = graph.producer(source)) {
    if (const auto* view = op->as<op::View>()) {
      at = substitute(view->map, VarKind::Dim, at);
    } else if (op->kind != op::Kind(op::Elementwise{Arith::Cast})) {
      return std::nullopt;
    }
    source = op->operands[0];
  }
  const Expr position = linearize(at, graph.type(source).shape);
  const auto position_of = [&](const Coords& coords) { return estimate(substitute(position, VarKind::Dim, coords)); };
  Matrix matrix{.offset = position_of(Coords(dims.size(), 0)), .group = group_size(w.size(-1).value())};
  Expr strided = matrix.offset;
  for (int axis = 0; axis < w.rank(); ++axis) {
    Coords step(dims.size(), 0);
    step[axis] = 1;
    matrix.shape.push_back(w.size(axis).value());
    matrix.strides.push_back(position_of(step) - matrix.offset);
    if (matrix.strides.back() <= 0 && w.size(axis) != 1) return std::nullopt;
    strided = strided + dims[axis] * matrix.strides.back();
  }
  return strided == position ? std::optional(matrix) : std::nullopt;
}

// A product as activations [rows, taps * channels] and a weight [columns, taps, channels].
struct Factors {
  Tensor x;
  Tensor w;
};

std::optional<Factors> matmul_factors(const Tensor& a, const Tensor& b, size_t side) {
  const Tensor x = side == 1 ? a : b.transpose(-1, -2);
  const Tensor w = a.with(without_repeats(a.builder(), (side == 1 ? b.transpose(-1, -2) : a).value()));
  if (w.count(aten::axis_range(0, w.rank() - 2)) != 1) return std::nullopt;
  return Factors{x.reshape({x.count(aten::axis_range(0, x.rank() - 1)), x.size(-1)}),
                 w.reshape({w.size(-2), 1, w.size(-1)})};
}

std::optional<Factors> convolution_factors(const Tensor& input, const Tensor& w, const op::Convolution& attributes,
                                           Shape pixels) {
  if (attributes.groups != 1) return std::nullopt;
  const Shape kernel = w.shape();
  const Shape window(kernel.begin() + 2, kernel.end());
  pixels.erase(pixels.begin() + 1);
  Shape shape = pixels;
  shape.insert(shape.end(), window.begin(), window.end());
  shape.push_back(kernel[1]);
  const Coords at = dims_of(shape);
  Coords map = {at[0], at.back()};
  for (size_t k = 0; k < window.size(); ++k)
    map.push_back(at[k + 1] * attributes.stride[k] + at[pixels.size() + k] * attributes.dilation[k]);
  return Factors{input.view(shape, map).reshape({element_count(pixels), element_count(window) * kernel[1]}),
                 w.move_axis(1, -1).reshape({kernel[0], element_count(window), kernel[1]})};
}

// Every row counts the same, or else a few tokens with huge activations would decide.
Tensor moments_of(const Tensor& rows) {
  const Tensor x = rows.to(DType::F32);
  const Tensor length = sqrt(sum(x * x, {1}));
  const Tensor unit = x * where(eq(length, 0), 0, 1 / length);
  return estimate(x.size(0)) < estimate(x.size(1)) ? unit.unsqueeze(0) : matmul(unit.transpose(0, 1), unit);
}

// Over the elements that are finite without quantising.
Tensor errors_of(const Tensor& rounded, const Tensor& exact) {
  const Tensor want = exact.to(DType::F32).flatten();
  const auto squares = [&](const Tensor& x) { return sum(where(is_finite(want), x * x, 0), {0}); };
  return aten::concat({squares(rounded.to(DType::F32).flatten() - want), squares(want)}, 0);
}

class Surveyor {
 public:
  Surveyor(const Graph& graph, Statistic statistic, const std::vector<size_t>& corrections)
      : graph_(graph), statistic_(statistic), origins_(find_origins(graph)) {
    for (const size_t input : corrections) corrections_.insert(graph.inputs().at(input).value);
  }

  Survey run() && {
    const Rule quantize = quantizing_rule(graph_);
    Graph result = rewrite(graph_, [&](Builder& builder, const Op& op, const std::vector<Value>& in) {
      const std::vector<Value> uncorrected = without_corrections(builder, op, in);
      const size_t first = builder.graph().ops().size();
      const std::optional<std::vector<Value>> replaced = quantize(builder, op, in);
      if (const std::optional<size_t> side = weight_operand(op)) {
        Layer layer = describe(op, *side, builder.graph(), replaced ? std::optional(first) : std::nullopt);
        if (replaced && statistic_ == Statistic::Errors) {
          const Tensor exact(builder, copy_op(builder, graph_, op, uncorrected)[0]);
          layer.output = add_output(errors_of(exact.with(replaced->front()), exact));
        } else if (replaced && !layer.is_lookup) {
          add_moments(layer, op, *side, {builder, in[0]}, {builder, in[1]});
        }
        layers_.push_back(std::move(layer));
      }
      return replaced;
    });
    result.set_outputs(std::move(outputs_));
    return {std::move(result), std::move(layers_)};
  }

 private:
  // The op's operands as they would be if all corrections were zero. Work on weights is repeated for those.
  std::vector<Value> without_corrections(Builder& builder, const Op& op, const std::vector<Value>& in) {
    std::vector<Value> operands = in;
    for (size_t k = 0; k < in.size(); ++k) {
      if (corrections_.contains(op.operands[k])) {
        operands[k] = builder.constant(Scalar::of_int(builder.dtype(in[k]), 0), builder.shape(in[k]));
      } else if (const auto known = uncorrected_.find(op.operands[k]); known != uncorrected_.end()) {
        operands[k] = known->second;
      }
    }
    if (operands != in && !op.results.empty() && origins_[op.results[0].id].is_constant)
      uncorrected_[op.results[0]] = copy_op(builder, graph_, op, operands)[0];
    return operands;
  }

  std::optional<size_t> weight_operand(const Op& op) const {
    const auto is_weight = [&](size_t k) {
      return origins_[op.operands[k].id].weight && is_float(graph_.type(op.operands[k]).dtype);
    };
    if (op.is<op::Gather>()) return is_weight(0) ? std::optional<size_t>(0) : std::nullopt;
    if ((!op.is<op::Matmul>() && !op.is<op::Convolution>()) || is_weight(0) == is_weight(1)) return std::nullopt;
    return is_weight(0) ? 0 : 1;
  }

  // If the op has been replaced, that was by the ops of `quantized` from `first` on.
  Layer describe(const Op& op, size_t side, const Graph& quantized, std::optional<size_t> first) const {
    const size_t position = origins_[op.operands[side].id].weight.value();
    const Input& input = graph_.inputs()[position];
    const Type& type = graph_.type(input.value);
    Layer layer{position, input.name, op.is<op::Gather>(), type.dtype, 0, elements_of(type) * byte_size(type.dtype)};
    if (!first) return layer;
    layer.bits = 8;
    layer.bytes = 0;
    for (const Op& added : std::span(quantized.ops()).subspan(*first)) {
      if (const auto* dot = added.as<op::QuantizedDot>()) layer.bits = dot->bits;
      if (!added.is<op::Pack>()) continue;
      const Type& packed = quantized.type(added.results[0]);
      layer.bytes += elements_of(packed) * byte_size(packed.dtype);
    }
    return layer;
  }

  void add_moments(Layer& layer, const Op& op, size_t side, const Tensor& a, const Tensor& b) {
    const auto* convolution = op.as<op::Convolution>();
    const std::optional<Factors> factors =
        convolution != nullptr ? convolution_factors(a, b, *convolution, graph_.type(op.results[0]).shape)
                               : matmul_factors(a, b, side);
    layer.matrix = factors ? find_matrix(factors->w) : std::nullopt;
    if (!factors || !layer.matrix) return;
    const Op* view = a.builder().graph().producer(factors->x.value());
    const Rows rows = view != nullptr && view->is<op::View>()
                          ? Rows{view->operands[0], factors->x.shape(), view->as<op::View>()->map}
                          : Rows{factors->x.value(), {}, {}};
    auto known = std::ranges::find(measured_, rows, &decltype(measured_)::value_type::first);
    if (known == measured_.end()) known = measured_.emplace(known, rows, add_output(moments_of(factors->x)));
    layer.output = known->second;
  }

  size_t add_output(const Tensor& x) {
    outputs_.push_back(x.builder().place(x.value(), row_major_strides(x.shape())));
    return outputs_.size() - 1;
  }

  using Rows = std::tuple<Value, Shape, Coords>;  // A view, of which sibling products each have a copy.

  const Graph& graph_;
  Statistic statistic_;
  std::vector<Origin> origins_;
  std::set<Value> corrections_;
  std::map<Value, Value> uncorrected_;  // From the old graph to the new one.
  std::vector<Layer> layers_;
  std::vector<Value> outputs_;
  std::vector<std::pair<Rows, size_t>> measured_;
};

}  // namespace

Survey survey(const Graph& graph, Statistic statistic, const std::vector<size_t>& corrections) {
  return Surveyor(graph, statistic, corrections).run();
}

}  // namespace spotweld::quantize
