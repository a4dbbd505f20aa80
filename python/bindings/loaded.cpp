#include "loaded.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "loaded_arguments.h"
#include "loaded_functions.h"
#include "loaded_results.h"
#include "weld/fork_gate.h"

namespace spotweld::python {
namespace {

// Whatever takes a session's lock runs in this, since the call that holds the lock may need the GIL.
template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release unlocked;
  return work();
}

nb::list run(weld::Session& session, size_t position, const nb::tuple& arguments, const Framework* framework,
             bool as_torch) {
  const weld::LoadedEntry& entry = session.module()->entries().at(position);
  entry.check_count(arguments.size());
  std::vector<Borrowed> borrowed(arguments.size());
  std::vector<DLTensor> tensors(arguments.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = entry.is_on_gpu(i) ? borrowed[i].read_on_gpu(arguments[i], *framework)
                                    : borrowed[i].read_argument(arguments[i], entry.argument(i), entry.may_write(i));
  }
  for (size_t i = 0; i < entry.saved().outputs.size() && !as_torch; ++i) {
    const auto lacks = [&](const weld::LoadedVariant& one) {
      return traits_of(one.output(i).dtype).numpy_letter.empty();
    };
    if (std::ranges::none_of(entry.variants(), lacks)) continue;
    fail(ErrorKind::Guard, "the result '{}' is bfloat16, which NumPy lacks.\nPass torch tensors.",
         entry.saved().outputs[i].name);
  }
  weld::Caller caller = caller_in(framework);
  caller.find_function = python_functions(as_torch);
  const weld::Results results = without_gil([&] { return session.run(entry, tensors, caller); });
  return to_objects(entry.saved(), results, arguments, framework, as_torch);
}

void open_file(SharedModule* self, const std::filesystem::path& path, bool mmap) {
  const weld::Loading how = mmap ? weld::Loading::Map : weld::Loading::Read;
  new (self) SharedModule{std::make_shared<weld::Module>(without_gil([&] { return weld::CheckedFile(path, how); }))};
}

SharedModule from_bytes(const nb::bytes& file) {
  const auto memory = std::make_shared<runtime::Mapping>(static_cast<int64_t>(file.size()));
  std::copy_n(static_cast<const std::byte*>(file.data()), file.size(), memory->data());
  return {
      std::make_shared<weld::Module>(weld::CheckedFile("a pickled program", {{memory->data(), file.size()}, memory}))};
}

nb::bytes to_bytes(weld::Bytes bytes) { return nb::bytes(bytes.data(), bytes.size()); }

template <class Accept>
nb::list arguments_where(const weld::LoadedEntry& entry, const Accept& accept) {
  nb::list positions;
  for (size_t i = 0; i < entry.saved().arguments.size(); ++i) {
    if (accept(i)) positions.append(i);
  }
  return positions;
}

bool may_return(const weld::LoadedEntry& entry, size_t argument) {
  for (const weld::LoadedVariant& variant : entry.variants()) {
    for (size_t i = 0; i < entry.saved().outputs.size(); ++i) {
      if (variant.argument_behind(i) == argument) return true;
    }
  }
  return false;
}

// Each has the fields of FlatEntry, in spotweld/_runtime/flat_calls.py.
nb::list entries_of(const SharedModule& self) {
  nb::list entries;
  for (const weld::LoadedEntry& entry : self.module->entries()) {
    const std::vector<weld::Argument>& arguments = entry.saved().arguments;
    std::vector<std::string> names(arguments.size());
    std::ranges::transform(arguments, names.begin(), &weld::Argument::name);
    const nb::object on_gpu = arguments_where(entry, [&](size_t i) { return entry.is_on_gpu(i); });
    const auto is_setting = [&](size_t i) {
      return arguments[i].default_bits && entry.argument(i).dtype == DType::F64;
    };
    entries.append(nb::make_tuple(entry.saved().name, entry.saved().convention, names,
                                  arguments_where(entry, [&](size_t i) { return entry.may_write(i); }),
                                  arguments_where(entry, [&](size_t i) { return may_return(entry, i); }),
                                  arguments_where(entry, is_setting), self.module->is_for_gpu() ? on_gpu : nb::none()));
  }
  return entries;
}

std::vector<std::vector<std::string>> state_names(const SharedModule& self) {
  std::vector<std::vector<std::string>> names;
  for (const weld::SavedTensor& tensor : self.module->contents().state) names.push_back(tensor.names);
  return names;
}

std::vector<std::string> attachment_names(const SharedModule& self) {
  std::vector<std::string> names;
  for (const weld::Attachment& attachment : self.module->contents().attachments) names.push_back(attachment.name);
  return names;
}

const weld::SavedTensor& saved_state(const weld::Session& session, size_t position) {
  return session.module()->contents().state.at(position);
}

nb::object get_state(const weld::Session& session, size_t position, bool as_torch) {
  const weld::SavedTensor& saved = saved_state(session, position);
  if (!as_torch && traits_of(saved.dtype).numpy_letter.empty()) {
    fail(ErrorKind::Guard, "the state '{}' is {}, which NumPy lacks.\nImport torch.", saved.name(),
         traits_of(saved.dtype).torch_name);
  }
  return to_object(without_gil([&] { return session.get(position); }), as_torch);
}

void set_state(weld::Session& session, const std::vector<std::pair<size_t, nb::object>>& values) {
  std::vector<Borrowed> borrowed(values.size());
  std::vector<std::pair<size_t, DLTensor>> tensors;
  for (const auto& [position, value] : values) {
    tensors.emplace_back(position, borrowed[tensors.size()].read_state(value, saved_state(session, position)));
  }
  without_gil([&] { session.set(tensors); });
}

nb::list changes_of(const weld::Session& session) {
  nb::list changes;
  for (const auto& [position, tensor] : without_gil([&] { return session.changes(); })) {
    changes.append(nb::make_tuple(position, nb::bytes(tensor.data, weld::bytes_to_allocate(tensor))));
  }
  return changes;
}

void restore(weld::Session& session, const std::vector<std::pair<size_t, nb::bytes>>& changes) {
  for (const auto& [position, bytes] : changes) {
    weld::SavedTensor saved = saved_state(session, position);
    saved.bytes = {static_cast<const std::byte*>(bytes.data()), bytes.size()};
    const weld::Tensor value = saved.tensor();
    if (weld::bytes_to_allocate(value) != std::ssize(saved.bytes)) {
      fail(ErrorKind::Value, "the pickled state '{}' has the wrong size", saved.name());
    }
    without_gil([&] { session.set(std::array{std::pair(position, weld::to_dlpack(value))}); });
  }
}

// The last hook to be registered runs first. These come with the extension, so that the package's own have taken their
// locks before calls are made to wait.
void register_fork_hooks() {
  const auto before = [] {
    const nb::gil_scoped_release unlocked;
    weld::before_fork();
  };
  nb::module_::import_("os").attr("register_at_fork")(
      nb::arg("before") = nb::cpp_function(before),
      nb::arg("after_in_parent") = nb::cpp_function([] { weld::after_fork_in_parent(); }),
      nb::arg("after_in_child") = nb::cpp_function([] { weld::after_fork_in_child(); }));
}

}  // namespace

weld::Caller caller_in(const Framework* framework) {
  const auto check_interrupt = [] {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  if (framework == nullptr) return {.check_interrupt = check_interrupt};
  const auto draw_seed = [framework] {
    const nb::gil_scoped_acquire locked;
    return nb::cast<int64_t>(framework->draw_seed());
  };
  weld::Caller caller{nb::cast<int>(framework->thread_count()), framework->openmp(), draw_seed, check_interrupt};
  if (framework->device < 0) return caller;
  caller.place = framework->gpu_place();
  caller.borrow = [framework](int64_t bytes) {
    const nb::gil_scoped_acquire locked;
    return framework->borrow(bytes);
  };
  return caller;
}

void bind_loaded(nb::module_& module) {
  register_fork_hooks();
  nb::class_<SharedModule>(module, "Module")
      .def("__init__", open_file)
      .def_static("from_bytes", from_bytes)
      .def("to_bytes", [](const SharedModule& self) { return to_bytes(self.module->file().bytes()); })
      .def_prop_ro("entries", entries_of)
      .def_prop_ro("state", state_names)
      .def_prop_ro("attachments", attachment_names)
      .def_prop_ro("functions",
                   [](const SharedModule& self) { return weld::function_names(self.module->contents().calls); })
      .def("attachment", [](const SharedModule& self, size_t position) {
        return to_bytes(self.module->contents().attachments.at(position).bytes);
      });
  nb::class_<weld::Session>(module, "Session")
      .def("__init__", [](weld::Session* self, const SharedModule& shared) { new (self) weld::Session(shared.module); })
      .def(
          "copy", [](const weld::Session& self) { return without_gil([&] { return new weld::Session(self); }); },
          nb::rv_policy::take_ownership)
      .def("run", run, nb::arg("entry"), nb::arg("arguments"), nb::arg("framework").none(), nb::arg("as_torch"))
      .def("reset", &weld::Session::reset, nb::call_guard<nb::gil_scoped_release>())
      .def("get", get_state)
      .def("set", set_state)
      .def("changes", changes_of)
      .def("restore", restore);
}

}  // namespace spotweld::python
