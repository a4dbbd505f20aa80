#include "cpu/bytes.h"

#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include <numeric>

#include "cpu/instructions.h"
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

bool is_wide(const Vec& a) { return a.lanes * byte_size(a.dtype) == 64; }

Vec run_of_lanes(const Vec& a, const Vec& b, int first, int count) {
  std::vector<int> picks(count);
  std::iota(picks.begin(), picks.end(), first);
  return shuffle(a, b, picks);
}

Vec half_register(const Vec& a, int which) { return run_of_lanes(a, a, which * a.lanes / 2, a.lanes / 2); }

// Emulates an instruction of AVX-512 by AVX2's on each half.
Vec by_halves(const std::function<Vec(int which)>& instruction) {
  const Vec low = instruction(0);
  return run_of_lanes(low, instruction(1), 0, 2 * low.lanes);
}

bool is_emulated_wide(const Vec& a) { return is_wide(a) && a.function->target().emulated; }

// LLVM versions differ in the element types that they give a dot product's operands.
Vec call_dot_product(llvm::Intrinsic::ID id, const Vec& sums, const Vec& a, const Vec& b) {
  llvm::Type* operand = llvm::Intrinsic::getType(sums.function->state().context, id)->getParamType(1);
  llvm::IRBuilder<>& builder = builder_of(sums);
  return call_intrinsic(id, sums.dtype, sums.lanes, sums,
                        {sums.ir, builder.CreateBitCast(a.ir, operand), builder.CreateBitCast(b.ir, operand)});
}

Vec emulate_dot_product(Vec sums, const Vec& bytes, const Vec& four) {
  if (sums.function->target().isa != Isa::Neon) {
    const Vec weights = reinterpret(bytes, DType::I16);
    const Vec codes = reinterpret(repeated(four, bytes.lanes), DType::I16);
    return sums + multiply_words(weights & 255, (codes << 8) >> 8) + multiply_words((weights >> 8) & 255, codes >> 8);
  }
  const Vec words = reinterpret(bytes, DType::I32);
  for (int k = 0; k < 4; ++k) sums = sums + ((words << (24 - 8 * k)) >> 24) * cast(extract(four, k), DType::I32);
  return sums;
}

}  // namespace

Vec reinterpret(const Vec& a, DType to) {
  const auto lanes = static_cast<int>(a.lanes * byte_size(a.dtype) / byte_size(to));
  return {a.function, builder_of(a).CreateBitCast(a.ir, a.function->state().type(to, lanes)), to, lanes};
}

Vec multiply_pairs(const Vec& bytes, const Vec& four) {
  if (is_emulated_wide(bytes)) return by_halves([&](int k) { return multiply_pairs(half_register(bytes, k), four); });
  const auto id = is_wide(bytes) ? llvm::Intrinsic::x86_avx512_pmaddubs_w_512 : llvm::Intrinsic::x86_avx2_pmadd_ub_sw;
  return call_intrinsic(id, DType::I16, bytes.lanes / 2, bytes, {bytes.ir, repeated(four, bytes.lanes).ir});
}

Vec multiply_words(const Vec& a, const Vec& b) {
  if (is_emulated_wide(a))
    return by_halves([&](int k) { return multiply_words(half_register(a, k), half_register(b, k)); });
  const auto id = is_wide(a) ? llvm::Intrinsic::x86_avx512_pmaddw_d_512 : llvm::Intrinsic::x86_avx2_pmadd_wd;
  return call_intrinsic(id, DType::I32, a.lanes / 2, a, {a.ir, b.ir});
}

Vec pinned(const Vec& a) {
  if (is_emulated_wide(a)) return by_halves([&](int k) { return pinned(half_register(a, k)); });
  llvm::Type* type = a.ir->getType();
  const char* in_register = a.function->target().isa == Isa::Neon ? "=w,0" : "=v,0";
  auto* nothing =
      llvm::InlineAsm::get(llvm::FunctionType::get(type, {type}, false), "", in_register, /*hasSideEffects=*/true);
  return same_type(a, builder_of(a).CreateCall(nothing, {a.ir}));
}

Vec dot_product(const Vec& sums, const Vec& bytes, const Vec& four) {
  const Target& target = bytes.function->target();
  ensure(target.dot_product, "the target has dot products");
  if (target.emulated) return emulate_dot_product(sums, bytes, four);
  const Vec codes = repeated(four, bytes.lanes);
  if (target.isa == Isa::Neon) {
    return call_intrinsic(llvm::Intrinsic::aarch64_neon_sdot, DType::I32, sums.lanes, sums,
                          {sums.ir, bytes.ir, codes.ir});
  }
  const auto id = is_wide(bytes) ? llvm::Intrinsic::x86_avx512_vpdpbusd_512 : llvm::Intrinsic::x86_avx512_vpdpbusd_256;
  return call_dot_product(id, sums, bytes, codes);
}

Vec widen_from_pair(const Vec& pairs, int which) {
  return bitcast(which == 0 ? pairs << 16 : pairs & -0x10000, DType::F32);
}

Vec flushing_fma(const Vec& a, const Vec& b, const Vec& c) {
  const auto flushed = [](const Vec& x) { return select(abs(x) < 0x1p-126, x * 0, x); };
  return flushed(fma(flushed(a), flushed(b), flushed(c)));
}

Vec pair_product(const Vec& sums, const Vec& pairs, const Vec& pair) {
  const Target& target = sums.function->target();
  ensure(target.bfloat16 && is_wide(pairs), "the target has dot products of BF16");
  if (!target.emulated)
    return call_dot_product(llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512, sums, pairs, broadcast(pair, pairs.lanes));
  Vec total = sums;
  for (const int which : {1, 0})
    total = flushing_fma(widen_from_pair(pair, which), widen_from_pair(pairs, which), total);
  return total;
}

}  // namespace spotweld::cpu
