#include "aten/lower.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "aten/collective.h"
#include "aten/complex/rules.h"
#include "aten/control_flow.h"
#include "aten/coverage.h"
#include "aten/cudnn.h"
#include "aten/rules.h"
#include "aten/strided.h"
#include "graph/collective.h"
#include "graph/complex.h"
#include "graph/devices.h"
#include "graph/rewrite.h"

namespace spotweld::aten {
namespace {

// The operand whose memory a result shares in eager.
std::optional<size_t> aliased_operand(const op::Call& call, size_t result) {
  if (result >= call.aliases.size() || call.aliases[result] < 0) return std::nullopt;
  return static_cast<size_t>(call.aliases[result]);
}

Expr byte_offset(const Type& type) { return layout_of(type).offset * byte_size(type.dtype); }

// Keeps, for each value of the source graph, its elements and the memory that eager would hold them in.
class Lowering {
 public:
  Lowering(Builder& builder, Effects& effects, const Libraries& libraries)
      : builder_(builder), effects_(effects), libraries_(libraries) {}

  Graph run(const Graph& graph) {
    device_ = device_of(graph);
    std::vector<int> inputs;
    for (const Input& input : graph.inputs()) {
      const Type& type = graph.type(input.value);
      inputs.push_back(define_hosted(builder_.graph().add_input(input, as_pairs(type)), type));
    }
    std::vector<Value> outputs;
    for (const int output : lower_ops(graph, inputs)) outputs.push_back(host_value(output));
    builder_.graph().set_outputs(std::move(outputs));
    return std::move(builder_.graph());
  }

 private:
  struct Entry {
    Value elements;  // Pairs, for a complex type.
    Type type;
    int root = 0;               // The entry that owns the memory.
    std::optional<Value> host;  // The host's tensor, once there is one.
    bool written = false;       // The host's tensor is an input, and holds these elements only when the program ends.
    Location location;
  };

  int define(Value elements, const Type& type, std::optional<int> viewed = std::nullopt) {
    const int id = static_cast<int>(entries_.size());
    const int root = viewed ? entries_[*viewed].root : id;
    entries_.push_back({elements, type, root, std::nullopt, false, builder_.location()});
    return id;
  }

  int define_hosted(Value value, const Type& type) {
    const int id = define(value, type);
    entries_[id].host = value;
    return id;
  }

  Strided strided(int id) { return {Tensor(builder_, entries_[id].elements), entries_[id].type}; }

  // A GPU's kernels may compute with a 0-d tensor of the CPU's, but cannot store one.
  void require_near(const Type& type) const {
    if (type.form == Form::Tensor && type.device != device_) {
      fail(ErrorKind::Unsupported, "it makes or writes a tensor on another device than it computes on");
    }
  }

  Value place(const Entry& entry) {
    if (!entry.type.empty()) require_near(entry.type);
    const Value elements = entry.elements;
    const Type type = as_pairs(entry.type);
    const auto [strides, offset, complex] = layout_of(type);
    const Shape distinct = distinct_shape(type.shape, strides);
    if (type.empty() || distinct == type.shape) return builder_.place(elements, strides, complex);
    const Value stored = builder_.place(builder_.view(elements, distinct, dims_of(distinct)), strides, complex);
    return builder_.alias(stored, type, 0);
  }

  Value host_value(int id) {
    Entry& entry = entries_[id];
    if (entry.host) return *entry.host;
    const std::optional<Value> base = entry.root == id ? std::nullopt : std::optional(host_value(entry.root));
    builder_.set_location(entry.location);
    const Value host = base ? builder_.alias(*base, as_pairs(entry.type),
                                             byte_offset(entry.type) - byte_offset(entries_[entry.root].type))
                            : place(entry);
    entry.host = host;
    return host;
  }

  std::vector<int> lower_ops(const Graph& graph, const std::vector<int>& inputs) {
    std::vector<int> ids(graph.value_count(), -1);
    const auto look_up = [&](const std::vector<Value>& values) {
      std::vector<int> found;
      found.reserve(values.size());
      for (const Value value : values) found.push_back(ids[value.id]);
      return found;
    };
    ensure(inputs.size() == graph.inputs().size(), "a Call's region takes the Call's operands");
    for (size_t k = 0; k < inputs.size(); ++k) ids[graph.inputs()[k].value.id] = inputs[k];
    for (const Op& op : graph.ops()) {
      const std::vector<int> results = lower_op(graph, op, look_up(op.operands));
      for (size_t k = 0; k < results.size(); ++k) ids[op.results[k].id] = results[k];
    }
    return look_up(graph.outputs());
  }

  std::vector<int> lower_op(const Graph& graph, const Op& op, const std::vector<int>& operands) {
    // A decomposition's ops belong to the line of the call that they stand for.
    const Location location = op.location.file.empty() && depth_ > 0 ? builder_.location() : op.location;
    builder_.set_location(location);
    const auto* call = op.as<op::Call>();
    if (call == nullptr || call->opaque) return keep(graph, op, operands);

    std::vector<Type> types;
    for (const Value result : op.results) types.push_back(graph.type(result));
    std::vector<Tensor> tensors;
    try {
      if (is_higher_order(op)) {
        tensors = higher_order(op, derive_schema(graph, op), operands);
      } else {
        tensors = op.regions.empty() ? apply(*call, operands, types) : inline_region(op.regions[0], operands, types);
      }
    } catch (const Error& error) {
      fail(error.kind(), "{} at {}: {}", call->name, to_string(location), error.what());
    }
    if (call->name == kCopyInto) return {write(operands.at(0), tensors.at(0).value())};

    std::vector<int> results;
    for (size_t k = 0; k < types.size(); ++k) {
      const auto viewed = aliased_operand(*call, k);
      results.push_back(define(tensors[k].value(), types[k], viewed ? std::optional(operands[*viewed]) : std::nullopt));
    }
    return results;
  }

  std::vector<Tensor> apply(const op::Call& call, const std::vector<int>& operands, const std::vector<Type>& types) {
    std::vector<CallOperand> values;
    values.reserve(operands.size());
    for (const int id : operands) values.push_back({strided(id), strided(entries_[id].root)});
    const Arguments arguments(builder_, call, values, types, effects_);
    if (call.name == kCollectiveCall) return {lower_collective(arguments, collectives_++)};
    if (complex::takes(call.name, arguments)) return apply_rule(call.name, arguments);
    std::optional<std::vector<Tensor>> results = call_cudnn(arguments, libraries_);
    return results ? *std::move(results) : apply_rule(call.name, arguments);
  }

  std::vector<Tensor> inline_region(const Graph& region, const std::vector<int>& operands,
                                    const std::vector<Type>& types) {
    ++depth_;
    const std::vector<int> outputs = lower_ops(region, operands);
    --depth_;
    ensure(outputs.size() == types.size(), "a Call's region returns the Call's results");
    std::vector<Tensor> tensors;
    for (size_t k = 0; k < types.size(); ++k)
      tensors.push_back(conform(strided(outputs[k]).elements, as_pairs(types[k])));
    return tensors;
  }

  // A region of a higher-order call. Each argument is a tensor of its own there, which the region may write.
  RegionResults call_region(const Graph& region, const std::vector<Tensor>& arguments) {
    std::vector<int> inputs;
    for (size_t k = 0; k < arguments.size(); ++k) {
      inputs.push_back(define(arguments[k].value(), region.type(region.inputs()[k].value)));
      region_inputs_.emplace(inputs.back(), arguments[k].value());
    }
    const Location location = builder_.location();
    RegionResults results;
    ++depth_;
    for (const int output : lower_ops(region, inputs)) results.outputs.push_back(strided(output).elements);
    --depth_;
    for (const int input : inputs) results.inputs.emplace_back(builder_, region_inputs_.at(input));
    builder_.set_location(location);
    return results;
  }

  std::vector<Tensor> higher_order(const Op& op, const Schema& schema, const std::vector<int>& operands) {
    std::vector<Tensor> tensors;
    tensors.reserve(operands.size());
    for (const int id : operands) tensors.push_back(strided(id).elements);
    return lower_higher_order(
        builder_, effects_, op, schema, tensors,
        [this](Builder& builder, Effects& effects, const Graph& region, const std::vector<Tensor>& arguments) {
          return Lowering(builder, effects, libraries_).call_region(region, arguments);
        });
  }

  int write(int target, Value elements) {
    if (const auto input = region_inputs_.find(target); input != region_inputs_.end()) {
      input->second = elements;
      return define(elements, Type(entries_[target].type));
    }
    const Value input = host_value(target);
    const Type type = entries_[target].type;
    require_near(type);
    builder_.write(input, elements);
    const int id = define(elements, type);
    entries_[id].host = input;
    entries_[id].written = true;
    return id;
  }

  // Copies a primitive or an opaque Call.
  std::vector<int> keep(const Graph& graph, const Op& op, const std::vector<int>& operands) {
    const bool opaque = op.is<op::Call>();
    const Location location = builder_.location();
    std::vector<Value> values;
    for (const int id : operands) {
      if (opaque && entries_[entries_[id].root].written) {
        fail(ErrorKind::Unsupported, "{} at {} runs in eager on an input that the program has overwritten",
             op.as<op::Call>()->name, to_string(location));
      }
      values.push_back(opaque ? host_value(id) : entries_[id].elements);
    }
    builder_.set_location(location);
    std::vector<Type> types = graph.types(op.results);
    std::ranges::transform(types, types.begin(), as_pairs);
    Op kept = op;
    const auto has_pairs = [&](Value value) { return is_complex(graph.type(value).dtype); };
    if (opaque && (std::ranges::any_of(op.operands, has_pairs) || std::ranges::any_of(op.results, has_pairs))) {
      // They only describe the call, and in types that it no longer has.
      std::get<op::Call>(kept.kind).arguments.clear();
      kept.regions.clear();
    }
    const std::vector<Value> copied =
        builder_.graph().add_op(kept.kind, std::move(values), std::move(types), op.location, kept.regions).results;
    std::vector<int> results;
    for (size_t k = 0; k < copied.size(); ++k) {
      const Type& type = graph.type(op.results[k]);
      results.push_back(opaque ? define_hosted(copied[k], type) : define(copied[k], type));
    }
    return results;
  }

  Builder& builder_;
  Effects& effects_;
  Libraries libraries_;
  Device device_;
  std::vector<Entry> entries_;
  std::map<int, Value> region_inputs_;  // What each holds after the writes so far.
  int collectives_ = 0;
  int depth_ = 0;  // Of regions being inlined.
};

void require_native(const Type& type) {
  if (type.form == Form::Object) fail(ErrorKind::Unsupported, "it uses a dtype or a layout that Spotweld lacks");
}

// As in eager, a 0-d tensor of the CPU's may join tensors on a GPU.
void require_one_device(const std::vector<Type>& operands, const std::vector<Type>& results) {
  for (const Type& result : results) {
    const auto is_near = [&](const Type& type) {
      return type.device == result.device || (type.device == Device{} && type.rank() == 0 && !is_complex(type.dtype));
    };
    if (result.form == Form::Tensor && !result.empty() && !std::ranges::all_of(operands, is_near)) {
      fail(ErrorKind::Unsupported, "it moves data between devices");
    }
  }
}

void require_storable(const Graph& graph, const op::Call& call, const std::vector<Value>& operands,
                      const std::vector<Type>& result_types) {
  if (call.name == kCopyInto) {
    const Type& target = graph.type(operands.at(0));
    if (graph.producer(operands[0]) != nullptr) fail(ErrorKind::Unsupported, "it writes to an intermediate tensor");
    if (!is_nested(target.shape, layout_of(target).strides)) {
      fail(ErrorKind::Unsupported, "the elements that it writes may overlap");
    }
  }
  for (size_t k = 0; k < result_types.size(); ++k) {
    const std::vector<Expr> strides = layout_of(result_types[k]).strides;
    if (!aliased_operand(call, k) && !is_nested(distinct_shape(result_types[k].shape, strides), strides)) {
      fail(ErrorKind::Unsupported, "the elements of its result may overlap");
    }
  }
}

}  // namespace

std::vector<std::string> operator_names() {
  std::set<std::string> names;
  for (const Rules* rules : {&all_rules(), &complex::all_complex_rules()}) {
    for (const auto& [name, rule] : rules->by_name()) names.insert(name);
  }
  return {names.begin(), names.end()};
}

// The rule itself is tried, on a graph of its own, so that this answer and `lower` cannot disagree.
std::optional<std::string> why_unsupported(const Graph& graph, const op::Call& call, const std::vector<Value>& operands,
                                           const std::vector<Type>& result_types) {
  try {
    Graph scratch;
    Builder builder(scratch);
    const auto stand_in = [&](Value value) {
      const Type& type = graph.type(value);
      require_native(type);
      return Strided{Tensor(builder, scratch.add_input("", as_pairs(type))), type};
    };
    std::vector<CallOperand> values;
    values.reserve(operands.size());
    for (const Value operand : operands) values.push_back({stand_in(operand), stand_in(root_of(graph, operand))});
    std::ranges::for_each(result_types, require_native);
    require_one_device(graph.types(operands), result_types);
    const bool zero_dimensional = !operands.empty() && graph.type(operands[0]).rank() == 0;
    // Eager copies an image that keeps its size, before it looks at the dtype.
    const bool only_copies =
        call.name.starts_with("aten._upsample_") && graph.type(operands.at(0)).shape == result_types.at(0).shape;
    if (!result_types.empty() && !only_copies &&
        eager_lacks(call.name, part_type(result_types[0].dtype), zero_dimensional)) {
      fail(ErrorKind::Unsupported, "eager lacks it for {}", name_of(result_types[0].dtype));
    }
    require_storable(graph, call, operands, result_types);
    Effects effects;
    const Arguments arguments(builder, call, values, result_types, effects);
    if (call.name != kCollectiveCall || complex::takes(call.name, arguments)) apply_rule(call.name, arguments);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Unsupported) return error.what();
    fail(error.kind(), "{}: {}", call.name, error.what());
  }
}

Graph lower(const Graph& graph, const Libraries& libraries) {
  Graph result;
  Builder builder(result);
  Effects effects;
  return Lowering(builder, effects, libraries).run(graph);
}

}  // namespace spotweld::aten
