// Python reports every call and return to a profiler hook, and a hook in Python would take longer than the trace.
// This one passes on only the few events that can tell its handler something new.
#include "profile_hook.h"

#include <frameobject.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <utility>

namespace spotweld::python {
namespace {

namespace nb = nanobind;

// What the handler wants to hear of a function. spotweld/_core.pyi documents them.
enum Interest : uint8_t { kTracer = 1, kStandard = 2, kBuiltins = 4, kLocals = 8, kResults = 16, kForeign = 32 };

nb::handle handle_of(PyFrameObject* frame) { return reinterpret_cast<PyObject*>(frame); }
PyFrameObject* frame_of(nb::handle frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

nb::object caller_of(nb::handle frame) { return nb::steal(handle_of(PyFrame_GetBack(frame_of(frame)))); }

class ProfileHook {
 public:
  explicit ProfileHook(nb::object handler) : handler_(std::move(handler)) {}

  void set_interest(nb::handle frame, int interest) {
    const auto [code, variables] = function_of(frame);
    interests_[{code.ptr(), variables.ptr()}] = interest;
    kept_.append(code);
    kept_.append(variables);
  }

  void mute_builtin(nb::handle function) {
    if (!PyCFunction_Check(function.ptr())) return;
    const Builtin builtin = builtin_of(function);
    muted_.insert(builtin);
    for (PyObject* part : {std::get<0>(builtin), std::get<1>(builtin)})
      kept_.append(nb::handle(part != nullptr ? part : Py_None));
  }

  void skip(nb::handle frame) { skipped_ = nb::borrow(frame); }

  int64_t foreign_calls() const { return foreign_calls_; }

  void report(nb::handle frame, int what, nb::handle argument) {
    if (skipped_.is_valid()) {
      if (what != PyTrace_RETURN || !frame.is(skipped_)) return;
      skipped_.reset();
      handler_.attr("on_skipped_return")();
      return;
    }
    if (what == PyTrace_C_RETURN) return;
    const int interest = interest_in(frame);
    if (interest == 0 || interest == kStandard) {
      if (what == PyTrace_CALL && (interest == 0 || !is_called_by_tracer(frame))) handler_.attr("on_new_code")(frame);
      return;
    }
    if (what == PyTrace_RETURN && (interest & kForeign) != 0) ++foreign_calls_;
    if ((interest & kBuiltins) == 0) return;
    if (what == PyTrace_C_CALL && !is_muted(argument)) handler_.attr("on_builtin")(frame, argument);
    if ((interest & kLocals) != 0) handler_.attr("on_locals")(frame);
    if (what == PyTrace_RETURN && argument.is_valid()) {
      const nb::object caller = caller_of(frame);
      if (caller.is_valid() && (interest_in(caller) & kResults) != 0) handler_.attr("on_result")(argument);
    }
  }

  static int on_event(PyObject* self, PyFrameObject* frame, int what, PyObject* argument) noexcept {
    const nb::object kept = nb::borrow(self);
    try {
      nb::inst_ptr<ProfileHook>(kept)->report(handle_of(frame), what, argument);
      return 0;
    } catch (nb::python_error& error) {
      PyEval_SetProfile(nullptr, nullptr);  // As Python does for a hook of its own.
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return -1;
  }

 private:
  // Its module, its owner (or an instance's class), and its name.
  using Builtin = std::tuple<PyObject*, PyObject*, std::string>;

  static Builtin builtin_of(nb::handle function) {
    const auto* builtin = reinterpret_cast<const PyCFunctionObject*>(function.ptr());
    PyObject* owner = builtin->m_self;
    if (owner != nullptr && !PyType_Check(owner) && !PyModule_Check(owner)) owner = nb::handle(owner).type().ptr();
    return {builtin->m_module, owner, builtin->m_ml->ml_name};
  }

  bool is_muted(nb::handle function) const {
    return PyCFunction_Check(function.ptr()) && muted_.contains(builtin_of(function));
  }

  std::pair<nb::object, nb::object> function_of(nb::handle frame) const {
    return {nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame_of(frame)))), frame.attr(globals_name_)};
  }

  int interest_in(nb::handle frame) const {
    const auto [code, variables] = function_of(frame);
    const auto found = interests_.find({code.ptr(), variables.ptr()});
    return found == interests_.end() ? 0 : found->second;
  }

  bool is_called_by_tracer(nb::handle frame) const {
    for (nb::object caller = caller_of(frame); caller.is_valid(); caller = caller_of(caller)) {
      if (const int interest = interest_in(caller); (interest & kStandard) == 0) return interest == kTracer;
    }
    return false;
  }

  nb::object handler_;
  nb::object globals_name_ = nb::steal(PyUnicode_InternFromString("f_globals"));
  int64_t foreign_calls_ = 0;
  nb::object skipped_;
  nb::list kept_;  // What the keys point to, so that no other object takes its address.
  std::map<std::pair<PyObject*, PyObject*>, int> interests_;
  std::set<Builtin> muted_;
};

// As `sys.setprofile` calls it, if some code has put the hook aside and back that way.
void report_by_name(ProfileHook& hook, nb::handle frame, const nb::str& event, nb::handle argument) {
  static const std::map<std::string, int> kinds = {{"call", PyTrace_CALL},
                                                   {"return", PyTrace_RETURN},
                                                   {"c_call", PyTrace_C_CALL},
                                                   {"c_return", PyTrace_C_RETURN},
                                                   {"c_exception", PyTrace_C_EXCEPTION}};
  hook.report(frame, kinds.at(event.c_str()), argument);
}

nb::object unprofiled(nb::handle function, const nb::args& arguments) {
  const nb::object hook = nb::borrow(PyThreadState_Get()->c_profileobj);
  if (!hook.is_valid() || !nb::isinstance<ProfileHook>(hook)) return function(*arguments);
  PyEval_SetProfile(nullptr, nullptr);
  PyObject* result = PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  {
    const nb::error_scope raised;
    PyEval_SetProfile(ProfileHook::on_event, hook.ptr());
  }
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

void bind_profile_hook(nb::module_& module) {
  nb::enum_<Interest>(module, "Interest", nb::is_arithmetic())
      .value("tracer", kTracer)
      .value("standard", kStandard)
      .value("builtins", kBuiltins)
      .value("locals", kLocals)
      .value("results", kResults)
      .value("foreign", kForeign);
  nb::class_<ProfileHook>(module, "ProfileHook")
      .def(nb::init<nb::object>())
      .def("install",
           [](nb::pointer_and_handle<ProfileHook> self) { PyEval_SetProfile(ProfileHook::on_event, self.h.ptr()); })
      .def("set_interest", &ProfileHook::set_interest)
      .def("mute_builtin", &ProfileHook::mute_builtin)
      .def_prop_ro("foreign_calls", &ProfileHook::foreign_calls)
      .def("skip", &ProfileHook::skip)
      .def("__call__", report_by_name, nb::arg("frame"), nb::arg("event"), nb::arg("argument").none());
  module.def("unprofiled", unprofiled);
}

}  // namespace spotweld::python
