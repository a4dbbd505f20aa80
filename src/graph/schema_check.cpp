// What the verifier demands of a higher-order Call.
#include <algorithm>

#include "graph/schema.h"
#include "graph/text.h"
#include "graph/type_rules.h"

namespace spotweld {
namespace {

using Role = Schema::Role;
using Parameter = Schema::Parameter;

std::string describe(const Type& type) { return to_string(Type{type.dtype, type.shape}); }

class Checker {
 public:
  Checker(const Graph& graph, Schema schema, std::span<const Value> operands, std::span<const Type> results,
          std::span<const Graph> regions)
      : graph_(graph), schema_(std::move(schema)), operands_(operands), results_(results), regions_(regions) {}

  // The regions take a written argument for a tensor of its own, so another would not see the writes.
  void check_aliasing() const {
    const std::vector<Parameter> given = schema_.region_parameters();
    for (const Parameter& written : given) {
      const std::optional<Value> target = value_of(written);
      if (!written.written || !target || schema_.overwrites) continue;
      for (const Parameter& other : given) {
        const std::optional<Value> value = value_of(other);
        require(other.name == written.name || !value || root_of(graph_, *value) != root_of(graph_, *target),
                "'{}' is written, and shares its memory with '{}'; pass a clone", written.name, other.name);
      }
    }
  }

  void check_native() {
    for (const Parameter& parameter : schema_.parameters) {
      const auto* region = std::get_if<op::Argument::Region>(&parameter.argument.value);
      if (region == nullptr) continue;
      require(std::cmp_equal(region->position, region_names_.size()), "'{}' is not the next region", parameter.name);
      region_names_.push_back(parameter.name);
    }
    require(!regions_.empty() && region_names_.size() == regions_.size(), "the arguments do not name each region");
    require(!schema_.overwrites, "the new values of the written arguments are not among the results");
    check_slices();
    for (size_t k = 0; k < regions_.size(); ++k) check_inputs(k);
    check_writes();
    switch (schema_.kind) {
      case HigherOrder::Cond:
      case HigherOrder::Switch: check_selector(); [[fallthrough]];
      case HigherOrder::InvokeSubgraph: check_branches(); break;
      case HigherOrder::WhileLoop: check_condition(); [[fallthrough]];
      case HigherOrder::Scan:
      case HigherOrder::Map:
      case HigherOrder::AssociativeScan: check_loop(); break;
      case HigherOrder::Other: require(false, "only eager can run it");
    }
  }

 private:
  template <class... Args>
  void require(bool condition, fmt::format_string<Args...> format, Args&&... args) const {
    if (!condition) fail(ErrorKind::Value, "{}: {}", schema_.name, fmt::format(format, std::forward<Args>(args)...));
  }

  std::optional<Value> value_of(const Parameter& parameter) const {
    const auto* operand = std::get_if<op::Argument::Operand>(&parameter.argument.value);
    return operand != nullptr ? std::optional(operands_[operand->position]) : std::nullopt;
  }

  // Of a literal, nullopt.
  std::optional<Type> type_in_region(const Parameter& parameter) const {
    const std::optional<Value> value = value_of(parameter);
    if (!value) return std::nullopt;
    Type type = graph_.type(*value);
    if (parameter.role == Role::Sliced) type.shape.erase(type.shape.begin());
    return type;
  }

  void check_slices() {
    for (const Parameter& xs : schema_.with_role(Role::Sliced)) {
      const std::optional<Value> value = value_of(xs);
      require(value && graph_.type(*value).rank() > 0, "'{}' has no dimension to run along", xs.name);
      const Expr length = graph_.type(value.value_or(Value{})).shape[0];
      require(length_.value_or(length) == length, "'{}' and 'xs0' differ in length", xs.name);
      length_ = length;
    }
  }

  void check_inputs(size_t number) const {
    const Graph& region = regions_[number];
    const std::string& name = region_names_[number];
    const std::vector<Parameter> given = schema_.region_parameters();
    const std::span constants = operands_.subspan(schema_.named_operands);
    require(region.inputs().size() == given.size() + constants.size(), "'{}' takes {} inputs, but is given {}", name,
            region.inputs().size(), given.size() + constants.size());
    for (size_t k = 0; k < region.inputs().size(); ++k) {
      const Type& taken = region.type(region.inputs()[k].value);
      const Type type = k < given.size() ? type_in_region(given[k]).value_or(Type{taken.dtype})
                                         : graph_.type(constants[k - given.size()]);
      require(same_elements(type, taken), "'{}' takes {} as {}, but it is {}", name,
              k < given.size() ? "'" + given[k].name + "'" : "a constant", describe(taken), describe(type));
    }
  }

  void check_writes() const {
    const std::vector<Parameter> given = schema_.region_parameters();
    size_t result = schema_.results.size();
    for (const Parameter& written : given) {
      const std::optional<Value> target = value_of(written);
      if (!written.written || !target) continue;
      require(written.role != Role::Carried && schema_.kind != HigherOrder::AssociativeScan,
              "'{}' is state of the loop, which a region may not write", written.name);
      require(same_elements(results_[result++], graph_.type(*target)), "the new value of '{}' has another type",
              written.name);
    }
  }

  void check_selector() const {
    const Parameter& selector = schema_.parameters[0];
    const std::optional<Type> type = type_in_region(selector);
    require(type ? element_count(type->shape) == 1 : selector.type == "bool" || selector.type == "int",
            "'{}' is not a single number", selector.name);
    require(schema_.kind != HigherOrder::Cond || regions_.size() == 2, "it takes two branches");
  }

  void check_branches() const {
    const std::vector<Type> first = regions_[0].types(regions_[0].outputs());
    for (size_t number = 1; number < regions_.size(); ++number) {
      const std::vector<Type> other = regions_[number].types(regions_[number].outputs());
      require(first.size() == other.size(), "'{}' returns {} values, but '{}' returns {}", region_names_[0],
              first.size(), region_names_[number], other.size());
      for (size_t k = 0; k < first.size(); ++k) {
        require(same_elements(first[k], other[k]), "the branches disagree on result {}: '{}' gives {}, and '{}' {}", k,
                region_names_[0], describe(first[k]), region_names_[number], describe(other[k]));
      }
    }
    check_results(first);
  }

  void check_condition() const {
    require(regions_.size() == 2, "it takes a condition and a body");
    const std::vector<Type> types = regions_[0].types(regions_[0].outputs());
    require(types.size() == 1 && same_elements(types[0], {DType::Bool}), "'cond_fn' does not return a single bool");
  }

  void check_loop() const {
    const bool associative = schema_.kind == HigherOrder::AssociativeScan;
    const std::vector<Parameter> state = schema_.with_role(associative ? Role::Sliced : Role::Carried);
    const Graph& body = regions_.back();
    std::vector<Type> types = body.types(body.outputs());
    const bool stacks = schema_.kind == HigherOrder::Scan || schema_.kind == HigherOrder::Map;
    require(stacks ? types.size() >= state.size() : types.size() == state.size(),
            "'{}' returns {} values for {} of state", region_names_.back(), types.size(), state.size());
    require(length_ || schema_.kind == HigherOrder::WhileLoop, "it has nothing to run along");
    for (size_t k = 0; k < state.size(); ++k) {
      const Type& before = body.type(body.inputs()[k].value);
      require(same_elements(before, types[k]), "the state '{}' changes from {} to {}", state[k].name, describe(before),
              describe(types[k]));
    }
    for (size_t k = associative ? 0 : state.size(); k < types.size(); ++k) {
      types[k].shape.insert(types[k].shape.begin(), length_.value_or(0));
    }
    check_results(types);
  }

  void check_results(const std::vector<Type>& due) const {
    require(due.size() == schema_.results.size(), "it has {} results, but its regions give {}", schema_.results.size(),
            due.size());
    for (size_t k = 0; k < due.size(); ++k) {
      require(same_elements(due[k], results_[k]), "result {} is {}, but its regions give {}", k, describe(results_[k]),
              describe(due[k]));
    }
  }

  const Graph& graph_;
  Schema schema_;
  std::span<const Value> operands_;
  std::span<const Type> results_;
  std::span<const Graph> regions_;
  std::vector<std::string> region_names_;
  std::optional<Expr> length_;  // Of the sliced arguments.
};

}  // namespace

void check_higher_order(const Graph& graph, const op::Call& call, std::span<const Value> operands,
                        std::span<const Type> results, std::span<const Graph> regions) {
  Checker checker(graph, derive_schema(graph, call, operands, results, regions), operands, results, regions);
  checker.check_aliasing();
  if (!call.opaque) checker.check_native();
}

}  // namespace spotweld
