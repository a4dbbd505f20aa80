// What the files that see LLVM share: a function's module and builder, and the mapping of Vec onto LLVM's values.
#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>

#include <map>

#include "cpu/function.h"
#include "support/error.h"

namespace spotweld::cpu {

constexpr int kMostLanes = 64;  // One AVX-512 register of bytes.

struct Function::State {
  explicit State(const Target& for_target) : target(for_target) {}

  llvm::Type* type(DType dtype, int lanes = 1);
  // Stack memory that lasts for the whole function.
  llvm::Value* stack_slot(llvm::Type* type);

  Target target;
  llvm::LLVMContext context;
  llvm::Module module{"kernel", context};
  llvm::IRBuilder<> builder{context};
  llvm::Function* kernel = nullptr;
  std::map<int, llvm::Value*> buffers;
  Variable fault;  // The lowest so far, as an I32.
  // The alias scope of read-only memory. Masked loads are calls, which only a scope lets out of a loop.
  llvm::MDNode* read_only_scope = nullptr;
  std::string fingerprint;  // Empty until the function is finished.
  bool compiled = false;
};

inline llvm::IRBuilder<>& builder_of(const Vec& a) {
  ensure(a.ir != nullptr, "a vector value is used before it is defined");
  return a.function->state().builder;
}

// An LLVM value of the same type as `model`.
inline Vec same_type(const Vec& model, llvm::Value* ir) { return {model.function, ir, model.dtype, model.lanes}; }

}  // namespace spotweld::cpu
