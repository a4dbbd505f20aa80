// Checks the invariants of a program that back ends rely on.
#include <algorithm>

#include "loops/analysis.h"
#include "loops/program.h"

namespace spotweld::loops {
namespace {

// The range of a linear index is exact, so only such an index can be proved out of bounds.
bool is_linear(const Expr& index, const Body& body) {
  const auto is_exact = [&](const Var& var) { return var.kind != VarKind::Value || body[var.id].index.is_constant(); };
  return !depends_on_sizes(index) && std::ranges::all_of(index.vars(), is_exact) &&
         std::ranges::all_of(index.terms(), [](const Term& term) { return term.factor.kind() == ExprKind::Var; });
}

void verify_instr(const Program& program, const Kernel& kernel, Id id, bool is_stage) {
  const Instr& instr = kernel.body[id];
  instr.for_each_input([&](Id input) {
    ensure(input >= 0 && input < id && !kernel.body[input].is<ins::Store>(), "a value is defined before its use");
  });
  for (const Var& var : instr.index.vars()) {
    ensure(var.kind != VarKind::Loop || (var.id < kernel.rank() && Expr(var) == kernel.var(var.id)),
           "a loop variable has its domain's range");
    ensure(var.kind != VarKind::Value || kernel.body[var.id].is<ins::Indirect>(), "an index uses only bounded data");
    ensure(var.kind != VarKind::Dim && (var.kind != VarKind::Step || (is_stage && var.id == kOuterTileVar)),
           "an index uses only the kernel's variables");
  }
  ensure(instr.mask == kNoMask || kernel.body[instr.mask].dtype == DType::Bool, "a mask is a Bool");
  if (const auto* apply = instr.as<ins::Apply>()) {
    ensure(std::ssize(instr.operands) == info(apply->arith).operands &&
               accepts(apply->arith, kernel.body[instr.operands.back()].dtype),
           "an operation has the operands that it accepts");
  }
  const bool along_row =
      instr.is<ins::Reduce>() || instr.is<ins::Attend>() || instr.is<ins::Scan>() || instr.is<ins::Sort>();
  ensure(!along_row || kernel.has_row(), "a reduction, scan or sort has a row");
  if (instr.is<ins::Load>() || instr.is<ins::Store>()) {
    const Buffer& buffer = program.buffers.at(instr.buffer);
    ensure(buffer.type.dtype == instr.dtype, "an access has its buffer's dtype");
    const int64_t longest = buffer.length.range().hi;
    const int64_t last = longest == INT64_MAX ? longest : longest - 1;  // Ranges saturate where a size has no bound.
    if (instr.mask == kNoMask && is_linear(instr.index, kernel.body) && !instr.index.range().within(0, last)) {
      fail(ErrorKind::Internal, "an access stays inside its buffer, but b{}[{}] leaves {} elements", instr.buffer,
           to_string(instr.index), to_string(buffer.length));
    }
  }
}

void verify_kernel(const Program& program, const Kernel& kernel, bool is_stage = false) {
  for (Id id = 0; id < std::ssize(kernel.body); ++id) verify_instr(program, kernel, id, is_stage);
  ensure(kernel.stages.empty() || (kernel.body.empty() && !is_stage), "only a whole kernel has stages");
  for (const Kernel& stage : kernel.stages) verify_kernel(program, stage, true);
}

}  // namespace

void verify(const Program& program) {
  std::vector<bool> defined;
  defined.reserve(program.buffers.size());
  for (const Buffer& buffer : program.buffers) {
    defined.push_back(buffer.origin == Origin::Input || buffer.origin == Origin::Seed || buffer.type.empty());
  }
  for (const Task& task : program.tasks) {
    const auto* kernel = std::get_if<Kernel>(&task);
    try {
      if (kernel != nullptr) verify_kernel(program, *kernel);
      for (const int buffer : buffers_read(task)) {
        ensure(defined.at(buffer), "a buffer is written before it is read");
        ensure(kernel == nullptr || !kernel->prepare || program.buffers[buffer].constant,
               "a kernel that runs once reads only constants");
      }
    } catch (const Error& error) {
      if (kernel == nullptr || kernel->locations.empty()) throw;
      fail(error.kind(), "{}, in the kernel for {}", error.what(), to_string(kernel->locations.front()));
    }
    for (const int buffer : buffers_written(task)) defined.at(buffer) = true;
  }
  for (const int buffer : program.outputs) ensure(defined.at(buffer), "every output is written");
}

}  // namespace spotweld::loops
