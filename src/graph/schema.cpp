#include "graph/schema.h"

#include <algorithm>

#include "support/overloaded.h"

namespace spotweld {
namespace {

using Role = Schema::Role;
using Nesting = Schema::Tree::Kind;
using List = std::vector<op::Argument>;

constexpr std::string_view kPrefix = "higher_order.";

// One positional argument of an operator. The items of a sequence get their number in place of "{}".
struct Slot {
  std::string_view name;
  Nesting nesting = Nesting::Leaf;
  Role role = Role::None;
};

struct OperatorSignature {
  std::string_view name;
  HigherOrder kind;
  std::vector<Slot> slots;
  bool variadic = false;  // Further arguments are passed to the region.
};

// The names are those of PyTorch's own schemas.
const OperatorSignature& signature_of(std::string_view name) {
  constexpr Slot kOperands{"operand{}", Nesting::Tuple, Role::Passed};
  constexpr Slot kAdditional{"additional_input{}", Nesting::Tuple, Role::Passed};
  constexpr Slot kSliced{"xs{}", Nesting::List, Role::Sliced};
  static const std::vector<OperatorSignature> known = {
      {"cond", HigherOrder::Cond, {{"pred"}, {"true_fn"}, {"false_fn"}, kOperands}},
      {"switch", HigherOrder::Switch, {{"index"}, {"branch{}_fn", Nesting::List}, kOperands}},
      {"while_loop",
       HigherOrder::WhileLoop,
       {{"cond_fn"}, {"body_fn"}, {"carried_input{}", Nesting::Tuple, Role::Carried}, kAdditional}},
      {"scan", HigherOrder::Scan, {{"combine_fn"}, {"init{}", Nesting::List, Role::Carried}, kSliced, kAdditional}},
      {"map_impl", HigherOrder::Map, {{"f"}, kSliced, {kAdditional.name, Nesting::List, Role::Passed}}},
      {"associative_scan", HigherOrder::AssociativeScan, {{"combine_fn"}, kSliced, kAdditional}},
      {"invoke_subgraph", HigherOrder::InvokeSubgraph, {{"subgraph"}, {"identifier"}}, true},
      {"", HigherOrder::Other, {}, true}};
  return *std::ranges::find(known.begin(), known.end() - 1, name, &OperatorSignature::name);
}

std::string type_name(const Type& type) {
  if (type.form != Form::Number) return "Tensor";
  if (type.dtype == DType::Bool) return "bool";
  return is_float(type.dtype) ? "float" : "SymInt";
}

// For each input of a region, whether the region writes it.
std::vector<bool> written_inputs(const Graph& region) {
  std::vector<bool> written(region.inputs().size());
  const auto mark = [&](Value value) {
    const auto input = std::ranges::find(region.inputs(), root_of(region, value), &Input::value);
    if (input != region.inputs().end()) written[input - region.inputs().begin()] = true;
  };
  for (const Op& op : region.ops()) {
    const auto* call = op.as<op::Call>();
    if (call != nullptr && call->name == kCopyInto) mark(op.operands.at(0));
    if (!is_higher_order(op) || !call->opaque) continue;
    const Schema inner = derive_schema(region, op);
    for (const Schema::Parameter& parameter : inner.parameters) {
      if (!parameter.written || !inner.overwrites) continue;
      mark(op.operands[std::get<op::Argument::Operand>(parameter.argument.value).position]);
    }
  }
  return written;
}

class Deriver {
 public:
  Deriver(const Graph& graph, const op::Call& call, std::span<const Value> operands, std::span<const Graph> regions)
      : graph_(graph), call_(call), operands_(operands), regions_(regions) {}

  Schema run(std::span<const Type> results) {
    schema_.name = call_.name.substr(call_.name.starts_with(kPrefix) ? kPrefix.size() : 0);
    const OperatorSignature& signature = signature_of(schema_.name);
    schema_.kind = signature.kind;
    add_positional(signature, std::get<List>(call_.arguments[0].argument.value));
    for (const op::NamedArgument& named : std::span(call_.arguments).subspan(1)) add_keyword(named);
    mark_writes();
    add_results(results);
    return std::move(schema_);
  }

 private:
  std::string type_of(const op::Argument& argument) {
    const Overloaded name{
        [](std::monostate) -> std::string { return "NoneType"; },
        [](bool) -> std::string { return "bool"; },
        [](int64_t) -> std::string { return "int"; },
        [](double) -> std::string { return "float"; },
        [](const std::string&) -> std::string { return "str"; },
        [](DType) -> std::string { return "ScalarType"; },
        [](op::Argument::Region) -> std::string { return "Any"; },
        [](op::Argument::Complex) -> std::string { return "complex"; },
        [&](op::Argument::Operand operand) {
          schema_.named_operands = std::max<size_t>(schema_.named_operands, operand.position + 1);
          return type_name(graph_.type(operands_[operand.position]));
        },
        [](const auto&) -> std::string { return "SymInt"; },
    };
    return std::visit(name, argument.value);
  }

  // Adds a parameter for each leaf, named by `next_name`.
  template <class Name>
  Schema::Tree flatten(const op::Argument& argument, Nesting nesting, Role role, const Name& next_name) {
    const auto* items = std::get_if<List>(&argument.value);
    if (items == nullptr) {
      schema_.parameters.push_back(
          {.name = next_name(argument), .type = type_of(argument), .role = role, .argument = argument});
      return {};
    }
    Schema::Tree tree{nesting};
    for (const op::Argument& item : *items) tree.children.push_back(flatten(item, nesting, role, next_name));
    return tree;
  }

  void add_positional(const OperatorSignature& signature, const List& arguments) {
    if (arguments.size() < signature.slots.size() ||
        (arguments.size() > signature.slots.size() && !signature.variadic)) {
      fail(ErrorKind::Value, "{} takes {} arguments, not {}", schema_.name, signature.slots.size(), arguments.size());
    }
    for (size_t k = 0; k < signature.slots.size(); ++k) {
      const Slot& slot = signature.slots[k];
      if (std::holds_alternative<List>(arguments[k].value) == (slot.nesting == Nesting::Leaf)) {
        fail(ErrorKind::Value, "argument {} of {} is nested wrongly", k, schema_.name);
      }
      int number = 0;
      schema_.positional.children.push_back(flatten(arguments[k], slot.nesting, slot.role, [&](const op::Argument&) {
        return fmt::format(fmt::runtime(slot.name), number++);
      }));
    }
    int values = 0;
    const auto further = [&](const op::Argument& argument) {
      const auto* region = std::get_if<op::Argument::Region>(&argument.value);
      if (region == nullptr) return fmt::format("arg{}", values++);
      return region->position == 0 ? std::string("subgraph") : fmt::format("subgraph{}", region->position);
    };
    for (const op::Argument& argument : std::span(arguments).subspan(signature.slots.size())) {
      schema_.positional.children.push_back(flatten(argument, Nesting::Tuple, Role::Passed, further));
    }
    for (Schema::Parameter& parameter : schema_.parameters) {
      if (parameter.type == "Any") parameter.role = Role::None;
    }
  }

  // As in PyTorch, a keyword's default is the value that this call gives it.
  void add_keyword(const op::NamedArgument& named) {
    const size_t first = schema_.parameters.size();
    const bool nested = std::holds_alternative<List>(named.argument.value);
    schema_.keywords.emplace_back(
        named.name, flatten(named.argument, Nesting::Tuple, Role::None, [&](const op::Argument&) {
          return nested ? fmt::format("{}{}", named.name, schema_.parameters.size() - first) : named.name;
        }));
    for (Schema::Parameter& parameter : std::span(schema_.parameters).subspan(first)) {
      parameter.keyword_only = true;
      const bool literal = parameter.type == "int" || parameter.type == "str" ||
                           std::holds_alternative<bool>(parameter.argument.value) ||
                           std::holds_alternative<double>(parameter.argument.value);
      if (literal) parameter.default_value = parameter.argument;
    }
  }

  // The regions of an unknown operator are followed only if they take just its arguments, as a BaseHOP's does.
  void mark_writes() {
    const std::vector<Schema::Parameter> given = schema_.region_parameters();
    for (const Graph& region : regions_) {
      if (region.inputs().size() != given.size() + operands_.size() - schema_.named_operands) continue;
      const std::vector<bool> written = written_inputs(region);
      for (size_t k = 0; k < given.size(); ++k) {
        if (!written[k] || given[k].type != "Tensor") continue;
        std::ranges::find(schema_.parameters, given[k].name, &Schema::Parameter::name)->written = true;
      }
    }
  }

  void add_results(std::span<const Type> results) {
    const size_t written = std::ranges::count(schema_.parameters, true, &Schema::Parameter::written);
    const Graph* last = regions_.empty() ? nullptr : &regions_.back();
    schema_.overwrites = written > 0 && results.size() != last->outputs().size() + written;
    for (size_t k = 0; k + (schema_.overwrites ? 0 : written) < results.size(); ++k) {
      schema_.results.push_back(type_name(results[k]));
      if (schema_.results.back() != "SymInt" || schema_.kind == HigherOrder::WhileLoop) continue;
      if (regions_.empty() || k >= regions_[0].outputs().size()) continue;
      if (const Op* op = regions_[0].producer(regions_[0].outputs()[k]); op != nullptr && op->operands.empty()) {
        schema_.results.back() = "int";
      }
    }
  }

  const Graph& graph_;
  const op::Call& call_;
  std::span<const Value> operands_;
  std::span<const Graph> regions_;
  Schema schema_;
};

}  // namespace

std::vector<Schema::Parameter> Schema::with_role(Role role) const {
  std::vector<Parameter> found;
  std::ranges::copy_if(parameters, std::back_inserter(found), [&](const Parameter& p) { return p.role == role; });
  return found;
}

std::vector<Schema::Parameter> Schema::region_parameters() const {
  std::vector<Parameter> found =
      kind == HigherOrder::AssociativeScan ? with_role(Role::Sliced) : std::vector<Parameter>{};
  std::ranges::copy_if(parameters, std::back_inserter(found), [](const Parameter& p) { return p.role != Role::None; });
  return found;
}

bool is_higher_order(const op::Call& call) {
  return !call.arguments.empty() && call.arguments[0].name == kPositional &&
         std::holds_alternative<List>(call.arguments[0].argument.value);
}

bool is_higher_order(const Op& op) { return op.is<op::Call>() && is_higher_order(*op.as<op::Call>()); }

Schema derive_schema(const Graph& graph, const op::Call& call, std::span<const Value> operands,
                     std::span<const Type> results, std::span<const Graph> regions) {
  return Deriver(graph, call, operands, regions).run(results);
}

Schema derive_schema(const Graph& graph, const Op& op) {
  return derive_schema(graph, std::get<op::Call>(op.kind), op.operands, graph.types(op.results), op.regions);
}

std::vector<Schema> schemas(const Graph& graph) {
  std::vector<Schema> found;
  for (const Op& op : graph.ops()) {
    if (!is_higher_order(op)) continue;
    found.push_back(derive_schema(graph, op));
    for (const Graph& region : op.regions) std::ranges::move(schemas(region), std::back_inserter(found));
  }
  return found;
}

Value root_of(const Graph& graph, Value value) {
  while (const Op* op = graph.producer(value)) {
    const auto* call = op->as<op::Call>();
    if (call == nullptr || call->opaque || call->name == kCopyInto) break;
    const size_t result = std::ranges::find(op->results, value) - op->results.begin();
    if (result >= call->aliases.size() || call->aliases[result] < 0) break;
    value = op->operands[call->aliases[result]];
  }
  return value;
}

}  // namespace spotweld
