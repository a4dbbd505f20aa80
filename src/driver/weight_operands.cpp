#include "driver/weight_operands.h"

#include <algorithm>

#include "cpu/packing.h"
#include "cpu/panels.h"
#include "graph/attributes.h"
#include "graph/dequantized.h"
#include "graph/regions.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

// A matrix that suits no panels is left for each process to pack if it is no larger than this, which is little
// beside a process's own memory.
constexpr int64_t kMaxPrivatelyPackedBytes = 256 << 10;

// For each value of a graph, its copy in the graph of the weights, if it has one.
using Copies = std::vector<std::optional<Value>>;

bool has_static_shape(const Shape& shape) { return std::ranges::all_of(shape, &Expr::is_constant); }

class OperandFinder {
 public:
  explicit OperandFinder(const weld::Contents& contents) : contents_(contents), builder_(found_.graph) {
    for (const weld::SavedTensor& weight : contents.weights) {
      const Layout layout{{weight.strides.begin(), weight.strides.end()}};
      found_.graph.add_input("", {weight.dtype, {weight.shape.begin(), weight.shape.end()}, layout});
    }
  }

  void scan(const SavedGraph& saved) {
    Copies inputs(saved.argument_count());
    for (const uint32_t tensor : saved.tensors) {
      const bool is_frozen = saved.graph.inputs()[inputs.size()].constant && !contents_.position_in_state(tensor);
      inputs.push_back(is_frozen ? std::optional(found_.graph.inputs()[tensor].value) : std::nullopt);
    }
    scan(saved.graph, inputs);
  }

  // Merges the operands that are equal.
  WeightOperands finish() && {
    std::vector<Value> values;
    for (const WeightOperand& operand : found_.operands) values.push_back(operand.value);
    found_.graph.set_outputs(values);
    WeightOperands merged{
        eliminate_common_subexpressions(eliminate_dead_code(found_.graph)), {}, std::move(found_.uses)};
    const std::vector<std::set<uint32_t>> weights = weights_behind(merged.graph);
    std::map<std::pair<Value, int>, size_t> positions;
    std::vector<size_t> renumbered;
    for (const WeightOperand& operand : found_.operands) {
      const Value value = merged.graph.outputs()[renumbered.size()];
      const auto [known, is_new] = positions.try_emplace({value, operand.outer}, merged.operands.size());
      if (is_new)
        merged.operands.push_back({value, operand.outer, weights[value.id], is_view_of_input(merged.graph, value)});
      merged.operands[known->second].is_for_convolution |= operand.is_for_convolution;
      merged.operands[known->second].is_quantized |= operand.is_quantized;
      renumbered.push_back(known->second);
    }
    for (auto& [op, use] : merged.uses) use.operand = renumbered[use.operand];
    return merged;
  }

 private:
  static std::vector<std::set<uint32_t>> weights_behind(const Graph& graph) {
    std::vector<std::set<uint32_t>> weights(graph.value_count());
    for (uint32_t k = 0; k < graph.inputs().size(); ++k) weights[graph.inputs()[k].value.id] = {k};
    for (const Op& op : graph.ops()) {
      for (const Value result : op.results) {
        for (const Value operand : op.operands)
          weights[result.id].insert(weights[operand.id].begin(), weights[operand.id].end());
      }
    }
    return weights;
  }

  static bool is_view_of_input(const Graph& graph, Value value) {
    const Op* op = graph.producer(value);
    return op == nullptr || (op->is<op::View>() && is_view_of_input(graph, op->operands[0]));
  }

  void scan(const Graph& graph, const Copies& inputs) {
    Copies copies(graph.value_count());
    for (size_t k = 0; k < inputs.size(); ++k) copies[graph.inputs()[k].value.id] = inputs[k];
    for (const Op& op : graph.ops()) {
      std::vector<Value> operands;
      for (const Value operand : op.operands) {
        if (copies[operand.id]) operands.push_back(*copies[operand.id]);
      }
      if (op.is<op::Pack>() && !operands.empty()) {
        if (builder_.shape(operands[0]).size() == 1) add_quantized(op, operands[0]);
        copies[op.results[0].id] = operands[0];
      } else if (operands.size() == op.operands.size() && is_foldable(graph, op)) {
        const std::vector<Value> results = copy_op(builder_, graph, op, std::move(operands));
        for (size_t k = 0; k < results.size(); ++k) copies[op.results[k].id] = results[k];
      } else if (op.is<op::Matmul>()) {
        if (!add_matrix(graph, op, 1, copies)) add_matrix(graph, op, 0, copies);
      } else if (op.is<op::Convolution>() && copies[op.operands[1].id] &&
                 dequantization_of(graph, op.operands[1]).empty()) {
        add_filters(op, *copies[op.operands[1].id]);
      } else if (is_control(op)) {
        Copies inner(changing_inputs(op));
        while (operand_for_input(inner.size()) < op.operands.size()) {
          inner.push_back(copies[op.operands[operand_for_input(inner.size())].id]);
        }
        for (const Graph& region : op.regions) scan(region, inner);
      }
    }
  }

  // The operand is often a view that repeats the weight for each item of a batch, whose size may be dynamic.
  bool add_matrix(const Graph& graph, const Op& matmul, size_t position, const Copies& copies) {
    Value source = matmul.operands[position];
    if (!dequantization_of(graph, source).empty()) return false;  // Its bytes are read where they lie.
    const Type& type = graph.type(source);
    const Coords dims = dims_of(type.shape);
    Coords map = dims;
    if (const Op* view = graph.producer(source);
        view != nullptr && view->is<op::View>() && !op::uses_sizes(view->kind)) {
      source = view->operands[0];
      map = view->as<op::View>()->map;
    }
    const int last = type.rank() - 1;
    std::vector<int> kept;
    for (int dim = 0; dim + 1 < last; ++dim) {
      if (std::ranges::any_of(map, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); })) kept.push_back(dim);
    }
    const int outer = static_cast<int>(kept.size());
    kept.insert(kept.end(), {position == 1 ? last - 1 : last, position == 1 ? last : last - 1});
    Shape shape;
    Coords coords;
    for (const int dim : kept) {
      shape.push_back(type.shape[dim]);
      coords.push_back(dims[dim]);
    }
    if (!copies[source.id] || !has_static_shape(shape) || shape.end()[-2] == 1) return false;
    const bool is_large = element_count(shape).value() * byte_size(type.dtype) > kMaxPrivatelyPackedBytes;
    if (!is_float(type.dtype) || (!is_large && !cpu::fills_stored_panels(shape.back(), type.dtype))) return false;
    Coords renamed(dims.size(), 0);
    for (size_t k = 0; k < kept.size(); ++k) renamed[kept[k]] = dims_of(shape)[k];
    for (Expr& e : map) e = substitute(e, VarKind::Dim, renamed);
    add(matmul, position, std::move(coords), {builder_.view(*copies[source.id], shape, map), outer});
    return true;
  }

  // As [group, window..., in, out], which is the order in which a convolution's tile reads them.
  void add_filters(const Op& convolution, Value weight) {
    const Shape kernel = builder_.shape(weight);
    const int64_t groups = convolution.as<op::Convolution>()->groups;
    const Expr columns = floor_div(kernel[0], groups);
    if (element_count(kernel) == kernel[0] || !cpu::fills_stored_panels(columns, builder_.dtype(weight))) return;
    Shape split = kernel;
    split[0] = columns;
    split.insert(split.begin(), groups);
    std::vector<int> order = cpu::sequence(2, static_cast<int>(split.size()));
    order[0] = 0;
    order.insert(order.end(), {2, 1});
    const Coords dims = dims_of(kernel);
    Coords coords(dims.begin() + 1, dims.end());
    coords[0] = floor_div(dims[0], columns);
    coords.insert(coords.end(), {dims[1], mod(dims[0], columns)});
    add(convolution, 1, std::move(coords),
        {.value = builder_.permute(builder_.reshape(weight, split), order), .outer = 1, .is_for_convolution = true});
  }

  // The flat codes or scales of a quantised weight. They are stored as they are: as one panel.
  void add_quantized(const Op& pack, Value flat) {
    const Expr width = cpu::stored_panel_width(builder_.dtype(flat));
    const Shape rows = {floor_div(builder_.shape(flat)[0], width), width};
    add(pack, 0, delinearize(dims_of(builder_.shape(flat))[0], rows),
        {.value = builder_.reshape(flat, rows), .is_quantized = true});
  }

  void add(const Op& op, size_t position, Coords coords, WeightOperand operand) {
    found_.uses[&op] = {position, found_.operands.size(), std::move(coords)};
    found_.operands.push_back(std::move(operand));
  }

  const weld::Contents& contents_;
  WeightOperands found_;
  Builder builder_;
};

}  // namespace

WeightOperands find_weight_operands(std::span<const SavedGraph> graphs, const weld::Contents& contents) {
  OperandFinder finder(contents);
  for (const SavedGraph& saved : graphs) finder.scan(saved);
  return std::move(finder).finish();
}

}  // namespace spotweld
