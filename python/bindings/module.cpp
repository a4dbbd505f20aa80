// The extension spotweld._core. Its interface is documented in spotweld/_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "callable.h"
#include "compiler.h"
#include "diagnosis.h"
#include "dispatcher.h"
#include "driver/compile.h"
#include "editor.h"
#include "gpu.h"
#include "profile_hook.h"
#include "quantization.h"
#include "runtime/overlap.h"
#include "saved.h"
#include "tree.h"

namespace spotweld::python {
namespace {

// A saved program must not import PyTorch for it.
nb::object linalg_error() {
  const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  return torch.is_none() ? nb::borrow(PyExc_RuntimeError) : nb::object(torch.attr("linalg").attr("LinAlgError"));
}

nb::object exception_class(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::Index: return nb::borrow(PyExc_IndexError);
    case ErrorKind::Value: return nb::borrow(PyExc_ValueError);
    case ErrorKind::Runtime: return nb::borrow(PyExc_RuntimeError);
    case ErrorKind::Unsupported: return nb::module_::import_("spotweld").attr("UnsupportedError");
    case ErrorKind::Guard: return nb::module_::import_("spotweld").attr("GuardError");
    case ErrorKind::LinAlg: return linalg_error();
    case ErrorKind::Internal: break;
  }
  return nb::module_::import_("spotweld").attr("InternalError");
}

void set_error(ErrorKind kind, const std::exception& error) {
  PyErr_Format(exception_class(kind).ptr(), "%s", error.what());  // It replaces bytes that are not UTF-8.
}

// Left to nanobind, a bug that meets a checked access would pass for the user's IndexError.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(error.kind(), error);
  } catch (const Cancelled&) {  // The callback that cancelled has left its exception set.
  } catch (const Overlap& overlap) {
    PyErr_SetObject(nb::object(nb::module_::import_("spotweld._core").attr("Overlap")).ptr(),
                    nb::make_tuple(overlap.what(), overlap.written, overlap.other).ptr());
  } catch (const std::logic_error& error) {
    set_error(ErrorKind::Internal, error);
  } catch (const std::bad_variant_access& error) {
    set_error(ErrorKind::Internal, error);
  } catch (const std::bad_optional_access& error) {
    set_error(ErrorKind::Internal, error);
  }
}

std::vector<std::string> kernel_names(const Plan& plan, const std::vector<step::Launch>& launches) {
  std::vector<std::string> names;
  names.reserve(launches.size());
  for (const step::Launch& launch : launches) names.push_back(plan.kernels[launch.kernel].name);
  return names;
}

std::vector<int64_t> opaque_ids(const Program& program) {
  std::vector<int64_t> ids;
  for (const Step& any : program.executable.plan().steps) {
    if (const auto* call = std::get_if<step::Opaque>(&any)) ids.push_back(call->id);
  }
  return ids;
}

std::vector<std::vector<int>> buckets(const Program& program) {
  std::vector<std::vector<int>> members;
  for (const Step& any : program.executable.plan().steps) {
    if (const auto* start = std::get_if<step::Start>(&any)) members.push_back(start->members);
  }
  return members;
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program", nb::is_weak_referenceable())
      .def_ro("runs", &Program::runs)
      .def_ro("prepares", &Program::prepares)
      .def_rw("profiling", &Program::profiling)
      .def_rw("simulated_threads", &Program::simulated_threads)
      .def("take_profiles", [](Program& self) { return std::exchange(self.profiles, {}); })
      .def_prop_ro("target", [](const Program& self) { return name_of(self.target); })
      .def_prop_ro("text", [](const Program& self) { return to_string(self.executable.plan()); })
      .def_prop_ro("launches",
                   [](const Program& self) { return kernel_names(self.executable.plan(), self.executable.launches()); })
      .def_prop_ro(
          "prepare_launches",
          [](const Program& self) { return kernel_names(self.executable.plan(), self.executable.plan().prepare); })
      .def_prop_ro("kernel_count", [](const Program& self) { return self.executable.plan().kernels.size(); })
      .def_prop_ro("arena_bytes", [](const Program& self) { return estimate(self.executable.plan().arena_bytes); })
      .def_prop_ro("prepared_bytes", [](const Program& self) { return self.executable.plan().prepared_bytes.value(); })
      .def_prop_ro("opaque_ids", opaque_ids)
      .def_prop_ro("buckets", buckets)
      .def_prop_ro("prepare_recipe", [](const Program& self) {
        const std::string recipe = self.executable.prepare_recipe();
        return nb::bytes(recipe.data(), recipe.size());
      });
}

nb::ndarray<nb::pytorch, uint8_t> guarded_bytes(size_t bytes, runtime::GuardPages guard) {
  auto memory = std::make_unique<runtime::Mapping>(static_cast<int64_t>(bytes), guard);
  const nb::capsule owner(memory.get(), [](void* mapping) noexcept { delete static_cast<runtime::Mapping*>(mapping); });
  return {memory.release()->data(), {bytes}, owner};
}

// Each use is an address, a number of bytes, and whether they are written.
std::optional<std::pair<size_t, size_t>> find_overlap(const std::vector<std::tuple<uintptr_t, int64_t, bool>>& given) {
  std::vector<runtime::MemoryUse> uses;
  uses.reserve(given.size());
  for (const auto& [address, bytes, is_written] : given)
    uses.push_back({std::bit_cast<const std::byte*>(address), bytes, is_written});
  const std::optional<runtime::OverlappingUses> found = runtime::find_overlap(uses);
  return found ? std::optional(std::pair(found->written, found->other)) : std::nullopt;
}

void bind_runtime(nb::module_& module) {
  nb::enum_<runtime::GuardPages>(module, "GuardPages")
      .value("none", runtime::GuardPages::None)
      .value("after", runtime::GuardPages::After)
      .value("before", runtime::GuardPages::Before);
  nb::enum_<Trait>(module, "Trait", nb::is_arithmetic())
      .value("layout", kLayout)
      .value("by_value", kValue)
      .value("by_offset", kOffset)
      .value("identified", kIdentify)
      .value("written", kWritten)
      .value("size", kSize);
  module.attr("Overlap") = checked(PyErr_NewException("spotweld._core.Overlap", PyExc_RuntimeError, nullptr));
  module.def("guarded_bytes", guarded_bytes);
  module.def("find_overlap", find_overlap);
  nb::class_<Framework>(module, "Framework")
      .def(nb::init<nb::handle>())
      .def("release_idle_workspaces", [](Framework& self) { self.workspaces.release_idle(); });
  nb::class_<PreparedSets>(module, "PreparedSets", nb::is_weak_referenceable())
      .def(nb::init<>())
      .def("forget", &PreparedSets::forget)
      .def_prop_ro("bytes", &PreparedSets::bytes);
  nb::class_<Variant>(module, "Variant")
      .def(nb::init<std::shared_ptr<Framework>, std::shared_ptr<Program>, std::shared_ptr<PreparedSets>,
                    const nb::list&, nb::dict, nb::object, nb::object, nb::object, bool>(),
           nb::arg("framework"), nb::arg("program"), nb::arg("prepared"), nb::arg("constants"), nb::arg("calls"),
           nb::arg("finish").none(), nb::arg("communicator").none(), nb::arg("watch"), nb::arg("always_watched"))
      .def("stop_watching", &Variant::stop_watching)
      .def("__call__", &Variant::call);
  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<std::shared_ptr<Framework>, nb::object, std::vector<uint8_t>, size_t>())
      .def("call_consuming", &Dispatcher::call_consuming)
      .def("admit", &Dispatcher::admit)
      .def("__call__", &Dispatcher::call);
}

}  // namespace
}  // namespace spotweld::python

NB_MODULE(_core, module) {
  namespace python = spotweld::python;
  nanobind::set_leak_warnings(false);  // Dynamo keeps compiled graphs until the process ends.
  nanobind::register_exception_translator(python::translate);
  python::bind_program(module);
  python::bind_runtime(module);
  python::bind_compiler(module);
  python::bind_gpu(module);
  python::bind_saved(module);
  python::bind_callable(module);
  python::bind_editor(module);
  python::bind_diagnosis(module);
  python::bind_quantization(module);
  python::bind_profile_hook(module);
}
