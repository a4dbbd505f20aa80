#include "loops/work.h"

#include "loops/analysis.h"

namespace spotweld::loops {
namespace {

int flops_per_iteration(const Instr& instr, const Body& body) {
  if (instr.is<ins::ByteProduct>()) return 2;
  if (instr.operands.empty() || !is_float(body[instr.operands.back()].dtype)) return 0;
  if (const auto* apply = instr.as<ins::Apply>()) {
    return apply->arith == Arith::Cast || apply->arith == Arith::Bitcast || apply->arith == Arith::Select ? 0 : 1;
  }
  if (const auto* store = instr.as<ins::Store>()) return store->combine ? 1 : 0;
  if (instr.is<ins::Reduce>() || instr.is<ins::Product>() || instr.is<ins::Attend>() || instr.is<ins::Scan>()) {
    return static_cast<int>(instr.operands.size());
  }
  return 0;
}

void add_bytes(std::map<int, int64_t>& traffic, int id, int64_t bytes, const Buffer& buffer) {
  traffic[id] = std::min(traffic[id] + bytes, estimate(buffer.length) * byte_size(buffer.type.dtype));
}

int64_t count_of(const LibraryStep::Operand& operand) { return estimate(element_count(operand.shape)); }

// Each element of the output meets one filter.
int64_t convolution_flops(const LibraryStep::Operand& output, const LibraryStep::Operand& weight) {
  return 2 * count_of(output) * (count_of(weight) / likely_extent(weight.shape[0]));
}

int64_t flops_of(const LibraryStep& call) {
  if (call.function.is_builtin()) return 0;
  const LibraryStep::Operand& first = call.operands[0];
  const LibraryStep::Operand& second = call.operands[1];
  const LibraryStep::Operand& result = call.results[0];
  switch (call.function.routine) {
    case LibraryRoutine::Matmul: return 2 * count_of(result) * estimate(first.shape.back());
    case LibraryRoutine::Convolution: return convolution_flops(result, second);
    case LibraryRoutine::InputGradient: return convolution_flops(first, second);
    case LibraryRoutine::WeightGradient: return convolution_flops(second, result);
    case LibraryRoutine::Builtin:
    case LibraryRoutine::Attention: break;
  }
  return 2 * (count_of(first) + count_of(result)) * estimate(second.shape[2]);
}

}  // namespace

Work work_of(const Kernel& kernel, const std::vector<Buffer>& buffers) {
  Work work;
  for (const Kernel& stage : kernel.stages) {
    const int64_t tiles = kernel.extents[0].value();
    const Work each = work_of(stage, buffers);
    work.flops += tiles * each.flops;
    for (const auto& [id, bytes] : each.read) add_bytes(work.read, id, tiles * bytes, buffers[id]);
    for (const auto& [id, bytes] : each.written) add_bytes(work.written, id, tiles * bytes, buffers[id]);
  }
  for (const int local : buffers_between_stages(kernel)) {
    work.read.erase(local);
    work.written.erase(local);
  }
  const std::vector<VarSet> depends = dependences(kernel);
  for (Id id = 0; id < std::ssize(kernel.body); ++id) {
    const Instr& instr = kernel.body[id];
    VarSet vars = depends[id];
    for (const Id operand : instr.operands) vars |= depends[operand];
    work.flops += flops_per_iteration(instr, kernel.body) * iterations(kernel, vars);
  }
  for (const Access& access : accesses(kernel)) {
    add_bytes(access.writes ? work.written : work.read, access.buffer, access.bytes, buffers[access.buffer]);
  }
  return work;
}

Work work_of(const LibraryStep& call, const std::vector<Buffer>& buffers) {
  Work work{.flops = flops_of(call)};
  const auto add = [&](std::map<int, int64_t>& traffic, const LibraryStep::Operand& operand) {
    const Buffer& buffer = buffers[operand.buffer];
    add_bytes(traffic, operand.buffer, count_of(operand) * byte_size(buffer.type.dtype), buffer);
  };
  for (const LibraryStep::Operand& operand : call.operands) add(work.read, operand);
  for (const LibraryStep::Operand& result : call.results) add(work.written, result);
  return work;
}

}  // namespace spotweld::loops
