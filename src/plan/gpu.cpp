#include "plan/gpu.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <utility>

#include "support/error.h"
#include "support/overloaded.h"

namespace spotweld::gpu {
namespace {

std::string describe(const Parameter& parameter) {
  switch (parameter.kind) {
    case Parameter::Kind::Pointer: return fmt::format("{} #{}", parameter.written ? "out" : "in", parameter.buffer);
    case Parameter::Kind::Value: return fmt::format("value #{}", parameter.buffer);
    case Parameter::Kind::Size: return to_string(parameter.value);
    case Parameter::Kind::Scratch: return "scratch";
    case Parameter::Kind::Status: return "status";
    case Parameter::Kind::FaultBase: break;
  }
  return "fault base";
}

std::string describe(const Operand& operand) {
  return fmt::format("{}{} strides {}{}", name_of(operand.dtype), spotweld::to_string(operand.shape),
                     spotweld::to_string(operand.strides),
                     operand.offset == 0 ? "" : " at " + to_string(operand.offset));
}

template <class Item>
std::string describe_each(const std::vector<Item>& items) {
  std::string text;
  for (const Item& item : items) text += (text.empty() ? "" : ", ") + describe(item);
  return text;
}

std::string describe(const Kernel& kernel) {
  return fmt::format("blocks {}, threads {}, scratch {}, cubin {}, ptx {} ({})", to_string(kernel.blocks),
                     kernel.threads, to_string(kernel.scratch_bytes), kernel.cubin.size(), kernel.ptx.size(),
                     describe_each(kernel.parameters));
}

std::string describe(const LibraryCall& call) {
  const LibraryFunction& function = call.function;
  std::string text = fmt::format("({})", describe_each(call.operands));
  if (function.convolves()) {
    return text +
           fmt::format(" stride {} dilation {} padding {}", function.stride, function.dilation, function.padding);
  }
  if (function.routine == LibraryRoutine::Matmul) return text;
  return text + fmt::format(" scale {}{}", function.scale, function.causal ? " causal" : "");
}

void check(const Kernel& kernel, size_t buffers) {
  ensure(kernel.threads > 0 && kernel.threads <= kMaxThreads, "a block has 1 to 1024 threads");
  ensure(kernel.parameters.size() <= kMaxParameters, "a kernel has at most 512 parameters");
  for (const Parameter& parameter : kernel.parameters) {
    const bool of_buffer = parameter.kind == Parameter::Kind::Pointer || parameter.kind == Parameter::Kind::Value;
    ensure(!of_buffer || static_cast<size_t>(parameter.buffer) < buffers, "a parameter names a buffer of its launch");
    ensure(std::has_single_bit(static_cast<unsigned>(parameter.alignment)) && parameter.alignment <= kVectorAlignment,
           "an alignment is a power of two up to 16");
  }
}

void check(const LibraryCall& call, size_t buffers) {
  const LibraryFunction& function = call.function;
  const size_t least = 2 + function.result_count() + (function.routine == LibraryRoutine::Attention ? 1 : 0);
  const bool biased = !function.convolves() && buffers == least + 1;
  ensure(call.operands.size() == buffers && (buffers == least || biased), "a library call has its operands");
  const size_t spatial = function.stride.size();
  ensure(!function.convolves() || ((spatial == 2 || spatial == 3) && function.dilation.size() == spatial &&
                                   function.padding.size() == spatial),
         "a convolution has two or three spatial dimensions");
  for (size_t k = 0; k < buffers; ++k) {
    const Operand& operand = call.operands[k];
    size_t rank = function.convolves() ? 2 + spatial : 4;
    if (function.routine == LibraryRoutine::Matmul) rank = biased && k == 2 && operand.shape.size() == 1 ? 1 : 3;
    ensure(is_float(operand.dtype) && operand.shape.size() == rank && operand.strides.size() == rank,
           "a library's operand is a float tensor of the rank that it takes");
  }
}

}  // namespace

std::string to_string(const Work& work) {
  return std::visit([](const auto& any) { return describe(any); }, work.any);
}

std::string to_string(const std::vector<Operand>& operands) { return describe_each(operands); }

std::vector<Expr> expressions_of(const Work& work) {
  std::vector<Expr> list;
  std::visit(Overloaded{[&](const Kernel& kernel) {
                          list = {kernel.blocks, kernel.scratch_bytes};
                          for (const Parameter& parameter : kernel.parameters) list.push_back(parameter.value);
                        },
                        [&](const LibraryCall& call) {
                          for (const Operand& operand : call.operands) {
                            list.insert(list.end(), operand.shape.begin(), operand.shape.end());
                            list.insert(list.end(), operand.strides.begin(), operand.strides.end());
                            list.push_back(operand.offset);
                          }
                        }},
             work.any);
  return list;
}

std::vector<int> passed_by_value(const Work& work) {
  std::vector<int> positions;
  if (const auto* kernel = std::get_if<Kernel>(&work.any)) {
    for (const Parameter& parameter : kernel->parameters) {
      if (parameter.kind == Parameter::Kind::Value) positions.push_back(parameter.buffer);
    }
  }
  return positions;
}

void verify(const Work& work, size_t buffers) {
  std::visit([&](const auto& any) { check(any, buffers); }, work.any);
}

}  // namespace spotweld::gpu
