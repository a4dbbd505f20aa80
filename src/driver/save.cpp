#include "driver/save.h"

#include <fmt/format.h>

#include <set>

#include "driver/host_calls.h"
#include "driver/pack_weights.h"
#include "graph/devices.h"
#include "plan/features.h"
#include "plan/serialize.h"
#include "quantize/quantize.h"
#include "runtime/overlap.h"
#include "weld/entry.h"
#include "weld/file.h"
#include "weld/sections.h"

namespace spotweld {
namespace {

void refuse_pytorch(const Plan& plan) {
  std::set<std::string> names;
  for (const Step& any : plan.steps) {
    if (const auto* start = std::get_if<step::Start>(&any)) {
      fail(ErrorKind::Unsupported,
           "cannot save the program, because it has the collective {}, and a saved one has no process group",
           start->name);
    }
    const auto* call = std::get_if<step::Opaque>(&any);
    if (call != nullptr && (plan.architecture != 0 || !is_custom_operator(call->name))) names.insert(call->name);
  }
  if (names.empty()) return;
  fail(ErrorKind::Unsupported, "cannot save the program, because it leaves {} to eager, and a saved one has no PyTorch",
       fmt::join(names, ", "));
}

void refuse_object(const Type& type, const std::string& name) {
  if (type.form != Form::Object) return;
  fail(ErrorKind::Unsupported, "cannot save the program, because '{}' is no number or tensor that kernels can read",
       name);
}

bool has_bfloat16_products(const Graph& graph) {
  return std::ranges::any_of(graph.ops(), [&](const Op& op) {
    const bool multiplies = op.is<op::Matmul>() || op.is<op::Convolution>();
    return (multiplies && graph.type(op.operands[0]).dtype == DType::BF16) ||
           std::ranges::any_of(op.regions, has_bfloat16_products);
  });
}

// Products of bytes or of BF16 get more code for each feature that speeds them up, in the order in which x86 processors
// gained those. On Arm, bytes need the dot product.
std::vector<Target> targets_named(std::span<const std::string> names, std::span<const Graph> graphs) {
  const bool has_bytes = std::ranges::any_of(graphs, quantize::has_quantized_products);
  const bool has_bfloat16 = std::ranges::any_of(graphs, has_bfloat16_products);
  std::vector<Target> targets;
  for (const std::string& name : names) {
    Target target = target_named(name);
    // A saved program does not know PyTorch's settings of the day, so its kernels suit the strictest.
    if (auto* gpu = std::get_if<cuda::Target>(&target)) gpu->deterministic = true;
    if (auto* cpu = std::get_if<cpu::Target>(&target)) {
      const auto add = [&](bool& feature) {
        if (cpu->isa != Isa::Neon) targets.push_back(target);
        feature = true;
      };
      if (has_bytes) add(cpu->dot_product);
      if (has_bfloat16 && cpu->isa == Isa::Avx512) add(cpu->bfloat16);
      if ((has_bytes || has_bfloat16) && cpu->isa == Isa::Avx512) add(cpu->amx);
    }
    targets.push_back(target);
  }
  return targets;
}

std::vector<std::string> features_for(const Target& target) {
  const auto* cpu = std::get_if<cpu::Target>(&target);
  if (cpu == nullptr) return {};
  std::vector<std::string> features = features_of(cpu->isa);
  std::ranges::move(extra_features(*cpu), std::back_inserter(features));
  return features;
}

bool is_gpu(const std::string& target) { return target.starts_with("sm_"); }

void check_one_kind(std::span<const std::string> targets) {
  if (std::ranges::any_of(targets, is_gpu) && !std::ranges::all_of(targets, is_gpu)) {
    fail(ErrorKind::Value, "a file holds code for CPUs or for GPUs, but the targets are {}", fmt::join(targets, ", "));
  }
}

// In a file each tensor has memory of its own, so a write to one would not show in the other.
void refuse_shared_state(const weld::Contents& contents) {
  std::vector<runtime::MemoryUse> uses;
  for (size_t k = 0; k < contents.weights.size() + contents.state.size(); ++k) {
    const weld::Bytes bytes = contents.tensor(k).bytes;
    uses.push_back({bytes.data(), std::ssize(bytes), contents.position_in_state(k).has_value()});
  }
  const std::optional<runtime::OverlappingUses> shared = runtime::find_overlap(uses);
  if (!shared) return;
  fail(ErrorKind::Unsupported, "cannot save the program, because it writes '{}', which shares memory with '{}'",
       contents.tensor(shared->written).name(), contents.tensor(shared->other).name());
}

// Also finds out which outputs are numbers.
void check_signature(weld::Entry& entry, const SavedGraph& saved, bool is_first) {
  const Graph& graph = saved.graph;
  ensure(graph.inputs().size() == entry.arguments.size() + saved.tensors.size() &&
             graph.outputs().size() == entry.outputs.size(),
         "each input and output of a saved graph has a name");
  for (size_t i = 0; i < entry.arguments.size(); ++i) {
    refuse_object(graph.type(graph.inputs()[i].value), entry.arguments[i].name);
  }
  for (size_t i = 0; i < entry.outputs.size(); ++i) {
    const Type& type = graph.type(graph.outputs()[i]);
    weld::Output& output = entry.outputs[i];
    refuse_object(type, output.name);
    if (std::exchange(output.is_number, type.form == Form::Number) == output.is_number || is_first) continue;
    fail(ErrorKind::Unsupported,
         "cannot save the program, because '{}' is a number for some sizes and a tensor for others", output.name);
  }
}

// Calls `visit(entry, variant, number)` in the order of Code::plans.
template <class Visit>
void for_each_variant(weld::Contents& contents, const Visit& visit) {
  size_t number = 0;
  for (weld::Entry& entry : contents.entries) {
    for (weld::Variant& variant : entry.variants) visit(entry, variant, number++);
  }
}

// The graphs as each target's code is made from them.
struct Lowered {
  std::vector<Graph> graphs;
  std::vector<weld::Tensor> packed;  // The memory of the weights that were added.
};

Options for_lowered(Options options, const Target& target) {
  options.is_lowered = std::holds_alternative<cpu::Target>(target);
  return options;
}

// `target` stands for all of its kind.
Lowered lower_and_pack(weld::Contents& contents, std::vector<Graph> graphs, const Target& target,
                       const Options& options, const std::optional<DiskCache>& cache) {
  const bool for_gpu = std::holds_alternative<cuda::Target>(target);
  std::vector<SavedGraph> saved;
  for_each_variant(contents, [&](weld::Entry& entry, const weld::Variant& variant, size_t number) {
    Graph& graph = graphs.at(number);
    if (for_gpu == (device_of(graph) == Device{})) {
      graph = on_device(graph, {for_gpu ? Device::Kind::Cuda : Device::Kind::Cpu});
    }
    const SavedGraph whole{with_host_calls(graph, contents.calls), variant.tensors};
    check_signature(entry, whole, &variant == entry.variants.data());
    saved.push_back(with_used_tensors(with_changing_state(whole, contents)));
  });
  drop_unused_weights(contents, saved);
  refuse_shared_state(contents);
  Lowered lowered;
  if (!for_gpu) {
    for (SavedGraph& one : saved) one.graph = primitives_of(std::move(one.graph), target, options);
    lowered.packed = pack_weights(contents, saved, for_lowered(options, target), cache);
    drop_unused_weights(contents, saved);
  }
  for (weld::SavedTensor& tensor : contents.state) {
    if (weld::is_all_zero(tensor.bytes)) tensor.bytes = {};
  }
  for_each_variant(contents, [&](weld::Entry&, weld::Variant& variant, size_t number) {
    variant.tensors = saved[number].tensors;
    lowered.graphs.push_back(std::move(saved[number].graph));
  });
  return lowered;
}

// Returns the memory of the plans.
std::vector<std::vector<std::byte>> add_code(weld::Contents& contents, std::span<const Graph> graphs,
                                             std::span<const Target> targets, const Options& options,
                                             const std::optional<DiskCache>& cache) {
  std::vector<std::vector<std::byte>> plans;
  for (const Target& target : targets) {
    weld::Code& code = contents.code.emplace_back(weld::Code{name_of(target), features_for(target)});
    for (const Graph& graph : graphs) {
      Plan plan = compile_cached(graph, target, for_lowered(options, target), cache).plan;
      for (const int input : plan.inputs) plan.buffers[input].name.clear();  // The manifest has the names.
      refuse_pytorch(plan);
      code.plans.emplace_back(plans.emplace_back(serialize(plan)));
    }
  }
  try {
    weld::verify(contents);
    for (const weld::Code& code : contents.code) weld::load_entries(contents, code);
  } catch (const Error& error) {
    fail(ErrorKind::Unsupported, "cannot save the program, because it would not load: {}", error.what());
  }
  return plans;
}

// A language model has many plans, and only the first processors with AVX-512 lack VNNI. They can run AVX2's code.
std::vector<Target> targets_for_generation(std::span<const std::string> names, std::span<const Graph> graphs) {
  std::vector<Target> targets = targets_named(names, graphs);
  if (std::ranges::count(names, "avx2") == 0 || std::ranges::none_of(graphs, quantize::has_quantized_products)) {
    return targets;
  }
  std::erase_if(targets, [](const Target& target) {
    return std::get<cpu::Target>(target).isa == Isa::Avx512 && !std::get<cpu::Target>(target).dot_product;
  });
  return targets;
}

}  // namespace

void save(weld::Contents contents, std::vector<Graph> graphs, std::span<const std::string> targets,
          const Options& options, const std::optional<DiskCache>& cache, const std::filesystem::path& path) {
  check_one_kind(targets);
  const Lowered lowered = lower_and_pack(contents, std::move(graphs), target_named(targets[0]), options, cache);
  const auto plans = add_code(contents, lowered.graphs, targets_named(targets, lowered.graphs), options, cache);
  weld::write_file(contents, path);
}

CompiledModule compile_module(weld::Contents contents, std::vector<Graph> graphs, const cpu::Target& target,
                              const Options& options, const std::optional<DiskCache>& cache) {
  Lowered lowered = lower_and_pack(contents, std::move(graphs), target, options, cache);
  const auto plans = add_code(contents, lowered.graphs, std::array{Target(target)}, options, cache);
  return {std::make_shared<weld::Module>(weld::CheckedFile("the compiled model", weld::file_in_memory(contents))),
          std::move(lowered.graphs)};
}

void save(const CompiledModule& compiled, std::vector<weld::Attachment> attachments,
          std::span<const std::string> targets, const Options& options, const std::optional<DiskCache>& cache,
          const std::filesystem::path& path) {
  if (std::ranges::any_of(targets, is_gpu)) fail(ErrorKind::Unsupported, "generation runs only on CPUs");
  weld::Contents contents = compiled.module->contents();
  contents.code.clear();
  contents.attachments = std::move(attachments);
  const auto plans =
      add_code(contents, compiled.graphs, targets_for_generation(targets, compiled.graphs), options, cache);
  weld::write_file(contents, path);
}

}  // namespace spotweld
