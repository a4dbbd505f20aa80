#include "quantize/quantize.h"

#include <algorithm>

#include "graph/attributes.h"
#include "graph/chosen_matrices.h"
#include "graph/regions.h"
#include "graph/repeats.h"
#include "graph/rewrite.h"
#include "quantize/integers.h"
#include "quantize/precision.h"
#include "quantize/products.h"

namespace spotweld::quantize {
namespace {

using aten::Tensor;
using Results = std::optional<std::vector<Value>>;

// Quantising an activation takes about as long as 20 of its products gain. It also keeps its producer from fusing.
constexpr int64_t kMinProductsPerActivation = 48;
constexpr int64_t kMinChannels = 16;
constexpr int64_t kMinColumns = 12;
// Writing the results takes most of the time of a smaller filter. Integers made MobileNet's of 16 to 32 slower.
constexpr int64_t kMinFilterElements = 48;
constexpr int64_t kMinTableElements = 1 << 16;  // A smaller table saves too little memory to be worth its error.

// Whether the value's shape, and which elements it shows, are the same in every call.
bool is_static(const Graph& graph, Value value) {
  const Op* op = graph.producer(value);
  return std::ranges::all_of(graph.type(value).shape, &Expr::is_constant) &&
         (op == nullptr || !op::uses_sizes(op->kind));
}

bool is_static(const Tensor& x) { return is_static(x.builder().graph(), x.value()); }

std::vector<int> find_bits(const Graph& graph, const std::vector<int>& inputs) {
  std::vector<int> bits(graph.value_count(), kExact);
  for (size_t k = 0; k < inputs.size(); ++k) bits[graph.inputs()[k].value.id] = inputs[k];
  const auto is_fixed = [&](Value value) { return is_static(graph, value); };
  for (const Op& op : graph.ops()) {
    // A view may repeat a weight for a dynamic batch, which its product undoes.
    if (!op.is<op::View>() && !(is_foldable(graph, op) && std::ranges::all_of(op.operands, is_fixed))) continue;
    int most = kIndifferent;
    for (const Value operand : op.operands) most = std::max(most, bits[operand.id]);
    for (const Value result : op.results) bits[result.id] = most;
  }
  return bits;
}

bool gains(const Expr& columns, const Expr& taps, const Expr& channels) {
  return columns.value() >= kMinColumns && channels.value() >= kMinChannels &&
         columns.value() * taps.value() >= kMinProductsPerActivation;
}

class Quantizer {
 public:
  Quantizer(const Graph& graph, const std::vector<int>& inputs) : graph_(graph), bits_(find_bits(graph, inputs)) {}

  Results operator()(Builder& builder, const Op& op, const std::vector<Value>& in) const {
    if (is_control(op)) return in_regions(builder, op, in);
    std::optional<Tensor> result;
    if (op.is<op::Matmul>()) result = matmul(op, {builder, in[0]}, {builder, in[1]});
    if (op.is<op::Convolution>()) result = convolve(op, {builder, in[0]}, {builder, in[1]});
    if (op.is<op::Gather>() && in.size() == 2) result = gather(op, {builder, in[0]}, {builder, in[1]});
    if (!result) return std::nullopt;
    return {{result->to(graph_.type(op.results[0]).dtype).value()}};
  }

 private:
  int bits(const Op& op, size_t operand) const { return bits_[op.operands[operand].id]; }

  // Whether it is a weight to quantise.
  bool is_weight(Value value) const {
    return bits_[value.id] != kIndifferent && bits_[value.id] != kExact && is_float(graph_.type(value).dtype);
  }
  bool is_weight(const Op& op, size_t operand) const { return is_weight(op.operands[operand]); }

  Results in_regions(Builder& builder, const Op& op, const std::vector<Value>& in) const {
    std::vector<int> inputs(changing_inputs(op), kExact);
    while (operand_for_input(inputs.size()) < in.size()) inputs.push_back(bits(op, operand_for_input(inputs.size())));
    std::vector<Graph> regions;
    regions.reserve(op.regions.size());
    for (const Graph& region : op.regions) regions.push_back(rewrite(region, Quantizer(region, inputs)));
    return builder.graph().add_op(op.kind, in, graph_.types(op.results), op.location, std::move(regions)).results;
  }

  std::optional<Tensor> matmul(const Op& op, const Tensor& a, const Tensor& b) const {
    if (auto exact = matmul_of_bytes({a, bits(op, 0) != kExact}, {b, bits(op, 1) != kExact})) return exact;
    if (is_chosen_weight(op, 1)) return chosen_matmul(op, 1, a, b.transpose(-1, -2));
    if (is_chosen_weight(op, 0)) {
      const std::optional<Tensor> transposed = chosen_matmul(op, 0, b.transpose(-1, -2), a);
      return transposed ? std::optional(transposed->transpose(-1, -2)) : std::nullopt;
    }
    const size_t side = is_weight(op, 1) ? 1 : 0;
    if (!is_weight(op, side) || bits(op, 1 - side) != kExact) return std::nullopt;
    const Tensor w = a.with(without_repeats(a.builder(), (side == 1 ? b.transpose(-1, -2) : a).value()));
    if (!is_static(w) || !gains(w.size(-2), 1, w.size(-1))) return std::nullopt;
    if (side == 1) return linear(a, w, bits(op, side));
    return linear(b.transpose(-1, -2), w, bits(op, side)).transpose(-1, -2);
  }

  // Whether data chooses that operand's matrices from a weight to quantise, as a router chooses experts.
  bool is_chosen_weight(const Op& op, size_t operand) const {
    if (bits(op, 0) != kExact || bits(op, 1) != kExact) return false;
    const std::optional<ChosenMatrices> chosen = find_chosen_matrices(graph_, op.operands[operand]);
    return chosen && is_weight(chosen->source);
  }

  std::optional<Tensor> chosen_matmul(const Op& op, size_t operand, const Tensor& x, const Tensor& w) const {
    const std::optional<ChosenMatrices> chosen = find_chosen_matrices(w.builder().graph(), w.value());
    if (!chosen) return std::nullopt;
    const Tensor stack = w.with(chosen->stack(w.builder()));
    if (!is_static(stack) || !gains(stack.size(-2), 1, stack.size(-1))) return std::nullopt;
    const Value source = find_chosen_matrices(graph_, op.operands[operand]).value().source;
    return chosen_linear(x, stack, w.with(chosen->choices(w.builder())), bits_[source.id]);
  }

  std::optional<Tensor> convolve(const Op& op, const Tensor& input, const Tensor& w) const {
    const op::Convolution& attributes = *op.as<op::Convolution>();
    if (auto exact =
            convolution_of_bytes({input, bits(op, 0) != kExact}, w, attributes, graph_.type(op.results[0]).shape))
      return exact;
    if (!is_weight(op, 1) || bits(op, 0) != kExact || !is_static(w) ||
        !gains(floor_div(w.size(0), attributes.groups), w.count(aten::axis_range(2, w.rank())), w.size(1)) ||
        w.count(aten::axis_range(1, w.rank())).value() < kMinFilterElements) {
      return std::nullopt;
    }
    return convolution(input, w, attributes, graph_.type(op.results[0]).shape, bits(op, 1));
  }

  // A lookup of whole rows.
  std::optional<Tensor> gather(const Op& op, const Tensor& table, const Tensor& index) const {
    const op::Addressing& from = op.as<op::Gather>()->from;
    if (!is_weight(op, 0) || table.rank() != 2 || index.rank() == 0 || !is_static(table) ||
        table.count().value() < kMinTableElements || table.size(1).value() < kMinChannels || from.map[0] ||
        from.map[1] != dims_of(index.shape()).back() || index.size(-1) != table.size(1)) {
      return std::nullopt;
    }
    const Tensor rows = index.with(without_repeats(index.builder(), index.value(), index.rank() - 1, index.rank()));
    if (rows.size(-1) != 1) return std::nullopt;
    return lookup(table, rows.select(-1, 0), from, bits(op, 0));
  }

  const Graph& graph_;
  std::vector<int> bits_;
};

}  // namespace

bool is_requested(const Graph& graph) {
  return std::ranges::any_of(graph.inputs(), [](const Input& input) { return input.bits != 0; });
}

bool has_quantized_products(const Graph& graph) {
  return any_op(graph, [](const Op& op) { return op.is<op::QuantizedDot>(); });
}

Graph quantize_weights(const Graph& graph) { return rewrite(graph, quantizing_rule(graph)); }

Rule quantizing_rule(const Graph& graph) { return Quantizer(graph, choose_bits(graph)); }

}  // namespace spotweld::quantize
