#include "saved.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <map>
#include <set>

#include "driver/narrow.h"
#include "driver/save.h"
#include "generator.h"
#include "loaded.h"
#include "options.h"
#include "runtime/gpu/api.h"
#include "runtime/mapping.h"
#include "support/atomic_file.h"
#include "support/memory.h"

namespace spotweld::python {
namespace {

namespace nb = nanobind;
namespace fs = std::filesystem;

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const FileError& error) {
    const nb::object name = nb::steal(PyUnicode_DecodeFSDefault(error.path().c_str()));
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, name.ptr());
  } catch (const gpu::OutOfMemory&) {
    throw;  // It becomes PyTorch's own error.
  } catch (const std::bad_alloc& error) {
    PyErr_Format(nb::object(nb::module_::import_("spotweld").attr("OutOfMemoryError")).ptr(), "%s", message_of(error));
  }
}

template <class T>
T field(nb::handle record, const char* name) {
  return nb::cast<T>(record.attr(name));
}

// Reads the records of spotweld/_runtime/contents.py. The caller keeps them alive.
class ContentsReader {
 public:
  weld::Contents contents{.producer = "spotweld " SPOTWELD_VERSION};
  std::vector<Graph> graphs;

  ContentsReader(const nb::iterable& entries, const nb::iterable& weights, const nb::iterable& state) {
    for (const nb::handle held : weights) add_tensor(held, false);
    for (const nb::handle held : state) add_tensor(held, true);
    for (const nb::handle entry : entries) add_entry(entry);
  }

 private:
  void add_tensor(nb::handle held, bool is_state) {
    weld::SavedTensor tensor{field<std::vector<std::string>>(held, "names"), field<DType>(held, "dtype"),
                             field<std::vector<int64_t>>(held, "shape"), field<std::vector<int64_t>>(held, "strides")};
    ensure(!tensor.names.empty() && tensor.shape.size() == tensor.strides.size(), "a tensor has a name and strides");
    for (const std::string& name : tensor.names) {
      if (positions_.emplace(name, contents.weights.size() + contents.state.size()).second) continue;
      fail(ErrorKind::Value, "cannot save the program, because two of its tensors are named '{}'", name);
    }
    const int64_t bytes = weld::bytes_to_allocate(tensor.tensor());
    const auto* data = std::bit_cast<const std::byte*>(field<uintptr_t>(held, "address"));
    if (data == nullptr && !is_state) data = zeros_.emplace_back(bytes).data();
    if (data != nullptr) tensor.bytes = {data, static_cast<size_t>(bytes)};
    (is_state ? contents.state : contents.weights).push_back(std::move(tensor));
  }

  void add_entry(nb::handle record) {
    weld::Entry& entry = contents.entries.emplace_back(weld::Entry{
        .name = field<std::string>(record, "name"), .convention = field<std::string>(record, "convention")});
    for (const nb::handle variant : record.attr("variants")) {
      graphs.push_back(field<const Graph&>(variant, "graph"));
      std::vector<uint32_t>& tensors = entry.variants.emplace_back().tensors;
      for (const auto& name : field<std::vector<std::string>>(variant, "tensors"))
        tensors.push_back(positions_.at(name));
    }
    ensure(!entry.variants.empty(), "an entry has a variant");
    for (const nb::handle argument : record.attr("arguments")) {
      const Graph& graph = graphs.back();
      entry.arguments.push_back(
          read_argument(argument, graph.type(graph.inputs().at(entry.arguments.size()).value).dtype));
    }
    for (const std::string& name : field<std::vector<std::string>>(record, "outputs")) entry.outputs.push_back({name});
  }

  static weld::Argument read_argument(nb::handle record, DType dtype) {
    weld::Argument argument{field<std::string>(record, "name"), field<std::optional<double>>(record, "fixed"),
                            field<bool>(record, "is_addressed"),
                            field<std::optional<int64_t>>(record, "storage_offset")};
    argument.excluded = field<std::vector<double>>(record, "excluded");
    if (const nb::object value = record.attr("default"); !value.is_none()) {
      const Scalar number = is_float(dtype) ? Scalar::of_float(dtype, static_cast<double>(nb::float_(value)))
                                            : Scalar::of_int(dtype, nb::cast<int64_t>(nb::int_(value)));
      argument.default_bits = number.bits();
    }
    return argument;
  }

  std::map<std::string, uint32_t> positions_;
  std::vector<runtime::Mapping> zeros_;
};

// It holds their bytes, since another thread may change the mapping meanwhile.
struct Attachments {
  explicit Attachments(nb::handle mapping) {
    for (const nb::handle item : mapping.attr("items")()) {
      const nb::bytes& bytes = kept.emplace_back(nb::cast<nb::bytes>(item[1]));
      list.push_back({nb::cast<std::string>(item[0]), {static_cast<const std::byte*>(bytes.data()), bytes.size()}});
    }
  }

  std::vector<nb::bytes> kept;
  std::vector<weld::Attachment> list;
};

// By default, those of this machine's kind of CPU.
std::vector<std::string> distinct_targets(const std::optional<std::vector<std::string>>& targets) {
  std::set<std::string> names;
  if (targets) {
    names = {targets->begin(), targets->end()};
  } else {
    for (const Isa isa : kIsas) {
      if (is_for_this_architecture(isa)) names.emplace(name_of(isa));
    }
  }
  return {names.begin(), names.end()};
}

void save_module(const nb::iterable& entries, const nb::iterable& weights, const nb::iterable& state,
                 nb::handle attachments, const fs::path& path, const std::optional<std::vector<std::string>>& targets,
                 nb::handle settings) {
  ContentsReader reader(entries, weights, state);
  const Attachments attached(attachments);
  reader.contents.attachments = attached.list;
  const Options options = options_of(settings);
  const auto cache = cache_of(settings);
  const nb::gil_scoped_release unlocked;
  save(std::move(reader.contents), std::move(reader.graphs), distinct_targets(targets), options, cache, path);
}

CompiledModule compile_in_memory(const nb::iterable& entries, const nb::iterable& weights, const nb::iterable& state,
                                 nb::handle attachments, const std::string& isa, nb::handle settings) {
  ContentsReader reader(entries, weights, state);
  const Attachments attached(attachments);
  reader.contents.attachments = attached.list;
  const Options options = options_of(settings);
  const auto cache = cache_of(settings);
  const nb::gil_scoped_release unlocked;
  return compile_module(std::move(reader.contents), std::move(reader.graphs), cpu::host_target(isa), options, cache);
}

void save_compiled(const CompiledModule& compiled, nb::handle attachments, const fs::path& path,
                   const std::optional<std::vector<std::string>>& targets, nb::handle settings) {
  const Attachments attached(attachments);
  const Options options = options_of(settings);
  const auto cache = cache_of(settings);
  const nb::gil_scoped_release unlocked;
  save(compiled, attached.list, distinct_targets(targets), options, cache, path);
}

using Narrowings = std::vector<std::tuple<size_t, size_t, int64_t, int64_t, int64_t>>;

std::optional<Graph> narrow_sizes(const Graph& graph, const Narrowings& given) {
  std::vector<Narrowing> narrowings;
  for (const auto& [input, dim, lo, hi, example] : given) narrowings.push_back({input, dim, {lo, hi}, example});
  return narrowed(graph, narrowings);
}

void write_file(const fs::path& path, const nb::bytes& contents) {
  const std::span bytes(static_cast<const std::byte*>(contents.data()), contents.size());
  const nb::gil_scoped_release unlocked;
  write_whole(path, bytes);
}

}  // namespace

void bind_saved(nb::module_& module) {
  nb::register_exception_translator(translate);
  module.def("save_module", save_module, nb::arg("entries"), nb::arg("weights"), nb::arg("state"),
             nb::arg("attachments"), nb::arg("path"), nb::arg("targets").none(), nb::arg("settings"));
  module.def("write_file", write_file);
  module.def("narrowed", narrow_sizes);
  bind_loaded(module);
  bind_generator(module);
  nb::class_<CompiledModule>(module, "CompiledModule")
      .def_static("compile", compile_in_memory)
      .def_prop_ro("module", [](const CompiledModule& self) { return SharedModule{self.module}; })
      .def("save", save_compiled, nb::arg("attachments"), nb::arg("path"), nb::arg("targets").none(),
           nb::arg("settings"));
}

}  // namespace spotweld::python
