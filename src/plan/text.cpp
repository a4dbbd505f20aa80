#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "plan/builtin_call.h"
#include "plan/gpu.h"
#include "plan/plan.h"
#include "support/overloaded.h"

namespace spotweld {
namespace {

// Names come from users, so they are quoted and stay on one line.
std::string in_quotes(const std::string& name) { return fmt::format("{:?}", name); }

std::string buffer_list(const std::vector<int>& buffers) {
  std::string text;
  for (const int buffer : buffers) text += fmt::format("{}b{}", text.empty() ? "" : ", ", buffer);
  return "(" + text + ")";
}

std::string describe(const Buffer& buffer) {
  const std::string type = fmt::format("{}{}", name_of(buffer.dtype), to_string(buffer.shape));
  switch (buffer.storage) {
    case Storage::Tensor:
      return fmt::format("{}tensor {} strides {}", buffer.on_host ? "host " : "", type, to_string(buffer.strides));
    case Storage::Number:
      return fmt::format("number {}{}", name_of(buffer.dtype), buffer.value ? " = " + to_string(*buffer.value) : "");
    case Storage::Sizes: return "sizes";
    case Storage::Object: return "object";
    case Storage::Seed: return "seed";
    case Storage::Arena: return fmt::format("arena {} at {}", type, to_string(buffer.offset));
    case Storage::Prepared: return fmt::format("prepared {} at {}", type, to_string(buffer.offset));
  }
  broken_invariant("a buffer has an unknown storage");
}

std::string describe(const CompiledKernel& kernel) {
  if (kernel.gpu) return fmt::format("{} {}", in_quotes(kernel.name), to_string(*kernel.gpu));
  if (const auto& call = kernel.builtin) {
    return fmt::format("{} builtin {} ({})", in_quotes(kernel.name), call->options, gpu::to_string(call->operands));
  }
  const std::string grain = kernel.grain == 1 ? "" : " in grains of " + to_string(kernel.grain);
  return fmt::format("{} tasks {}{}, cycles {}, scratch {}, code {}", in_quotes(kernel.name), to_string(kernel.tasks),
                     grain, to_string(kernel.cycles), to_string(kernel.scratch_bytes), kernel.code.bytes.size());
}

std::string describe(const step::Launch& launch) {
  std::string text = fmt::format("launch k{}{}", launch.kernel, buffer_list(launch.buffers));
  for (const Fault& fault : launch.faults) text += " fault " + in_quotes(fault.message);
  return text;
}

std::string describe(const Guard& guard) {
  return fmt::format("require {} >= 0 fault {}", to_string(guard.margin), in_quotes(guard.fault.message));
}

std::string describe(const Step& any) {
  return std::visit(
      Overloaded{
          [](const step::Launch& launch) { return describe(launch); },
          [](const step::Allocate& allocate) { return fmt::format("allocate b{}", allocate.buffer); },
          [](const step::Alias& alias) {
            return fmt::format("alias b{} of b{} at {}", alias.buffer, alias.base, to_string(alias.byte_offset));
          },
          [](const step::Opaque& call) {
            return fmt::format("opaque {} {}{} -> {}", call.id, in_quotes(call.name), buffer_list(call.operands),
                               buffer_list(call.results));
          },
          [](const step::Release& release) { return fmt::format("release b{}", release.buffer); },
          [](const step::ReadSize& read) { return fmt::format("read s{} from b{}", read.size, read.buffer); },
          [](const step::Require& guard) { return describe(guard); },
          [](const step::Start& start) {
            return fmt::format("start {} [{}] b{} -> b{}", in_quotes(start.name), fmt::join(start.members, ", "),
                               start.source, start.target);
          },
          [](const step::Wait& wait) { return fmt::format("wait b{}", wait.target); },
          [](const step::Jump& jump) {
            const std::string by = jump.selector < 0 ? "" : fmt::format(" by b{}", jump.selector);
            return fmt::format("jump{} to {}", by, fmt::join(jump.targets, ", "));
          },
      },
      any);
}

}  // namespace

std::string to_string(const Plan& plan) {
  std::string text = fmt::format("plan {} -> {}", buffer_list(plan.inputs), buffer_list(plan.outputs));
  if (!plan.written.empty()) text += " writes " + buffer_list(plan.written);
  if (plan.architecture != 0) text += fmt::format(" on sm_{}", plan.architecture);
  text += "\n";
  for (const Var& size : plan.sizes) text += fmt::format("  s{} in [{}, {}]\n", size.id, size.range.lo, size.range.hi);
  for (const Guard& guard : plan.guards) text += fmt::format("  {}\n", describe(guard));
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    const Buffer& buffer = plan.buffers[i];
    text += fmt::format("  b{}: {}{}\n", i, describe(buffer), buffer.name.empty() ? "" : " " + in_quotes(buffer.name));
  }
  for (size_t i = 0; i < plan.kernels.size(); ++i) text += fmt::format("  k{}: {}\n", i, describe(plan.kernels[i]));
  if (!plan.prepare.empty()) {
    text += fmt::format("prepare {} bytes, arena {}\n", to_string(plan.prepared_bytes),
                        to_string(plan.prepare_arena_bytes));
    for (const step::Launch& launch : plan.prepare) text += fmt::format("  {}\n", describe(launch));
  }
  text += fmt::format("steps, arena {}\n", to_string(plan.arena_bytes));
  std::set<size_t> labels;
  for (const Step& any : plan.steps) {
    if (const auto* jump = std::get_if<step::Jump>(&any)) labels.insert(jump->targets.begin(), jump->targets.end());
  }
  for (size_t i = 0; i <= plan.steps.size(); ++i) {
    if (labels.contains(i)) text += fmt::format("{}:\n", i);
    if (i < plan.steps.size()) text += fmt::format("  {}\n", describe(plan.steps[i]));
  }
  return text;
}

}  // namespace spotweld
