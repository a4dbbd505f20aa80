#include "driver/pass_runner.h"

#include "graph/regions.h"
#include "passes/passes.h"

namespace spotweld {

void PassRunner::rewrite(Graph& graph, std::string_view name, const GraphPass& pass) {
  graph = run(name, [&] { return pass(graph); });
}

void PassRunner::rewrite_regions(Graph& graph, std::string_view name, const GraphPass& pass) {
  graph = run(name, [&] { return everywhere(graph, pass); });
}

void PassRunner::match_patterns(Graph& graph, std::string_view name, const GraphPass& pass) {
  graph = run(name, [&] { return eliminate_dead_code(everywhere(eliminate_dead_code(graph), pass)); });
}

Workers PassRunner::workers() const {
  return {options_.threads, [this](size_t k, size_t count) { announce(fmt::format("kernel {} of {}", k + 1, count)); }};
}

void PassRunner::rethrow_blaming(std::string_view name) {
  try {
    throw;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Internal) throw;
    fail(ErrorKind::Internal, "the pass '{}' failed: {}", name, error.what());
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const Cancelled&) {
    throw;
  } catch (const std::exception& error) {
    fail(ErrorKind::Internal, "the pass '{}' failed: {}", name, error.what());
  }
}

void PassRunner::announce(const std::string& step) const {
  if (options_.proceed && !options_.proceed(step)) throw Cancelled();
}

}  // namespace spotweld
