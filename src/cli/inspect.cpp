#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "cli/commands.h"
#include "plan/gpu.h"
#include "plan/isa.h"
#include "support/memory.h"

namespace spotweld::cli {
namespace {

std::string describe(const std::string& name, const Buffer& buffer, bool is_number) {
  const std::string line = fmt::format("  {}: {}", printable(name), traits_of(buffer.dtype).torch_name);
  if (is_number) return line + " number" + (buffer.value ? " " + to_string(*buffer.value) : "");
  const bool usual = buffer.strides == row_major_strides(buffer.shape);
  return line + to_string(buffer.shape) + (usual ? "" : " with strides " + to_string(buffer.strides));
}

std::string describe_default(DType dtype, uint64_t bits) {
  if (!is_float(dtype)) return to_string(Scalar::of_int(dtype, static_cast<int64_t>(bits)));
  if (dtype == DType::F64) return fmt::to_string(std::bit_cast<double>(bits));
  return dtype == DType::F32 ? fmt::to_string(std::bit_cast<float>(static_cast<uint32_t>(bits)))
                             : fmt::format("bits {:#x}", bits);
}

std::string describe_signature(const weld::Entry& entry, const Plan& plan) {
  std::string text = "Inputs\n";
  for (size_t i = 0; i < entry.arguments.size(); ++i) {
    const Buffer& buffer = plan.buffers[plan.inputs[i]];
    text += describe(buffer.name, buffer, buffer.storage == Storage::Number);
    if (const auto& fixed = entry.arguments[i].fixed) text += fmt::format(", always {}", *fixed);
    if (const auto& bits = entry.arguments[i].default_bits)
      text += ", by default " + describe_default(buffer.dtype, *bits);
    text += std::ranges::count(plan.written, plan.inputs[i]) > 0 ? ", written\n" : "\n";
  }
  text += "Outputs\n";
  for (size_t i = 0; i < entry.outputs.size(); ++i) {
    text += describe(entry.outputs[i].name, plan.buffers[plan.outputs[i]], entry.outputs[i].is_number) + "\n";
  }
  if (!plan.sizes.empty()) text += "Sizes\n";
  for (const Var& size : plan.sizes) text += fmt::format("  s{}: {} to {}\n", size.id, size.range.lo, size.range.hi);
  return text;
}

int64_t size_of(const CompiledKernel& kernel) {
  const auto* on_gpu = kernel.gpu ? std::get_if<gpu::Kernel>(&kernel.gpu->any) : nullptr;
  return on_gpu != nullptr ? std::ssize(on_gpu->cubin) + std::ssize(on_gpu->ptx) : std::ssize(kernel.code.bytes);
}

std::string describe_entries(const std::vector<weld::LoadedEntry>& entries) {
  std::string text;
  for (const weld::LoadedEntry& entry : entries) {
    const size_t count = entry.variants().size();
    for (size_t k = 0; k < count; ++k) {
      const std::string which = count > 1 ? fmt::format(", variant {} of {}", k + 1, count) : "";
      text += fmt::format("Entry {}{}\n{}", printable(entry.saved().name), which,
                          describe_signature(entry.saved(), entry.variants()[k].plan()));
    }
  }
  return text;
}

std::string describe_code(const weld::Code& code, const std::vector<weld::LoadedEntry>& entries, bool with_plan) {
  size_t kernels = 0;
  int64_t code_bytes = 0;
  int64_t prepared_bytes = 0;
  std::string plans;
  for (const weld::LoadedEntry& entry : entries) {
    for (const weld::LoadedVariant& variant : entry.variants()) {
      kernels += variant.plan().kernels.size();
      for (const CompiledKernel& kernel : variant.plan().kernels) code_bytes += size_of(kernel);
      prepared_bytes += variant.plan().prepared_bytes.value();
      if (with_plan) plans += to_string(variant.plan());
    }
  }
  const std::string lacking = weld::lacking_for(code);
  return fmt::format("  {}: {} kernels in {}, {} of constants that first calls compute{}\n{}", printable(code.target),
                     kernels, in_units(code_bytes), in_units(prepared_bytes), lacking.empty() ? "" : "; " + lacking,
                     plans);
}

std::string describe_weights(const std::vector<weld::SavedTensor>& weights) {
  std::map<std::string, std::pair<size_t, int64_t>> by_format;  // The count, and the bytes.
  std::set<const std::byte*> counted;
  for (const weld::SavedTensor& weight : weights) {
    by_format[weight.format].first += 1;
    if (counted.insert(weight.bytes.data()).second) by_format[weight.format].second += std::ssize(weight.bytes);
  }
  std::string text = weights.empty() ? "" : "Weights\n";
  for (const auto& [format, total] : by_format) {
    text += fmt::format("  {} tensors in {}{}\n", total.first, in_units(total.second),
                        format.empty() ? "" : ": " + printable(format));
  }
  return text;
}

std::string describe_state(const std::vector<weld::SavedTensor>& state) {
  std::string text = state.empty() ? "" : "State\n";
  for (const weld::SavedTensor& tensor : state) {
    text += fmt::format("  {}: {}[{}]{}\n", printable(fmt::to_string(fmt::join(tensor.names, " = "))),
                        traits_of(tensor.dtype).torch_name, fmt::join(tensor.shape, ", "),
                        tensor.bytes.empty() ? ", zeros" : "");
  }
  return text;
}

}  // namespace

std::string printable(const std::string& name) {
  const bool plain = std::ranges::none_of(name, [](unsigned char byte) { return byte < ' ' || byte > '~'; });
  return plain ? name : fmt::format("{:?}", name);
}

std::string inspect(const std::string& file, weld::Loading how, bool with_plan) {
  const weld::CheckedFile checked(file, how);
  const weld::Contents& contents = checked.contents();
  std::string entries;
  std::string targets = "Targets\n";
  for (const weld::Code& code : contents.code) {
    try {
      const std::vector<weld::LoadedEntry> loaded = checked.load(code);
      entries = describe_entries(loaded);
      targets += describe_code(code, loaded, with_plan);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Unsupported) throw;
      targets += fmt::format("  {}: {}\n", printable(code.target), error.what());
    }
  }
  std::string attachments = contents.attachments.empty() ? "" : "Attachments\n";
  for (const auto& [name, bytes] : contents.attachments) {
    attachments += fmt::format("  {}: {}\n", printable(name), in_units(std::ssize(bytes)));
  }
  std::string functions = contents.calls.empty() ? "" : "Functions that the host must register\n";
  for (const std::string& name : weld::function_names(contents.calls))
    functions += fmt::format("  {}\n", printable(name));
  return fmt::format("{}: {}, format version {}, saved by {}\n{}{}{}{}{}{}", file,
                     in_units(std::ssize(checked.bytes())), contents.version, printable(contents.producer), entries,
                     describe_weights(contents.weights), describe_state(contents.state), attachments, functions,
                     targets);
}

}  // namespace spotweld::cli
