#include "driver/pack_weights.h"

#include <algorithm>
#include <numeric>

#include "cpu/panels.h"
#include "driver/weight_operands.h"
#include "graph/regions.h"
#include "graph/rewrite.h"
#include "passes/passes.h"
#include "weld/arguments.h"
#include "weld/call.h"

namespace spotweld {
namespace {

constexpr double kMaxPackedGrowth = 1.07;  // Of packed bytes over those that they replace: what padding may add.

// As [outer..., panel, depth..., width].
Type packed_type(const Graph& graph, const WeightOperand& operand) {
  const Type& type = graph.type(operand.value);
  const int64_t width = cpu::stored_panel_width(type.dtype);
  Shape shape = type.shape;
  shape.insert(shape.begin() + operand.outer, ceil_div(shape.back(), width));
  shape.back() = width;
  return {type.dtype, shape, Layout{row_major_strides(shape)}};
}

// The elements at `coords` of the operand that `panels` holds.
Value view_of_panels(Builder& builder, Value panels, int outer, const Shape& shape, Coords coords) {
  const Expr width = builder.shape(panels).back();
  coords.insert(coords.begin() + outer, floor_div(coords.back(), width));
  coords.back() = mod(coords.back(), width);
  return builder.view(panels, shape, std::move(coords));
}

// For an operand that only permutes a weight's dimensions, where each element of the weight lies in it.
std::optional<Coords> coords_of_weight(const Graph& graph, const WeightOperand& operand) {
  const Shape& shape = graph.type(operand.value).shape;
  const Op* view = graph.producer(operand.value);
  if (view == nullptr) return dims_of(shape);
  if (!operand.is_view || graph.producer(view->operands[0]) != nullptr) return std::nullopt;
  const Shape& source = graph.type(view->operands[0]).shape;
  const Coords& map = view->as<op::View>()->map;
  if (element_count(shape) != element_count(source)) return std::nullopt;
  Coords coords(shape.size(), 0);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    const size_t own = std::ranges::find(map, dims_of(shape)[dim]) - map.begin();
    if (own == map.size() || source[own] != shape[dim]) return std::nullopt;
    coords[dim] = dims_of(source)[own];
  }
  return coords;
}

// What becomes of the operands and the weights.
struct Layouts {
  std::map<size_t, uint32_t> packed;  // For each operand that is stored, the tensor that holds it.
  // The weights that all their readers find in an operand, as a tied embedding's gather does. With their coordinates
  // there.
  std::map<uint32_t, std::pair<size_t, Coords>> moved;
  std::set<uint32_t> read_in_place;  // They are not marked as constant, so that no prepare step packs a copy.
};

class PanelRewriter {
 public:
  PanelRewriter(const WeightOperands& found, const Layouts& layouts) : found_(found), layouts_(layouts) {}

  // It takes every packed tensor, and leaves dead code.
  SavedGraph rewrite(const SavedGraph& saved) const {
    Tensors tensors(saved.argument_count());
    tensors.insert(tensors.end(), saved.tensors.begin(), saved.tensors.end());
    SavedGraph result{rewrite(saved.graph, tensors), saved.tensors};
    for (const auto& [operand, tensor] : layouts_.packed) result.tensors.push_back(tensor);
    return result;
  }

 private:
  using Tensors = std::vector<std::optional<uint32_t>>;  // For each input or value, the file's tensor that it is.

  // Others need the tensor itself, in the host's memory.
  static bool reads_only_elements(const Op& op) {
    return !is_control(op) && !op.is<op::Alias>() && !op.is<op::Write>() && !op.is<op::Call>() && !op.is<op::Start>();
  }

  Graph rewrite(const Graph& graph, const Tensors& inputs) const {
    Graph result;
    Builder builder(result);
    std::vector<Value> renamed(graph.value_count());
    Tensors tensors(graph.value_count());
    for (size_t k = 0; k < inputs.size(); ++k) {
      const Input& input = graph.inputs()[k];
      const bool is_constant = input.constant && !(inputs[k] && layouts_.read_in_place.contains(*inputs[k]));
      renamed[input.value.id] = result.add_input(input.name, graph.type(input.value), is_constant);
      tensors[input.value.id] = inputs[k];
    }
    std::map<size_t, Value> panels;
    for (const auto& [operand, tensor] : layouts_.packed) {
      panels[operand] = result.add_input("", packed_type(found_.graph, found_.operands[operand]), true);
    }
    const auto read = [&](Value original, size_t operand, const Coords& coords) {
      return view_of_panels(builder, panels.at(operand), found_.operands[operand].outer, graph.type(original).shape,
                            coords);
    };
    for (const Op& op : graph.ops()) {
      builder.set_location(op.location);
      std::vector<Value> operands;
      for (const Value operand : op.operands) {
        const auto moved = tensors[operand.id] && reads_only_elements(op) ? layouts_.moved.find(*tensors[operand.id])
                                                                          : layouts_.moved.end();
        operands.push_back(moved != layouts_.moved.end() ? read(operand, moved->second.first, moved->second.second)
                                                         : renamed[operand.id]);
      }
      if (const auto use = found_.uses.find(&op); use != found_.uses.end() && panels.contains(use->second.operand)) {
        const auto& [position, operand, coords] = use->second;
        operands[position] = read(op.operands[position], operand, coords);
      }
      std::vector<Graph> regions = op.regions;
      if (is_control(op)) {
        regions = rewrite_regions(op, tensors);
        for (const auto& [operand, value] : panels) operands.push_back(value);
      }
      const Op& added =
          result.add_op(op.kind, std::move(operands), graph.types(op.results), op.location, std::move(regions));
      for (size_t k = 0; k < op.results.size(); ++k) renamed[op.results[k].id] = added.results[k];
    }
    std::vector<Value> outputs;
    for (const Value output : graph.outputs()) outputs.push_back(renamed[output.id]);
    result.set_outputs(std::move(outputs));
    return result;
  }

  std::vector<Graph> rewrite_regions(const Op& control, const Tensors& outer) const {
    Tensors inputs(changing_inputs(control));
    while (operand_for_input(inputs.size()) < control.operands.size()) {
      inputs.push_back(outer[control.operands[operand_for_input(inputs.size())].id]);
    }
    std::vector<Graph> regions;
    regions.reserve(control.regions.size());
    for (const Graph& region : control.regions) regions.push_back(rewrite(region, inputs));
    return regions;
  }

  const WeightOperands& found_;
  const Layouts& layouts_;
};

// Operands that are computed from common memory. Storing only some of them would not free it.
struct Group {
  std::vector<size_t> operands;
  std::set<uint32_t> weights;
};

class WeightPacker {
 public:
  WeightPacker(weld::Contents& contents, std::vector<SavedGraph>& graphs)
      : contents_(contents), graphs_(graphs), found_(find_weight_operands(graphs, contents)) {}

  std::vector<weld::Tensor> run(const Options& options, const std::optional<DiskCache>& cache) {
    const Layouts layouts = choose_layouts();
    std::vector<weld::Tensor> memory = compute_panels(layouts, options, cache);
    std::vector<SavedGraph> rewritten = rewrite_all(layouts);
    // The packed tensors were numbered behind the state, and become the last weights.
    const auto weights = static_cast<uint32_t>(contents_.weights.size());
    const auto state = static_cast<uint32_t>(contents_.state.size());
    for (SavedGraph& saved : rewritten) {
      for (uint32_t& tensor : saved.tensors) {
        if (tensor >= weights) tensor = tensor < weights + state ? tensor + memory.size() : tensor - state;
      }
    }
    auto panels = memory.begin();
    for (const auto& [operand, tensor] : layouts.packed)
      contents_.weights.push_back(describe(found_.operands[operand], *panels++));
    graphs_ = std::move(rewritten);
    return memory;
  }

 private:
  const std::byte* memory_of(uint32_t weight) const { return contents_.weights[weight].bytes.data(); }

  std::vector<Group> find_groups() const {
    std::vector<Group> groups;
    std::map<const std::byte*, size_t> group_of;
    for (size_t operand = 0; operand < found_.operands.size(); ++operand) {
      Group joined{{operand}, found_.operands[operand].weights};
      for (const uint32_t weight : found_.operands[operand].weights) {
        const auto known = group_of.find(memory_of(weight));
        if (known == group_of.end()) continue;
        Group earlier = std::exchange(groups[known->second], {});
        joined.operands.insert(joined.operands.end(), earlier.operands.begin(), earlier.operands.end());
        joined.weights.merge(earlier.weights);
      }
      for (const uint32_t weight : joined.weights) group_of[memory_of(weight)] = groups.size();
      groups.push_back(std::move(joined));
    }
    std::erase_if(groups, [](const Group& group) { return group.operands.empty(); });
    return groups;
  }

  void store(const Group& group, Layouts& layouts) const {
    for (const size_t operand : group.operands) {
      layouts.packed.emplace(operand, 0);
      const WeightOperand& found = found_.operands[operand];
      if (const auto coords = coords_of_weight(found_.graph, found))
        layouts.moved.try_emplace(*found.weights.begin(), operand, *coords);
    }
  }

  Layouts numbered(Layouts layouts) const {
    auto next = static_cast<uint32_t>(contents_.weights.size() + contents_.state.size());
    for (auto& [operand, tensor] : layouts.packed) tensor = next++;
    return layouts;
  }

  std::vector<SavedGraph> rewrite_all(const Layouts& layouts) const {
    std::vector<SavedGraph> rewritten;
    for (const SavedGraph& saved : graphs_) {
      const SavedGraph whole = PanelRewriter(found_, layouts).rewrite(saved);
      rewritten.push_back(with_used_tensors({eliminate_dead_code(whole.graph), whole.tensors}));
    }
    return rewritten;
  }

  // Tries storing every operand, to see which weights that would leave without a reader.
  Layouts choose_layouts() const {
    const std::vector<Group> groups = find_groups();
    Layouts trial;
    for (const Group& group : groups) store(group, trial);
    std::set<const std::byte*> still_read;
    for (const SavedGraph& saved : rewrite_all(numbered(trial))) {
      for (const uint32_t tensor : saved.tensors) {
        if (tensor < contents_.weights.size()) still_read.insert(memory_of(tensor));
      }
    }
    Layouts chosen;
    const auto fills_panels = [&](size_t operand) {
      const Type& type = found_.graph.type(found_.operands[operand].value);
      return cpu::fills_stored_panels(type.shape.back(), type.dtype);
    };
    const auto can_read_in_place = [&](size_t operand) {
      return found_.operands[operand].is_view && !found_.operands[operand].is_for_convolution;
    };
    for (const Group& group : groups) {
      if (std::ranges::any_of(group.operands, [&](size_t operand) { return found_.operands[operand].is_quantized; }) ||
          (std::ranges::all_of(group.operands, fills_panels) &&
           packed_bytes(group) <= kMaxPackedGrowth * freed_bytes(group, still_read))) {
        store(group, chosen);
      } else if (std::ranges::all_of(group.operands, can_read_in_place)) {
        chosen.read_in_place.insert(group.weights.begin(), group.weights.end());
      }
    }
    return numbered(chosen);
  }

  double packed_bytes(const Group& group) const {
    int64_t bytes = 0;
    for (const size_t operand : group.operands) {
      const Type type = packed_type(found_.graph, found_.operands[operand]);
      bytes += element_count(type.shape).value() * byte_size(type.dtype);
    }
    return static_cast<double>(bytes);
  }

  double freed_bytes(const Group& group, const std::set<const std::byte*>& still_read) const {
    std::set<const std::byte*> counted;
    size_t bytes = 0;
    for (const uint32_t weight : group.weights) {
      if (!still_read.contains(memory_of(weight)) && counted.insert(memory_of(weight)).second)
        bytes += contents_.weights[weight].bytes.size();
    }
    return static_cast<double>(bytes);
  }

  // Its outputs are the packed tensors.
  Graph packing_graph(const Layouts& layouts) const {
    Graph graph = found_.graph;
    Builder builder(graph);
    std::vector<Value> outputs;
    for (const auto& [position, tensor] : layouts.packed) {
      const WeightOperand& operand = found_.operands[position];
      const Type type = packed_type(graph, operand);
      const std::vector<Expr> none(type.shape.size() - 1, 0);
      std::vector<Expr> after = none;
      after.back() = mod(-builder.shape(operand.value).back(), type.shape.back());
      const Value padded = builder.pad(operand.value, none, after, Scalar::of_int(type.dtype, 0));
      Coords coords = dims_of(type.shape);
      coords.back() = coords[operand.outer] * type.shape.back() + coords.back();
      coords.erase(coords.begin() + operand.outer);
      outputs.push_back(
          builder.place(builder.view(padded, type.shape, std::move(coords)), type.layout.value().strides));
    }
    graph.set_outputs(std::move(outputs));
    return eliminate_dead_code(graph);
  }

  // On this machine, whatever the file's targets are.
  std::vector<weld::Tensor> compute_panels(const Layouts& layouts, const Options& options,
                                           const std::optional<DiskCache>& cache) const {
    if (layouts.packed.empty()) return {};
    const runtime::Executable executable(
        compile_cached(packing_graph(layouts), cpu::host_target(), options, cache).plan);
    const Plan& plan = executable.plan();
    runtime::Sizes sizes;
    runtime::WorkspacePool workspaces;
    const weld::Caller caller{.threads = 1};
    weld::Call call(plan, sizes, caller, workspaces, {});
    for (size_t k = 0; k < plan.inputs.size(); ++k) call.lend(plan.inputs[k], memory_of(k));
    executable.run(call.addresses(), sizes, executable.prepare(call.addresses(), call), call);
    std::vector<weld::Tensor> panels;
    panels.reserve(plan.outputs.size());
    for (const int output : plan.outputs) panels.push_back(call.tensor(output));
    return panels;
  }

  // It is named after the largest weight that it comes from.
  weld::SavedTensor describe(const WeightOperand& operand, const weld::Tensor& panels) const {
    const uint32_t source =
        std::ranges::max(operand.weights, {}, [&](uint32_t k) { return contents_.weights[k].bytes.size(); });
    return {contents_.weights[source].names,
            panels.dtype,
            panels.shape,
            panels.strides,
            {panels.data, static_cast<size_t>(weld::bytes_to_allocate(panels))},
            operand.is_quantized
                ? (is_float(panels.dtype) ? "scales of quantised groups" : "quantised codes")
                : fmt::format("{} in panels of {} columns", traits_of(panels.dtype).torch_name, panels.shape.back())};
  }

  weld::Contents& contents_;
  std::vector<SavedGraph>& graphs_;
  WeightOperands found_;
};

}  // namespace

std::vector<weld::Tensor> pack_weights(weld::Contents& contents, std::vector<SavedGraph>& graphs,
                                       const Options& options, const std::optional<DiskCache>& cache) {
  return WeightPacker(contents, graphs).run(options, cache);
}

}  // namespace spotweld
