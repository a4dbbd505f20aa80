#include "driver/compile.h"

#include "aten/lower.h"
#include "driver/assemble.h"
#include "driver/backend.h"
#include "driver/pass_runner.h"
#include "graph/collective.h"
#include "graph/devices.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

class Pipeline {
 public:
  Pipeline(const Target& target, const Options& options)
      : options_(options), backend_(backend_for(target, options)), passes_(options) {}

  Plan compile(Graph graph) {
    const loops::Program program = fused_kernels(std::move(graph));
    Code code = emit(program);
    return passes_.run("assemble", [&] { return assemble(program, std::move(code)); });
  }

  loops::Program fused_kernels(Graph graph) {
    optimize(graph);
    loops::Program program = backend_->lower_to_loops(graph, passes_);
    program = passes_.run("fuse", [&] { return fuse(std::move(program)); });
    return backend_->tile(std::move(program), passes_);
  }

  void dump_source(Graph graph) {
    const loops::Program program = fused_kernels(std::move(graph));
    const auto list = [&] { return backend_->list_kernels(program, passes_.workers()); };
    backend_->dump_listings(PassRunner::blaming("emit", list), passes_.dump());
  }

  void lower_to_primitives(Graph& graph) {
    lower_in_float(graph);
    backend_->quantize(graph, passes_);
  }

  void lower_in_float(Graph& graph) {
    passes_.rewrite(graph, "capture", eliminate_dead_code);
    passes_.rewrite(graph, "partition", [&](const Graph& g) { return partition(g, options_.single_op_fusion); });
    passes_.rewrite(graph, "lower_aten", [&](const Graph& g) { return aten::lower(g, backend_->libraries()); });
    passes_.rewrite_regions(graph, "fold_constants", fold_constants);
    passes_.rewrite(graph, "keep_faults", keep_faults);
  }

 private:
  void optimize(Graph& graph) {
    if (!options_.is_lowered) lower_to_primitives(graph);
    passes_.rewrite_regions(graph, "find_updates", find_updates);
    backend_->legalize(graph, passes_);
    passes_.rewrite_regions(graph, "hoist_invariants", hoist_invariants);
    passes_.rewrite_regions(graph, "common_subexpressions", eliminate_common_subexpressions);
    passes_.rewrite(graph, "dead_code", eliminate_dead_code);
    if (has_collectives(graph)) {
      passes_.rewrite(graph, "bucket_collectives", bucket_collectives);
      passes_.rewrite(graph, "overlap_collectives", overlap_collectives);
    }
  }

  Code emit(const loops::Program& program) {
    Dump& dump = passes_.dump();
    Code code = PassRunner::blaming("emit", [&] { return backend_->emit(program, passes_.workers(), dump.enabled()); });
    backend_->dump_listings(code.listings, dump);
    return code;
  }

  const Options& options_;
  std::unique_ptr<Backend> backend_;
  PassRunner passes_;
};

}  // namespace

Target target_named(std::string_view name) {
  return name.starts_with("sm_") ? Target(cuda::target_named(name)) : cpu::target_for(parse_isa(name));
}

std::string name_of(const Target& target) {
  if (const auto* cpu = std::get_if<cpu::Target>(&target)) return std::string(name_of(cpu->isa));
  return fmt::format("sm_{}", std::get<cuda::Target>(target).arch);
}

Plan compile(Graph graph, const Target& target, const Options& options) {
  if (options.dump_folder.empty() || !options.dump_target) return Pipeline(target, options).compile(std::move(graph));
  Plan plan = Pipeline(target, options).compile(graph);
  if (std::holds_alternative<cpu::Target>(target)) graph = on_device(graph, {Device::Kind::Cuda, 0});
  Pipeline(*options.dump_target, options).dump_source(std::move(graph));
  return plan;
}

Graph primitives_of(Graph graph, const Target& target, const Options& options) {
  Pipeline(target, options).lower_to_primitives(graph);
  return graph;
}

Graph unquantized_primitives_of(Graph graph, const Target& target, const Options& options) {
  Pipeline(target, options).lower_in_float(graph);
  return graph;
}

loops::Program fused_kernels(Graph graph, const Target& target, const Options& options) {
  return Pipeline(target, options).fused_kernels(std::move(graph));
}

}  // namespace spotweld
