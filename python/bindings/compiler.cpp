#include "compiler.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "aten/lower.h"
#include "graph/collective.h"
#include "graph/schema.h"
#include "graph/text.h"
#include "options.h"
#include "program.h"
#include "schemas.h"

namespace spotweld::python {
namespace {

namespace nb = nanobind;

// A Call with all that a graph needs to add it.
struct CallSite {
  op::Call call;
  std::vector<Value> operands;
  std::vector<Type> results;
  Location location;
  std::vector<Graph> regions = {};
};

std::vector<Value> to_values(const std::vector<int>& ids) {
  std::vector<Value> values;
  values.reserve(ids.size());
  for (const int id : ids) values.push_back({id});
  return values;
}

std::vector<int> add_call(Graph& graph, const CallSite& site, int64_t id, bool opaque, const Graph* region) {
  op::Call call = site.call;
  call.id = id;
  call.opaque = opaque;
  std::vector<Graph> regions = site.regions;
  if (is_higher_order(call)) check_higher_order(graph, call, site.operands, site.results, regions);
  if (region != nullptr) regions.push_back(*region);
  const Op& added = graph.add_op(std::move(call), site.operands, site.results, site.location, std::move(regions));
  std::vector<int> results;
  results.reserve(added.results.size());
  for (const Value result : added.results) results.push_back(result.id);
  return results;
}

// In the order in which a plan numbers them.
std::vector<int64_t> collective_ids(const Graph& graph) {
  std::vector<int64_t> ids;
  for (const Op& op : graph.ops()) {
    const auto* call = op.as<op::Call>();
    if (call != nullptr && call->name == kCollectiveCall && !call->opaque) ids.push_back(call->id);
  }
  return ids;
}

Expr to_size(nb::handle size) { return nb::isinstance<Expr>(size) ? nb::cast<Expr>(size) : nb::cast<int64_t>(size); }

std::vector<Expr> to_sizes(const nb::list& list) {
  std::vector<Expr> sizes;
  for (const nb::handle size : list) sizes.push_back(to_size(size));
  return sizes;
}

void bind_sizes(nb::module_& module) {
  using Size = const Expr&;
  nb::class_<Expr>(module, "Size")
      .def(nb::init_implicit<int64_t>())
      .def_static("variable", [](int id, int64_t lo, int64_t hi,
                                 int64_t example) { return Expr(Var{VarKind::Size, id, {lo, hi}, example}); })
      .def_prop_ro("bounds", [](Size size) { return std::pair(size.range().lo, size.range().hi); })
      .def("__neg__", [](Size a) { return -a; })
      .def("__add__", [](Size a, Size b) { return a + b; })
      .def("__sub__", [](Size a, Size b) { return a - b; })
      .def("__mul__", [](Size a, Size b) { return a * b; })
      .def("__floordiv__", [](Size a, Size b) { return floor_div(a, b); })
      .def("__mod__", [](Size a, Size b) { return mod(a, b); })
      .def("min", [](Size a, Size b) { return min(a, b); })
      .def("max", [](Size a, Size b) { return max(a, b); });
}

void read_size(Graph& graph, int value, const Expr& size, bool is_index, std::string file, int line) {
  const Fault fault{is_index ? ErrorKind::Index : ErrorKind::Runtime,
                    is_index ? "index out of range" : "a size that depends on data is out of range"};
  graph.add_op(op::ReadSize{size, fault}, {{value}}, {}, {std::move(file), line});
}

void require(Graph& graph, const Expr& margin, std::string message, bool is_guard, std::string file, int line) {
  if (always_at_most(0, margin)) return;
  const Fault fault{is_guard ? ErrorKind::Guard : ErrorKind::Runtime, std::move(message)};
  graph.add_op(op::Require{margin, fault}, {}, {}, {std::move(file), line});
}

void bind_types(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const DTypeTraits& row : kDTypes) dtypes.value(std::string(row.torch_name).c_str(), row.dtype);
  nb::class_<Type>(module, "Type")
      .def_static("tensor",
                  [](DType dtype, const nb::list& shape, const nb::list& strides, nb::handle offset, int gpu) {
                    return Type{dtype, to_sizes(shape), Layout{to_sizes(strides), to_size(offset)}, Form::Tensor,
                                gpu < 0 ? Device{} : Device{Device::Kind::Cuda, gpu}};
                  })
      .def_static("number", [](DType dtype) { return Type{.dtype = dtype, .form = Form::Number}; })
      .def_static("object", [] { return Type{.form = Form::Object}; });
}

void bind_graph(nb::module_& module) {
  nb::class_<op::Argument::Operand>(module, "Operand").def("__init__", [](op::Argument::Operand* self, int position) {
    new (self) op::Argument::Operand{position};
  });
  nb::class_<op::Argument::Region>(module, "RegionArgument")
      .def("__init__", [](op::Argument::Region* self, int position) { new (self) op::Argument::Region{position}; });
  nb::class_<CallSite>(module, "Call")
      .def("__init__",
           [](CallSite* self, std::string name, const nb::dict& arguments, const std::vector<int>& operands,
              std::vector<Type> results, std::vector<int> aliases, bool effectful, std::string file, int line) {
             op::Call call{.name = std::move(name), .aliases = std::move(aliases), .effectful = effectful};
             for (const auto [key, value] : arguments) {
               call.arguments.push_back({nb::cast<std::string>(key), to_argument(value)});
             }
             new (self) CallSite{std::move(call), to_values(operands), std::move(results), {std::move(file), line}};
           })
      .def("add_region", [](CallSite& site, const Graph& region) { site.regions.push_back(region); })
      .def("add_operand", [](CallSite& site, int value) { site.operands.push_back({value}); });
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("add_input", [](Graph& graph, std::string name, Type type,
                           bool constant) { return graph.add_input(std::move(name), std::move(type), constant).id; })
      .def("set_bits", &Graph::set_bits)
      .def("why_unsupported",
           [](const Graph& graph, const CallSite& site) {
             return aten::why_unsupported(graph, site.call, site.operands, site.results);
           })
      .def("add_call", add_call, nb::arg("call"), nb::arg("id"), nb::arg("opaque"), nb::arg("region").none())
      .def("collective_ids", collective_ids)
      .def("read_size", read_size)
      .def("require", require)
      .def("set_outputs", [](Graph& graph, const std::vector<int>& outputs) { graph.set_outputs(to_values(outputs)); })
      .def("text", [](const Graph& graph, bool with_locations) { return to_string(graph, with_locations); });
}

std::pair<std::shared_ptr<Program>, bool> compile_program(const Graph& graph, const std::string& isa,
                                                          nb::handle settings, runtime::GuardPages guard) {
  const Options options = options_of(settings);
  const auto cache = cache_of(settings);
  const nb::gil_scoped_release unlocked;
  const cpu::Target target = cpu::host_target(isa);
  auto [plan, from_disk] = compile_cached(graph, target, options, cache);
  return {std::make_shared<Program>(Program{runtime::Executable(std::move(plan), guard), target}), from_disk};
}

}  // namespace

op::Argument to_argument(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return {nb::cast<bool>(value)};
  if (nb::isinstance<nb::int_>(value)) return {nb::cast<int64_t>(value)};
  if (nb::isinstance<nb::float_>(value)) return {nb::cast<double>(value)};
  if (PyComplex_Check(value.ptr())) {
    return {op::Argument::Complex{PyComplex_RealAsDouble(value.ptr()), PyComplex_ImagAsDouble(value.ptr())}};
  }
  if (nb::isinstance<nb::str>(value)) return {nb::cast<std::string>(value)};
  if (nb::isinstance<op::Argument::Operand>(value)) return {nb::cast<op::Argument::Operand>(value)};
  if (nb::isinstance<op::Argument::Region>(value)) return {nb::cast<op::Argument::Region>(value)};
  if (nb::isinstance<Expr>(value)) {
    const Expr size = nb::cast<Expr>(value);
    return size.is_constant() ? op::Argument{size.value()} : op::Argument{size};
  }
  if (!nb::isinstance<nb::list>(value)) return {nb::cast<DType>(value)};
  std::vector<op::Argument> items;
  for (const nb::handle item : value) items.push_back(to_argument(item));
  return {std::move(items)};
}

void bind_compiler(nb::module_& module) {
  bind_sizes(module);
  bind_types(module);
  bind_graph(module);
  bind_schemas(module);
  module.attr("MAX_RANK") = kMaxRank;
  module.def("operator_names", aten::operator_names);
  module.def("describe_target", [](const std::string& isa) { return to_string(cpu::host_target(isa)); });
  module.def("compile", compile_program);
}

}  // namespace spotweld::python
