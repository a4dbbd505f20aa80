#include "editor.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "graph/editor.h"
#include "graph/schema.h"
#include "support/overloaded.h"

namespace spotweld::python {
namespace {

namespace nb = nanobind;
using Ids = std::vector<int>;

template <class Handle>
Ids to_ids(const std::vector<Handle>& handles) {
  Ids ids;
  for (const Handle handle : handles) ids.push_back(handle.id);
  return ids;
}

template <class Handle>
std::vector<Handle> to_handles(const Ids& ids) {
  std::vector<Handle> handles;
  for (const int id : ids) handles.push_back({id});
  return handles;
}

nb::object to_python(const Expr& size) {
  return size.is_constant() ? nb::cast(size.value()) : nb::cast(to_string(size));
}

nb::tuple to_python(const std::vector<Expr>& sizes) {
  nb::list list;
  for (const Expr& size : sizes) list.append(to_python(size));
  return nb::tuple(list);
}

nb::object to_python(const op::Argument& argument, const nb::callable& operand, const nb::callable& region) {
  return std::visit(
      Overloaded{
          [](std::monostate) -> nb::object { return nb::none(); },
          [&](op::Argument::Operand which) -> nb::object { return operand(which.position); },
          [&](op::Argument::Region which) -> nb::object { return region(which.position); },
          [&](const std::vector<op::Argument>& items) -> nb::object {
            nb::list list;
            for (const op::Argument& item : items) list.append(to_python(item, operand, region));
            return list;
          },
          [](op::Argument::Complex z) -> nb::object { return nb::steal(PyComplex_FromDoubles(z.real, z.imag)); },
          [](const Expr& size) -> nb::object { return to_python(size); },
          [](const auto& plain) -> nb::object { return nb::cast(plain); },
      },
      argument.value);
}

const op::Call* call_of(const Editor& editor, int id) {
  const Editor::Node& node = editor.node({id});
  return node.role == Editor::Role::Op ? std::get_if<op::Call>(&node.kind) : nullptr;
}

nb::dict arguments_of(const Editor& editor, int id, const nb::callable& operand, const nb::callable& region) {
  nb::dict arguments;
  if (const op::Call* call = call_of(editor, id)) {
    for (const auto& named : call->arguments)
      arguments[named.name.c_str()] = to_python(named.argument, operand, region);
  }
  return arguments;
}

nb::tuple describe_node(const Editor& editor, int id) {
  const Editor::Node& node = editor.node({id});
  const op::Call* call = call_of(editor, id);
  const char* kind = node.role == Editor::Role::Op ? "call" : (node.role == Editor::Role::Input ? "input" : "output");
  const bool nests = call != nullptr && is_higher_order(*call);  // Another call's region is a decomposition.
  return nb::make_tuple(kind, node.name, call != nullptr ? nb::cast(call->name) : nb::none(), to_ids(node.operands),
                        to_ids(node.results), nests ? node.regions : decltype(node.regions)(), node.location.file,
                        node.location.line, call != nullptr && call->opaque ? call->id : -1);
}

nb::tuple describe_type(const Editor& editor, int value) {
  const Type& type = editor.type({value});
  const Layout layout = type.layout.value_or(Layout{});
  const char* form = type.form == Form::Tensor ? "tensor" : (type.form == Form::Number ? "number" : "object");
  const std::string device = type.device.kind == Device::Kind::Cpu ? "cpu" : fmt::format("cuda:{}", type.device.index);
  return nb::make_tuple(form, type.dtype, to_python(type.shape), to_python(layout.strides), to_python(layout.offset),
                        device);
}

}  // namespace

void bind_editor(nb::module_& module) {
  nb::class_<Editor>(module, "Editor")
      .def(nb::init<const Graph&>())
      .def("nodes", [](const Editor& self) { return to_ids(self.nodes()); })
      .def("output", [](const Editor& self) { return self.output().id; })
      .def("node", describe_node)
      .def("arguments", arguments_of)
      .def("type", describe_type)
      .def("producer", [](const Editor& self, int value) { return self.producer({value}).id; })
      .def("users", [](const Editor& self, int value) { return to_ids(self.users({value})); })
      .def("has_effect", [](const Editor& self, int id) { return self.has_effect({id}); })
      .def("add_input", [](Editor& self, std::string name, Type type,
                           bool constant) { return self.add_input(std::move(name), std::move(type), constant).id; })
      .def("insert", [](Editor& self, const Graph& body, const Ids& arguments,
                        int before) { return to_ids(self.insert(body, to_handles<Value>(arguments), {before})); })
      .def("replace", [](Editor& self, int value, int replacement) { self.replace({value}, {replacement}); })
      .def("set_operand",
           [](Editor& self, int id, size_t position, int value) { self.set_operand({id}, position, {value}); })
      .def("move", [](Editor& self, int id, int before) { self.move({id}, {before}); })
      .def("erase", [](Editor& self, int id) { self.erase({id}); })
      .def("is_leaf_subgraph",
           [](const Editor& self, const Ids& ids) { return self.is_leaf_subgraph(to_handles<NodeId>(ids)); })
      .def("clone_subgraph", [](Editor& self, const Ids& ids,
                                int before) { return to_ids(self.clone_subgraph(to_handles<NodeId>(ids), {before})); })
      .def("remove_dead_code", &Editor::remove_dead_code)
      .def("finish", &Editor::finish);
}

}  // namespace spotweld::python
