#include "loops/signature.h"

#include <algorithm>
#include <unordered_map>

#include "loops/analysis.h"

namespace spotweld::loops {
namespace {

constexpr size_t kNamedOps = 4;

void add_buffers(const Kernel& kernel, std::vector<int>& buffers) {
  for (const Instr& instr : kernel.body) {
    if (instr.buffer >= 0 && std::ranges::count(buffers, instr.buffer) == 0) buffers.push_back(instr.buffer);
  }
  for (const Kernel& stage : kernel.stages) add_buffers(stage, buffers);
}

void renumber(Kernel& kernel, const std::vector<int>& buffers) {
  for (Instr& instr : kernel.body) {
    if (instr.buffer >= 0) instr.buffer = static_cast<int>(std::ranges::find(buffers, instr.buffer) - buffers.begin());
  }
  for (Kernel& stage : kernel.stages) renumber(stage, buffers);
}

// Everything that a kernel's code depends on, with its buffers numbered by position.
std::string signature(Kernel kernel, const std::vector<Buffer>& buffers) {
  std::vector<int> used;
  add_buffers(kernel, used);
  const std::vector<Fault> faults = fault_table(kernel);
  std::string text;
  for (const int buffer : used) text += to_string(buffers[buffer].length) + " ";
  for (const Instr& instr : kernel.body) {
    if (const Fault* fault = fault_of(instr))
      text += fmt::format("!{}", std::ranges::find(faults, *fault) - faults.begin());
  }
  renumber(kernel, used);
  return text + to_string(kernel);
}

}  // namespace

std::vector<int> buffer_arguments(const Kernel& kernel) {
  std::vector<int> buffers;
  add_buffers(kernel, buffers);
  for (const int local : buffers_between_stages(kernel)) std::erase(buffers, local);
  return buffers;
}

std::vector<Fault> fault_table(const Kernel& kernel) {
  std::vector<Fault> faults;
  for (const Instr& instr : kernel.body) {
    const Fault* fault = fault_of(instr);
    if (fault != nullptr && std::ranges::count(faults, *fault) == 0) faults.push_back(*fault);
  }
  return faults;
}

std::string name_of(const Kernel& kernel) {
  if (!kernel.stages.empty()) {
    std::string name = to_string(kernel.extents[0]) + "_tiles";
    for (const Kernel& stage : kernel.stages) name += "__" + name_of(stage);
    return name;
  }
  std::vector<std::pair<int, std::string>> ops;
  const bool pads = std::ranges::any_of(kernel.body, [](const Instr& instr) { return instr.mask != kNoMask; });
  if (pads) ops.emplace_back(0, "pad");
  for (const Instr& instr : kernel.body) {
    if (pads && (instr.dtype == DType::Bool || instr.kind == ins::Kind(ins::Apply{Arith::Select}))) continue;
    if (instr.operands.empty() || instr.is<ins::Store>() || instr.is<ins::Result>()) continue;
    ops.emplace_back(
        instr.is<ins::Reduce>() || instr.is<ins::Attend>() || instr.is<ins::ByteProduct>() ? -1000 : -cost_of(instr),
        instr.is<ins::Indirect>() ? "index" : mnemonic(instr));
  }
  std::ranges::sort(ops);
  ops.erase(std::unique(ops.begin(), ops.end()), ops.end());
  ops.resize(std::min(ops.size(), kNamedOps));
  std::string name = kernel.scatters ? "scatter" : (ops.empty() ? "copy" : "");
  for (const auto& op : ops) name += (name.empty() ? "" : "_") + op.second;
  for (int var = 0; var < kernel.rank(); ++var) name += (var == 0 ? "_" : "x") + to_string(kernel.extents[var]);
  return name;
}

DistinctKernels find_distinct_kernels(const Program& program, const std::function<std::string(const Kernel&)>& traits) {
  DistinctKernels distinct;
  std::unordered_map<std::string, int> numbers;
  for (const Task& task : program.tasks) {
    const auto* kernel = std::get_if<Kernel>(&task);
    if (kernel == nullptr) continue;
    const std::string key = signature(*kernel, program.buffers) + (traits ? traits(*kernel) : "");
    const auto [entry, added] = numbers.emplace(key, distinct.kernels.size());
    if (added) distinct.kernels.push_back(kernel);
    distinct.uses.emplace_back(kernel, entry->second);
  }
  return distinct;
}

}  // namespace spotweld::loops
