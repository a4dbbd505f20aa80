#include "driver/backend.h"

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "cuda/nvrtc.h"
#include "driver/pass_runner.h"
#include "passes/passes.h"
#include "quantize/integers.h"
#include "quantize/quantize.h"
#include "support/overloaded.h"

namespace spotweld {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const cpu::Target& target) : target_(target) {}

  Libraries libraries() const override { return {}; }

  void quantize(Graph& graph, PassRunner& passes) const override {
    if (!quantize::is_requested(graph) && !quantize::may_multiply_bytes(graph)) return;
    passes.rewrite(graph, "quantize", quantize::quantize_weights);
  }

  void legalize(Graph& graph, PassRunner& passes) const override {
    passes.match_patterns(graph, "find_attention", find_attention);
    passes.rewrite_regions(graph, "plan_contractions",
                           [&](const Graph& region) { return cpu::plan_contractions(region, target_); });
  }

  loops::Program lower_to_loops(const Graph& graph, PassRunner& passes) const override {
    loops::Program program = passes.run("lower_to_loops", [&] { return loops::lower(graph, /*launch_work=*/0); });
    return passes.run("split_reductions", [&] { return split_reductions(std::move(program)); });
  }

  loops::Program tile(loops::Program program, PassRunner& passes) const override {
    program = passes.run("tile_across_kernels", [&] { return cpu::tile_across_kernels(std::move(program), target_); });
    return passes.run("join_short_sides", [&] { return cpu::join_short_sides(std::move(program), target_); });
  }

  Code emit(const loops::Program& program, const Workers& workers, bool with_listings) const override {
    return cpu::emit(program, target_, workers, with_listings);
  }

  std::vector<std::string> list_kernels(const loops::Program& program, const Workers& workers) const override {
    return emit(program, workers, true).listings;
  }

  void dump_listings(const std::vector<std::string>& listings, Dump& dump) const override {
    for (size_t k = 0; k < listings.size(); ++k) dump.write(fmt::format("kernel_{}", k), listings[k]);
  }

  std::string describe_schedule(const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers) const override {
    return cpu::describe_schedule(kernel, buffers, target_);
  }

  std::string cache_key() const override { return to_string(target_); }

 private:
  cpu::Target target_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const cuda::Target& target, const Libraries& libraries) : target_(target), libraries_(libraries) {}

  Libraries libraries() const override { return libraries_; }

  void quantize(Graph& graph, PassRunner& /*passes*/) const override {
    if (quantize::is_requested(graph)) fail(ErrorKind::Unsupported, "quantize= works only on the CPU");
  }

  void legalize(Graph& graph, PassRunner& passes) const override {
    if (libraries_.matmul) passes.match_patterns(graph, "use_cublas", use_cublas);
    passes.rewrite_regions(graph, "expand_contractions", cuda::expand_contractions);
    passes.rewrite_regions(graph, "split_rows", [&](const Graph& region) { return cuda::split_rows(region, target_); });
  }

  loops::Program lower_to_loops(const Graph& graph, PassRunner& passes) const override {
    return passes.run("lower_to_loops", [&] { return loops::lower(graph, target_.launch_work()); });
  }

  loops::Program tile(loops::Program program, PassRunner& /*passes*/) const override { return program; }

  Code emit(const loops::Program& program, const Workers& workers, bool with_listings) const override {
    return cuda::emit(program, target_, workers, with_listings);
  }

  std::vector<std::string> list_kernels(const loops::Program& program, const Workers& workers) const override {
    return cuda::list_kernels(program, target_, workers);
  }

  void dump_listings(const std::vector<std::string>& listings, Dump& dump) const override {
    if (!listings.empty()) dump.write_unnumbered(cuda::kHeaderName, cuda::header_text());
    for (size_t k = 0; k < listings.size(); ++k) dump.write(fmt::format("kernel_{}", k), listings[k], "cu");
  }

  std::string describe_schedule(const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers) const override {
    return cuda::describe_schedule(kernel, buffers, target_);
  }

  std::string cache_key() const override {
    const auto& [matmul, convolution, attention] = libraries_;
    return fmt::format("{}, NVRTC {}, libraries {} {} {}", to_string(target_), cuda::nvrtc_version(), matmul,
                       convolution, attention);
  }

 private:
  cuda::Target target_;
  Libraries libraries_;
};

}  // namespace

std::unique_ptr<Backend> backend_for(const Target& target, const Options& options) {
  using Made = std::unique_ptr<Backend>;
  const Overloaded make{
      [](const cpu::Target& cpu) -> Made { return std::make_unique<CpuBackend>(cpu); },
      [&](const cuda::Target& gpu) -> Made { return std::make_unique<CudaBackend>(gpu, options.libraries); },
  };
  return std::visit(make, target);
}

}  // namespace spotweld
