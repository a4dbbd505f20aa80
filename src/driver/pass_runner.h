// Runs the passes of one compilation: reports each, dumps and verifies its result, and names it if it fails.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "driver/compile.h"
#include "driver/dump.h"
#include "graph/text.h"
#include "graph/verify.h"
#include "support/parallel.h"

namespace spotweld {

class PassRunner {
 public:
  using GraphPass = std::function<Graph(const Graph&)>;

  explicit PassRunner(const Options& options) : options_(options), dump_(options.dump_folder) {}

  // Returns the graph, loops or plan that `pass` makes. That is dumped before it is verified, so that a broken one can
  // be read.
  template <class Pass>
  std::invoke_result_t<Pass> run(std::string_view name, const Pass& pass) {
    announce(std::string(name));
    return blaming(name, [&] {
      auto form = pass();
      if (dump_.enabled()) dump_.write(name, to_string(form));
      verify(form);
      return form;
    });
  }

  // Rewrites the graph with a pass that looks after regions itself.
  void rewrite(Graph& graph, std::string_view name, const GraphPass& pass);
  // Rewrites the graph, and each region as a graph of its own.
  void rewrite_regions(Graph& graph, std::string_view name, const GraphPass& pass);
  // Likewise for a pass that matches patterns, which expects no dead code and leaves some.
  void match_patterns(Graph& graph, std::string_view name, const GraphPass& pass);

  // Runs `work`, and names the pass in the error if an invariant breaks.
  template <class Work>
  static std::invoke_result_t<Work> blaming(std::string_view name, const Work& work) {
    try {
      return work();
    } catch (const std::exception&) {
      rethrow_blaming(name);
    }
  }

  Workers workers() const;  // For compiling kernels.
  Dump& dump() { return dump_; }

 private:
  [[noreturn]] static void rethrow_blaming(std::string_view name);
  void announce(const std::string& step) const;

  const Options& options_;
  Dump dump_;
};

}  // namespace spotweld
