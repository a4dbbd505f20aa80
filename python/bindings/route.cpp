#include "route.h"

#include <algorithm>

namespace spotweld::python {
namespace {

nb::args to_args(const std::vector<nb::object>& objects) {
  auto tuple = nb::steal<nb::args>(checked(PyTuple_New(std::ssize(objects))).release());
  for (Py_ssize_t i = 0; i < std::ssize(objects); ++i) PyTuple_SetItem(tuple.ptr(), i, objects[i].inc_ref().ptr());
  return tuple;
}

}  // namespace

Route::Route(nb::handle route)
    : ambient_(to_probes(route.attr("ambient"))),
      result_(route.attr("result")),
      accepts_(route.attr("accepts")),
      run_(route.attr("run")),
      dispatcher_object_(route.attr("dispatcher")) {
  for (const nb::handle tree : route.attr("parameters")) parameters_.emplace_back(tree);
  for (const nb::handle step : route.attr("steps")) {
    const nb::object tree = step.attr("tree");
    steps_.push_back({static_cast<Access>(nb::cast<int>(step.attr("access").attr("value"))),
                      nb::cast<int>(step.attr("parent")), nb::cast<int>(step.attr("same_as")), step.attr("key"),
                      step.attr("exact_type"),
                      tree.is_none() ? std::nullopt : std::optional<Tree>(std::in_place, tree)});
  }
  if (!dispatcher_object_.is_none()) dispatcher_ = nb::cast<Dispatcher*>(dispatcher_object_);
}

bool Route::follow_steps(std::vector<nb::object>& inputs) const {
  std::vector<nb::object> reached;
  reached.reserve(steps_.size());
  for (const Step& step : steps_) {
    nb::object object;
    switch (step.access) {
      case Access::Root: object = step.key; break;
      case Access::Input: object = inputs.at(nb::cast<size_t>(step.key)); break;
      case Access::Attribute: object = nb::steal(PyObject_GetAttr(reached[step.parent].ptr(), step.key.ptr())); break;
      case Access::Item:
        // Not by subscript, which would add the key to a defaultdict.
        PyObject* parent = reached[step.parent].ptr();
        object = PyDict_Check(parent) ? nb::borrow(PyDict_GetItem(parent, step.key.ptr()))
                                      : nb::steal(PyObject_GetItem(parent, step.key.ptr()));
    }
    if (!object.is_valid()) {
      PyErr_Clear();
      return false;
    }
    if (!step.type.is_none() && !object.type().is(step.type)) return false;
    if (step.same_as >= 0 && !object.is(reached[step.same_as])) return false;
    if (step.tree && !step.tree->flatten(object, inputs)) return false;
    reached.push_back(std::move(object));
  }
  return true;
}

bool Route::gather(std::span<const nb::object> arguments, std::vector<nb::object>& inputs) const {
  ensure(arguments.size() == parameters_.size(), "a route has one tree for each parameter");
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!parameters_[i].flatten(arguments[i], inputs)) return false;
  }
  return follow_steps(inputs) && (accepts_.is_none() || nb::cast<bool>(accepts_(to_args(inputs))));
}

nb::object Route::result_of(nb::handle outputs) const {
  Py_ssize_t next = 0;
  return result_.build(outputs, next);
}

nb::object Route::run(const nb::args& inputs) const {
  return result_of(run_.is_none() ? dispatcher_->call(inputs) : checked(PyObject_CallObject(run_.ptr(), inputs.ptr())));
}

nb::object Route::try_call(std::span<const nb::object> arguments) const {
  if (!std::ranges::all_of(ambient_, [](const Probe& probe) { return probe.function().is(probe.expected); })) return {};
  std::vector<nb::object> gathered;
  gathered.reserve(arguments.size());
  if (!gather(arguments, gathered)) return {};
  const nb::args inputs = to_args(gathered);
  if (run_.is_none()) {
    const nb::object outputs = dispatcher_->call_if_known(inputs);
    return outputs.is_valid() ? result_of(outputs) : outputs;
  }
  return dispatcher_ == nullptr || dispatcher_->knows(inputs) ? run(inputs) : nb::object();
}

int Route::traverse(visitproc visit, void* arg) const {
  for (const nb::handle object : {accepts_, run_, dispatcher_object_}) Py_VISIT(object.ptr());
  for (const Step& step : steps_) {
    Py_VISIT(step.key.ptr());
    Py_VISIT(step.type.ptr());
  }
  for (const Tree& tree : parameters_) {
    if (const int status = tree.traverse(visit, arg)) return status;
  }
  return result_.traverse(visit, arg);
}

}  // namespace spotweld::python
