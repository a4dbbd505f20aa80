#include "driver/cache.h"

#include <link.h>

#include <cstring>

#include "driver/backend.h"
#include "driver/reproducer.h"
#include "graph/text.h"
#include "plan/serialize.h"
#include "runtime/mapping.h"
#include "support/digest.h"

namespace spotweld {
namespace {

std::span<const std::byte> memory_of(const dl_phdr_info& module, const Elf64_Phdr& segment) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the dynamic linker gives addresses as numbers
  return {reinterpret_cast<const std::byte*>(module.dlpi_addr + segment.p_vaddr), segment.p_memsz};
}

std::string build_id_among(std::span<const std::byte> notes, int64_t alignment) {
  for (size_t at = 0; at + sizeof(Elf64_Nhdr) <= notes.size();) {
    Elf64_Nhdr note;
    std::memcpy(&note, &notes[at], sizeof(note));
    const int64_t content = runtime::round_up(static_cast<int64_t>(at + sizeof(note) + note.n_namesz), alignment);
    if (note.n_type == NT_GNU_BUILD_ID) return std::string(text_of(notes.subspan(content, note.n_descsz)));
    at = runtime::round_up(content + note.n_descsz, alignment);
  }
  return {};
}

// The linker's hash of the module that this code is in, LLVM included. A version number would not tell two builds of a
// working tree apart. Empty if the module has none.
std::string compiler_build() {
  std::string id;
  dl_iterate_phdr(
      [](dl_phdr_info* module, size_t, void* result) {
        const auto here = reinterpret_cast<uintptr_t>(&compiler_build) - module->dlpi_addr;
        bool is_ours = false;
        std::string found;
        for (const Elf64_Phdr& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
          is_ours |= segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
          if (segment.p_type == PT_NOTE)
            found += build_id_among(memory_of(*module, segment), segment.p_align == 8 ? 8 : 4);
        }
        if (is_ours) *static_cast<std::string*>(result) = found;
        return is_ours ? 1 : 0;
      },
      &id);
  return id;
}

}  // namespace

Compiled compile_cached(const Graph& graph, const Target& target, const Options& options,
                        const std::optional<DiskCache>& cache) {
  static const std::string build = compiler_build();
  // Taken apart, so that a new option does not compile until it is in the key or known to change no plan.
  const auto& [single_op_fusion, threads, dump_folder, dump_target, libraries, proceed, is_lowered] = options;
  if (!cache || build.empty() || !dump_folder.empty()) return {compile_or_leave_reproducer(graph, target, options)};

  const std::string key = fmt::format("plan\n{}\n{}\n{} {}\n{}", build, backend_for(target, options)->cache_key(),
                                      single_op_fusion, is_lowered, to_string(graph, false));
  if (const auto bytes = cache->load(key)) {
    try {
      return {deserialize(*bytes), true};
    } catch (const Error&) {  // It is beyond the format's limits, or sealed by someone else: compile it again.
    }
  }
  Plan plan = compile_or_leave_reproducer(graph, target, options);
  cache->store(key, serialize(plan));
  return {std::move(plan)};
}

}  // namespace spotweld
