// Compiles graphs for each target, and writes them with their weights as a .weld file.
#pragma once

#include <span>

#include "driver/cache.h"
#include "weld/module.h"

namespace spotweld {

// `graphs` has one for each variant of each entry, in order. `contents` has all but the code and which outputs are
// numbers. Operators that are left to eager are an Unsupported error that names them. The targets are all CPUs, such as
// "avx2", or all GPUs, such as "sm_90", whichever the graphs were captured on.
void save(weld::Contents contents, std::vector<Graph> graphs, std::span<const std::string> targets,
          const Options& options, const std::optional<DiskCache>& cache, const std::filesystem::path& path);

// A module that was never a file.
struct CompiledModule {
  std::shared_ptr<weld::Module> module;
  std::vector<Graph> graphs;  // Of primitives, which read the module's packed weights.
};
// As `save`, for one CPU.
CompiledModule compile_module(weld::Contents contents, std::vector<Graph> graphs, const cpu::Target& target,
                              const Options& options, const std::optional<DiskCache>& cache);
// With code for CPUs of those names, and with these attachments in place of its own. No weight is packed again.
void save(const CompiledModule& compiled, std::vector<weld::Attachment> attachments,
          std::span<const std::string> targets, const Options& options, const std::optional<DiskCache>& cache,
          const std::filesystem::path& path);

}  // namespace spotweld
