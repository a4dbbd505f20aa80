#include "schemas.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "compiler.h"
#include "graph/schema.h"
#include "support/overloaded.h"

namespace spotweld::python {
namespace {

namespace nb = nanobind;

// Name, type, default or None, keyword-only, written.
using Parameter = std::tuple<std::string, std::string, nb::object, bool, bool>;

nb::object default_of(const Schema::Parameter& parameter) {
  const Overloaded convert{
      [](bool flag) { return nb::cast(flag); },           [](int64_t number) { return nb::cast(number); },
      [](double number) { return nb::cast(number); },     [](const std::string& text) { return nb::cast(text); },
      [](const auto&) { return nb::object(nb::none()); },
  };
  return std::visit(convert, parameter.default_value.value_or(op::Argument{}).value);
}

// Nested tuples and lists, with a zero for each parameter.
nb::object skeleton(const Schema::Tree& tree) {
  if (tree.kind == Schema::Tree::Kind::Leaf) return nb::int_(0);
  nb::list items;
  for (const Schema::Tree& child : tree.children) items.append(skeleton(child));
  return tree.kind == Schema::Tree::Kind::List ? nb::object(items) : nb::tuple(items);
}

nb::list list_schemas(const Graph& graph) {
  nb::list found;
  for (const Schema& schema : schemas(graph)) {
    std::vector<Parameter> parameters;
    parameters.reserve(schema.parameters.size());
    for (const Schema::Parameter& p : schema.parameters) {
      parameters.emplace_back(p.name, p.type, default_of(p), p.keyword_only, p.written);
    }
    const nb::dict keywords;
    for (const auto& [name, tree] : schema.keywords) keywords[name.c_str()] = skeleton(tree);
    found.append(
        nb::make_tuple(schema.name, parameters, schema.results, nb::make_tuple(skeleton(schema.positional), keywords)));
  }
  return found;
}

std::string schema_text(std::string name, const std::vector<Parameter>& parameters, std::vector<std::string> results) {
  Schema schema{.name = std::move(name), .results = std::move(results)};
  for (const auto& [parameter, type, value, keyword_only, written] : parameters) {
    schema.parameters.push_back(
        {parameter, type, value.is_none() ? std::nullopt : std::optional(to_argument(value)), keyword_only, written});
  }
  return to_string(schema);
}

}  // namespace

void bind_schemas(nb::module_& module) {
  module.attr("MAX_CONTROL_NESTING") = kMaxControlNesting;
  module.def("schemas", list_schemas);
  module.def("schema_text", schema_text);
}

}  // namespace spotweld::python
