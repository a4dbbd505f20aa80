// The pipeline, from a graph of PyTorch operators to a plan.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <variant>

#include "cpu/target.h"
#include "cuda/target.h"
#include "graph/graph.h"
#include "loops/program.h"
#include "plan/plan.h"
#include "support/library_function.h"

namespace spotweld {

using Target = std::variant<cpu::Target, cuda::Target>;

// For a name such as "avx2" or "sm_90", which this machine need not run. Any other is a Value error.
Target target_named(std::string_view name);
std::string name_of(const Target& target);

struct Options {
  bool single_op_fusion = true;       // False leaves a lone op between two eager regions to eager.
  int threads = 1;                    // For compiling distinct kernels side by side.
  std::filesystem::path dump_folder;  // If not empty, receives a new folder with every form after every pass.
  // The dump then has a second folder, with the forms and the CUDA source for this GPU, which need not be at hand.
  std::optional<cuda::Target> dump_target = std::nullopt;
  Libraries libraries = {true, true, true};  // Those that a GPU's plan may call.
  // Hears, on the caller's thread, of each step that is about to begin. False cancels the compilation.
  std::function<bool(const std::string& step)> proceed = {};
  bool is_lowered = false;  // The graph comes from `primitives_of`, so the passes that made it are skipped.
};

struct Cancelled : std::exception {};

// A broken invariant becomes an Internal error that names the pass and, where there is one, the user's line.
Plan compile(Graph graph, const Target& target, const Options& options);

// The pipeline up to the graph of primitives, which is the same for all CPUs.
Graph primitives_of(Graph graph, const Target& target, const Options& options);
Graph unquantized_primitives_of(Graph graph, const Target& target, const Options& options);

// The pipeline up to the fused kernels, which are those that the plan launches, in its order.
loops::Program fused_kernels(Graph graph, const Target& target, const Options& options);

}  // namespace spotweld
