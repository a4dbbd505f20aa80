#include "route.h"

#include <algorithm>

namespace spotweld::python {
namespace {

nb::args to_args(const std::vector<nb::object>& objects) {
  auto tuple = nb::steal<nb::args>(checked(PyTuple_New(std::ssize(objects))).release());
  for (Py_ssize_t i = 0; i < std::ssize(objects); ++i) PyTuple_SetItem(tuple.ptr(), i, objects[i].inc_ref().ptr());
  return tuple;
}

// Holds a Python lock.
class Holding {
 public:
  explicit Holding(nb::handle lock) : lock_(lock) { lock_.attr("acquire")(); }
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding() {
    if (!nb::steal(PyObject_CallMethod(lock_.ptr(), "release", nullptr)).is_valid()) PyErr_WriteUnraisable(lock_.ptr());
  }

 private:
  nb::handle lock_;
};

}  // namespace

Route::Route(nb::handle route)
    : ambient_(to_probes(route.attr("ambient"))),
      state_(route.attr("state"), route.attr("names"), nb::cast<size_t>(route.attr("state_leaves"))),
      result_(route.attr("result")),
      accepts_(route.attr("accepts")),
      run_(route.attr("run")),
      lock_(route.attr("lock")),
      dispatcher_object_(route.attr("dispatcher")) {
  for (const nb::handle tree : route.attr("parameters")) parameters_.emplace_back(tree);
  if (!dispatcher_object_.is_none()) dispatcher_ = nb::cast<Dispatcher*>(dispatcher_object_);
}

bool Route::flatten(std::span<const nb::object> arguments, std::vector<nb::object>& inputs) const {
  ensure(arguments.size() == parameters_.size(), "a route has one tree for each parameter");
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!parameters_[i].flatten(arguments[i], inputs)) return false;
  }
  return true;
}

bool Route::gather(std::span<const nb::object> arguments, std::vector<nb::object>& inputs) const {
  return flatten(arguments, inputs) && !state_.check(inputs) &&
         (accepts_.is_none() || nb::cast<bool>(accepts_(to_args(inputs))));
}

std::optional<StateGuard::Difference> Route::difference(std::span<const nb::object> arguments) const {
  std::vector<nb::object> inputs;
  return flatten(arguments, inputs) ? state_.check(inputs) : std::nullopt;
}

nb::object Route::result_of(nb::handle outputs) const {
  Py_ssize_t next = 0;
  return result_.build(outputs, next);
}

nb::object Route::run(const nb::args& inputs) const {
  return result_of(run_.is_none() ? dispatcher_->call(inputs) : checked(PyObject_CallObject(run_.ptr(), inputs.ptr())));
}

nb::object Route::try_call(std::span<const nb::object> arguments) const {
  if (!std::ranges::all_of(ambient_,
                           [](const Probe& probe) { return is_same_constant(probe.function(), probe.expected); }))
    return {};
  if (lock_.is_none()) return call_if_guards_hold(arguments);
  const Holding held(lock_);
  return call_if_guards_hold(arguments);
}

nb::object Route::call_if_guards_hold(std::span<const nb::object> arguments) const {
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
  if (const int status = state_.traverse(visit, arg)) return status;
  for (const Tree& tree : parameters_) {
    if (const int status = tree.traverse(visit, arg)) return status;
  }
  return result_.traverse(visit, arg);
}

}  // namespace spotweld::python
