// These intrinsics name their registers, so LLVM neither allocates nor configures any.
#include "cpu/amx.h"

#include <llvm/IR/IntrinsicsX86.h>

#include "cpu/llvm/state.h"

namespace spotweld::cpu::tile_instructions {
namespace {

void issue(Function& function, llvm::Intrinsic::ID id, std::initializer_list<int> tiles,
           std::initializer_list<llvm::Value*> others = {}) {
  llvm::IRBuilder<>& builder = function.state().builder;
  llvm::SmallVector<llvm::Value*> arguments;
  for (const int tile : tiles) arguments.push_back(builder.getInt8(tile));
  arguments.append(others);
  builder.CreateIntrinsic(builder.getVoidTy(), id, arguments);
}

}  // namespace

void configure(const Pointer& configuration) {
  issue(*configuration.function, llvm::Intrinsic::x86_ldtilecfg, {}, {configuration.ir});
}

void release(Function& function) { issue(function, llvm::Intrinsic::x86_tilerelease, {}); }

void zero(Function& function, int tile) { issue(function, llvm::Intrinsic::x86_tilezero, {tile}); }

void load(int tile, const Pointer& from, int64_t stride, bool passes) {
  issue(*from.function, passes ? llvm::Intrinsic::x86_tileloaddt164 : llvm::Intrinsic::x86_tileloadd64, {tile},
        {from.ir, from.function->index(stride).ir});
}

void store(int tile, const Pointer& to, int64_t stride) {
  issue(*to.function, llvm::Intrinsic::x86_tilestored64, {tile}, {to.ir, to.function->index(stride).ir});
}

void multiply(Function& function, DType first_dtype, int sums, int first, int second) {
  issue(function, first_dtype == DType::I8 ? llvm::Intrinsic::x86_tdpbsud : llvm::Intrinsic::x86_tdpbf16ps,
        {sums, first, second});
}

}  // namespace spotweld::cpu::tile_instructions
