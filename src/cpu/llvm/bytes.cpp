#include "cpu/bytes.h"

#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include "cpu/llvm/state.h"

namespace spotweld::cpu {
namespace {

Vec repeated(const Vec& four, int bytes) {
  return reinterpret(broadcast(reinterpret(four, DType::I32), bytes / 4), DType::I8);
}

Vec call_intrinsic(llvm::Intrinsic::ID id, DType dtype, int lanes, const Vec& model,
                   llvm::ArrayRef<llvm::Value*> arguments) {
  return {model.function, builder_of(model).CreateIntrinsic(model.function->state().type(dtype, lanes), id, arguments),
          dtype, lanes};
}

bool is_wide(const Vec& a) { return a.function->target().isa == Isa::Avx512; }

Vec emulate_dot_product(Vec sums, const Vec& bytes, const Vec& four, bool is_signed) {
  const Vec words = reinterpret(bytes, DType::I32);
  for (int k = 0; k < 4; ++k) {
    const Vec byte = (words << (24 - 8 * k)) >> 24;
    sums = sums + (is_signed ? byte : byte & 255) * cast(extract(four, k), DType::I32);
  }
  return sums;
}

}  // namespace

Vec reinterpret(const Vec& a, DType to) {
  const auto lanes = static_cast<int>(a.lanes * byte_size(a.dtype) / byte_size(to));
  return {a.function, builder_of(a).CreateBitCast(a.ir, a.function->state().type(to, lanes)), to, lanes};
}

Vec multiply_pairs(const Vec& bytes, const Vec& four) {
  const auto id = is_wide(bytes) ? llvm::Intrinsic::x86_avx512_pmaddubs_w_512 : llvm::Intrinsic::x86_avx2_pmadd_ub_sw;
  return call_intrinsic(id, DType::I16, bytes.lanes / 2, bytes, {bytes.ir, repeated(four, bytes.lanes).ir});
}

Vec add_pairs(const Vec& shorts, int factor) {
  const auto id = is_wide(shorts) ? llvm::Intrinsic::x86_avx512_pmaddw_d_512 : llvm::Intrinsic::x86_avx2_pmadd_wd;
  return call_intrinsic(id, DType::I32, shorts.lanes / 2, shorts,
                        {shorts.ir, broadcast(like(shorts, factor), shorts.lanes).ir});
}

Vec pinned(const Vec& a) {
  llvm::Type* type = a.ir->getType();
  auto* nothing =
      llvm::InlineAsm::get(llvm::FunctionType::get(type, {type}, false), "", "=v,0", /*hasSideEffects=*/true);
  return same_type(a, builder_of(a).CreateCall(nothing, {a.ir}));
}

Vec dot_product(const Vec& sums, const Vec& bytes, const Vec& four) {
  const Target& target = bytes.function->target();
  ensure(target.dot_product, "the target has dot products");
  if (target.emulated) return emulate_dot_product(sums, bytes, four, target.isa == Isa::Neon);
  const Vec codes = repeated(four, bytes.lanes);
  if (target.isa == Isa::Neon) {
    return call_intrinsic(llvm::Intrinsic::aarch64_neon_sdot, DType::I32, sums.lanes, sums,
                          {sums.ir, bytes.ir, codes.ir});
  }
  const auto id = is_wide(bytes) ? llvm::Intrinsic::x86_avx512_vpdpbusd_512 : llvm::Intrinsic::x86_avx512_vpdpbusd_256;
  // LLVM versions differ in whether these operands are vectors of bytes or of words.
  llvm::Type* operand = llvm::Intrinsic::getType(bytes.function->state().context, id)->getParamType(1);
  llvm::IRBuilder<>& builder = builder_of(sums);
  return call_intrinsic(id, DType::I32, sums.lanes, sums,
                        {sums.ir, builder.CreateBitCast(bytes.ir, operand), builder.CreateBitCast(codes.ir, operand)});
}

}  // namespace spotweld::cpu
