#include "driver/compile.h"

#include "aten/lower.h"
#include "cpu/backend.h"
#include "driver/assemble.h"
#include "driver/dump.h"
#include "graph/regions.h"
#include "graph/text.h"
#include "graph/verify.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

// Runs `work`, and says in which pass an invariant broke.
template <class Work>
auto blaming(std::string_view pass, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Internal) throw;
    fail(ErrorKind::Internal, "the pass '{}' failed: {}", pass, error.what());
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    fail(ErrorKind::Internal, "the pass '{}' failed: {}", pass, error.what());
  }
}

}  // namespace

Plan compile(Graph graph, const cpu::Target& target, const Options& options) {
  Dump dump(options.dump_folder);
  // Every form is dumped and then verified, so that a broken one can be read.
  const auto pass = [&](std::string_view name, const auto& work) {
    return blaming(name, [&] {
      auto form = work();
      if (dump.enabled()) dump.write(name, to_string(form));
      verify(form);
      return form;
    });
  };

  graph = pass("capture", [&] { return eliminate_dead_code(graph); });
  graph = pass("partition", [&] { return partition(graph, options.single_op_fusion); });
  graph = pass("lower_aten", [&] { return aten::lower(graph); });
  graph = pass("fold_constants", [&] { return everywhere(graph, fold_constants); });
  graph = pass("find_updates", [&] { return everywhere(graph, find_updates); });
  graph = pass("find_attention",
               [&] { return eliminate_dead_code(everywhere(eliminate_dead_code(graph), find_attention)); });
  graph = pass("plan_contractions", [&] {
    return everywhere(graph, [&](const Graph& region) { return cpu::plan_contractions(region, target); });
  });
  graph = pass("hoist_invariants", [&] { return everywhere(graph, hoist_invariants); });
  graph = pass("common_subexpressions", [&] { return everywhere(graph, eliminate_common_subexpressions); });
  graph = pass("dead_code", [&] { return eliminate_dead_code(graph); });

  loops::Program program = pass("lower_to_loops", [&] { return loops::lower(graph); });
  program = pass("split_reductions", [&] { return split_reductions(std::move(program)); });
  program = pass("fuse", [&] { return fuse(std::move(program)); });

  cpu::Code code = blaming("emit", [&] { return cpu::emit(program, target, options.threads, dump.enabled()); });
  for (size_t k = 0; k < code.listings.size(); ++k) dump.write(fmt::format("kernel_{}", k), code.listings[k]);
  return pass("assemble", [&] { return assemble(program, std::move(code)); });
}

}  // namespace spotweld
