// The steps of the pipeline that differ between a CPU and a GPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "driver/compile.h"
#include "plan/code.h"
#include "support/parallel.h"

namespace spotweld {

class Dump;
class PassRunner;

class Backend {
 public:
  virtual ~Backend() = default;

  // The libraries that a plan may call.
  virtual Libraries libraries() const = 0;
  // Rewrites the products that it can do in 8 or 4 bits.
  virtual void quantize(Graph& graph, PassRunner& passes) const = 0;
  // Rewrites contractions, attention and long rows as ops that this back end has kernels for.
  virtual void legalize(Graph& graph, PassRunner& passes) const = 0;
  // Returns the loops, ready for fusion.
  virtual loops::Program lower_to_loops(const Graph& graph, PassRunner& passes) const = 0;
  // Changes the fused kernels to suit the caches.
  virtual loops::Program tile(loops::Program program, PassRunner& passes) const = 0;
  virtual Code emit(const loops::Program& program, const Workers& workers, bool with_listings) const = 0;

  // The kernels' listings alone, which a machine may be able to make even if it cannot compile them.
  virtual std::vector<std::string> list_kernels(const loops::Program& program, const Workers& workers) const = 0;
  virtual void dump_listings(const std::vector<std::string>& listings, Dump& dump) const = 0;
  virtual std::string describe_schedule(const loops::Kernel& kernel,
                                        const std::vector<loops::Buffer>& buffers) const = 0;
  // All that its code depends on, besides the graph and the compiler's own build.
  virtual std::string cache_key() const = 0;
};

std::unique_ptr<Backend> backend_for(const Target& target, const Options& options);

}  // namespace spotweld
