// The operations of vec.h and instructions.h that are one LLVM instruction or intrinsic each.
#include "cpu/instructions.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/PatternMatch.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <ranges>

#include "cpu/llvm/state.h"

namespace spotweld::cpu {
namespace {

namespace intrinsic = llvm::Intrinsic;
using Op = llvm::Instruction;
using Compare = llvm::CmpInst;
using Values = llvm::SmallVector<llvm::Value*, 6>;

// The operands of one operation, with scalars broadcast.
struct Operands {
  Operands(std::initializer_list<Vec> operands) : model(*operands.begin()), builder(builder_of(model)) {
    for (const Vec& operand : operands) {
      ensure(operand.function == model.function && operand.dtype == model.dtype, "operands share a dtype");
      model.lanes = std::max(model.lanes, operand.lanes);
    }
    for (const Vec& operand : operands) values.push_back(broadcast(operand, model.lanes).ir);
  }
  Vec model;  // Has the dtype and lanes of all.
  llvm::IRBuilder<>& builder;
  Values values;
};

template <class Choice>
Choice by_kind(const Vec& a, Choice for_float, Choice for_signed, Choice for_unsigned) {
  ensure(!is_half(a.dtype), "half types have no arithmetic");
  return is_float(a.dtype) ? for_float : is_signed(a.dtype) ? for_signed : for_unsigned;
}

Vec binary(Op::BinaryOps op, const Vec& a, const Vec& b) {
  const Operands in{a, b};
  return same_type(in.model, in.builder.CreateBinOp(op, in.values[0], in.values[1]));
}

Vec bitwise(Op::BinaryOps op, const Vec& a, const Vec& b) {
  ensure(!is_float(a.dtype), "bitwise operations take no floats");
  return binary(op, a, b);
}

Vec compare(Compare::Predicate predicate, const Vec& a, const Vec& b) {
  const Operands in{a, b};
  return {a.function, in.builder.CreateCmp(predicate, in.values[0], in.values[1]), DType::Bool, in.model.lanes};
}

Vec apply(intrinsic::ID id, const Operands& in) {
  return same_type(in.model, in.builder.CreateIntrinsic(in.values[0]->getType(), id, in.values));
}

Vec apply_float(intrinsic::ID id, const Operands& in) {
  ensure(is_float(in.model.dtype) && !is_half(in.model.dtype), "this operation takes F32 or F64");
  return apply(id, in);
}

Vec lane_range(const Vec& a, const Vec& b, int first, int count) {
  std::vector<int> picks(count);
  std::iota(picks.begin(), picks.end(), first);
  return shuffle(a, b, picks);
}

// A target's intrinsics take exactly one register, so a longer vector is cut up and a shorter one repeated.
Vec per_register(const Operands& in, const std::function<llvm::Value*(Values)>& emit) {
  const int width = register_lanes(in.model);
  std::vector<Vec> parts;
  for (int first = 0; first < in.model.lanes; first += width) {
    std::vector<int> picks(width);
    for (int lane = 0; lane < width; ++lane) picks[lane] = (first + lane) % in.model.lanes;
    Values registers = in.values;
    for (llvm::Value*& value : registers) {
      if (in.model.lanes != width) value = shuffle(same_type(in.model, value), same_type(in.model, value), picks).ir;
    }
    parts.push_back({in.model.function, emit(registers), in.model.dtype, width});
  }
  for (size_t count = parts.size(); count > 1; count /= 2) {
    for (size_t i = 0; i < count / 2; ++i)
      parts[i] = lane_range(parts[2 * i], parts[2 * i + 1], 0, 2 * parts[2 * i].lanes);
  }
  return in.model.lanes < width ? lane_range(parts[0], parts[0], 0, in.model.lanes) : parts[0];
}

// These intrinsics share a signature: operands, perhaps an immediate, a merge source, a mask and a rounding mode.
Vec apply_avx512(intrinsic::ID for_f32, intrinsic::ID for_f64, const Operands& in, std::optional<int> immediate = {}) {
  constexpr int kCurrentRounding = 4;
  ensure(in.model.function->target().emits_avx512(), "this operation needs AVX-512");
  ensure(is_float(in.model.dtype) && !is_half(in.model.dtype), "this operation takes F32 or F64");
  return per_register(in, [&](Values arguments) {
    llvm::Type* type = arguments[0]->getType();
    if (immediate) arguments.push_back(in.builder.getInt32(*immediate));
    arguments.push_back(llvm::Constant::getNullValue(type));
    arguments.push_back(llvm::Constant::getAllOnesValue(in.builder.getIntNTy(register_lanes(in.model))));
    arguments.push_back(in.builder.getInt32(kCurrentRounding));
    return in.builder.CreateIntrinsic(type, in.model.dtype == DType::F32 ? for_f32 : for_f64, arguments);
  });
}

// NEON looks up bytes, in up to four registers.
Vec look_up_bytes(std::span<const Vec> registers, const Vec& index) {
  static constexpr std::array kLookups = {intrinsic::aarch64_neon_tbl1, intrinsic::aarch64_neon_tbl2,
                                          intrinsic::aarch64_neon_tbl4};
  llvm::IRBuilder<>& builder = builder_of(index);
  Function::State& state = index.function->state();
  llvm::Type* bytes = state.type(DType::U8, 16);
  Values arguments;
  for (const Vec& part : registers) arguments.push_back(builder.CreateBitCast(part.ir, bytes));
  const Vec entry = index & exactly(index, std::ssize(registers) * index.lanes - 1);
  arguments.push_back(builder.CreateBitCast((entry * 0x04040404 + 0x03020100).ir, bytes));
  llvm::Value* found = builder.CreateIntrinsic(bytes, kLookups.at(std::countr_zero(registers.size())), arguments);
  return {index.function, builder.CreateBitCast(found, state.type(DType::F32, index.lanes)), DType::F32, index.lanes};
}

Vec permute_register(std::span<const Vec> registers, const Vec& index) {
  const Isa isa = index.function->target().isa;
  if (isa == Isa::Neon && registers.size() <= 4) return look_up_bytes(registers, index);
  const bool wide = index.function->target().emits_avx512();
  if (registers.size() > (wide ? 2 : 1)) {
    const size_t half = registers.size() / 2;
    // Moving the deciding bit to the sign suits AVX2's blend.
    const Vec upper = (index << (31 - std::countr_zero(half * index.lanes))) < 0;
    return select(upper, permute_register(registers.last(half), index), permute_register(registers.first(half), index));
  }
  const Vec table = bitcast(registers[0], DType::F32);
  Values arguments = {table.ir, index.ir};
  intrinsic::ID id = wide ? intrinsic::x86_avx512_permvar_sf_512 : intrinsic::x86_avx2_permps;
  if (registers.size() == 2) {
    arguments.push_back(bitcast(registers[1], DType::F32).ir);
    id = intrinsic::x86_avx512_vpermi2var_ps_512;
  }
  return same_type(table, builder_of(index).CreateIntrinsic(table.ir->getType(), id, arguments));
}

// AVX-512 moves 16-bit words anywhere in a register with one instruction, where a shift and a conversion take more.
bool permutes_words(const Vec& a) { return a.function->target().emits_avx512() && a.lanes == 16; }

// If `a` came from upper_halves, its operand.
llvm::Value* before_narrowing(const Vec& a) {
  namespace match = llvm::PatternMatch;
  llvm::Value* wide = nullptr;
  llvm::ArrayRef<int> picks;
  const auto picks_odd_words = [&] {
    return std::ranges::equal(picks, std::views::iota(0, a.lanes), {}, {}, [](int lane) { return 2 * lane + 1; });
  };
  const bool found =
      match::match(a.ir, match::m_Trunc(match::m_LShr(match::m_Value(wide), match::m_SpecificInt(16)))) ||
      (match::match(a.ir,
                    match::m_Shuffle(match::m_BitCast(match::m_Value(wide)), match::m_Value(), match::m_Mask(picks))) &&
       picks_odd_words());
  return found && wide->getType() == a.function->state().type(DType::I32, a.lanes) ? wide : nullptr;
}

Vec widen_bfloat16(const Vec& a) {
  llvm::IRBuilder<>& builder = builder_of(a);
  // A value that has just been rounded is still at hand in the upper halves of 32-bit lanes.
  if (llvm::Value* wide = before_narrowing(a))
    return bitcast(Vec{a.function, wide, DType::I32, a.lanes} & 0xffff0000, DType::F32);
  llvm::Type* type = a.function->state().type(DType::I32, a.lanes);
  if (!permutes_words(a))
    return bitcast(Vec{a.function, builder.CreateZExt(a.ir, type), DType::I32, a.lanes} << 16, DType::F32);
  std::vector<int> picks;
  for (int lane = 0; lane < a.lanes; ++lane) picks.insert(picks.end(), {a.lanes, lane});
  llvm::Value* words = builder.CreateShuffleVector(a.ir, llvm::Constant::getNullValue(a.ir->getType()), picks);
  return bitcast(Vec{a.function, builder.CreateBitCast(words, type), DType::I32, a.lanes}, DType::F32);
}

}  // namespace

std::optional<Scalar> constant_value(const Vec& a) {
  const auto* value = llvm::dyn_cast_or_null<llvm::Constant>(a.ir);
  if (value != nullptr && a.lanes > 1) value = value->getSplatValue();
  if (const auto* real = llvm::dyn_cast_or_null<llvm::ConstantFP>(value)) {
    return Scalar::of_float(a.dtype, real->getValueAPF().convertToDouble());
  }
  const auto* integer = llvm::dyn_cast_or_null<llvm::ConstantInt>(value);
  if (integer == nullptr || is_half(a.dtype)) return std::nullopt;
  return Scalar::of_int(a.dtype, integer->getSExtValue());
}

Vec operator+(const Vec& a, const Vec& b) { return binary(by_kind(a, Op::FAdd, Op::Add, Op::Add), a, b); }
Vec operator-(const Vec& a, const Vec& b) { return binary(by_kind(a, Op::FSub, Op::Sub, Op::Sub), a, b); }
Vec operator*(const Vec& a, const Vec& b) { return binary(by_kind(a, Op::FMul, Op::Mul, Op::Mul), a, b); }
Vec operator&(const Vec& a, const Vec& b) { return bitwise(Op::And, a, b); }
Vec operator|(const Vec& a, const Vec& b) { return bitwise(Op::Or, a, b); }
Vec operator^(const Vec& a, const Vec& b) { return bitwise(Op::Xor, a, b); }
Vec operator<<(const Vec& a, const Vec& b) { return bitwise(Op::Shl, a, b); }
Vec operator>>(const Vec& a, const Vec& b) { return bitwise(is_signed(a.dtype) ? Op::AShr : Op::LShr, a, b); }
Vec operator~(const Vec& a) { return a ^ -1; }
Vec unsigned_shr(const Vec& a, const Vec& count) { return bitwise(Op::LShr, a, count); }

Vec operator-(const Vec& a) {
  return by_kind(a, true, false, false) ? same_type(a, builder_of(a).CreateFNeg(a.ir)) : 0 - a;
}

Vec machine_div(const Vec& a, const Vec& b, bool as_unsigned) {
  // LLVM 19 takes 0 / 0 for 0 in lanes that it knows to be zero, as those of a masked load are. It then drops a
  // selection of zero there. The fence hides the divisor's lanes, and costs no instruction.
  const std::optional<Scalar> known = constant_value(b);
  const bool may_hold_zeros = is_float(b.dtype) && std::max(a.lanes, b.lanes) > 1 && (!known || known->as_float() == 0);
  const Vec divisor = may_hold_zeros ? same_type(b, builder_of(b).CreateArithmeticFence(b.ir, b.ir->getType())) : b;
  return binary(by_kind(a, Op::FDiv, as_unsigned ? Op::UDiv : Op::SDiv, Op::UDiv), a, divisor);
}

Vec operator==(const Vec& a, const Vec& b) {
  return compare(by_kind(a, Compare::FCMP_OEQ, Compare::ICMP_EQ, Compare::ICMP_EQ), a, b);
}
Vec operator!=(const Vec& a, const Vec& b) {
  return compare(by_kind(a, Compare::FCMP_UNE, Compare::ICMP_NE, Compare::ICMP_NE), a, b);
}
Vec operator<(const Vec& a, const Vec& b) {
  return compare(by_kind(a, Compare::FCMP_OLT, Compare::ICMP_SLT, Compare::ICMP_ULT), a, b);
}
Vec operator<=(const Vec& a, const Vec& b) {
  return compare(by_kind(a, Compare::FCMP_OLE, Compare::ICMP_SLE, Compare::ICMP_ULE), a, b);
}
Vec operator>(const Vec& a, const Vec& b) { return b < a; }
Vec operator>=(const Vec& a, const Vec& b) { return b <= a; }
Vec is_nan(const Vec& a) { return compare(by_kind(a, Compare::FCMP_UNO, Compare::ICMP_NE, Compare::ICMP_NE), a, a); }

Vec unsigned_less(const Vec& a, const Vec& b) {
  ensure(!is_float(a.dtype), "an unsigned comparison takes no floats");
  return compare(Compare::ICMP_ULT, a, b);
}

Vec select(const Vec& mask, const Vec& a, const Vec& b) {
  ensure(mask.function == a.function && mask.dtype == DType::Bool, "a selection is by a Bool");
  const Operands in{mask.lanes > 1 ? broadcast(a, mask.lanes) : a, b};
  if (const std::optional<Scalar> known = constant_value(mask)) {
    return same_type(in.model, in.values[known->as_int() != 0 ? 0 : 1]);
  }
  // For AVX2, LLVM 19 selects between masks lane by lane, and may then rewrite the result without end.
  if (a.dtype == DType::Bool && in.model.lanes > 1) return (mask & a) | (~mask & b);
  // A scalar condition would become a branch in the middle of vector code.
  return same_type(in.model, in.builder.CreateSelect(broadcast(mask, in.model.lanes).ir, in.values[0], in.values[1]));
}

Vec min(const Vec& a, const Vec& b) {
  if (is_float(a.dtype)) return select(a < b, a, b);
  return a.dtype == DType::Bool ? a & b : apply(is_signed(a.dtype) ? intrinsic::smin : intrinsic::umin, {a, b});
}

Vec max(const Vec& a, const Vec& b) {
  if (is_float(a.dtype)) return select(a > b, a, b);
  return a.dtype == DType::Bool ? a | b : apply(is_signed(a.dtype) ? intrinsic::smax : intrinsic::umax, {a, b});
}

Vec abs(const Vec& a) {
  if (is_float(a.dtype)) return apply_float(intrinsic::fabs, {a});
  if (!is_signed(a.dtype)) return a;
  Operands in{a};
  in.values.push_back(in.builder.getFalse());  // The lowest integer wraps.
  return apply(intrinsic::abs, in);
}

Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return is_float(a.dtype) ? apply_float(intrinsic::fma, {a, b, c}) : a * b + c;
}
Vec sqrt(const Vec& a) { return apply_float(intrinsic::sqrt, {a}); }
Vec copysign(const Vec& magnitude, const Vec& sign) { return apply_float(intrinsic::copysign, {magnitude, sign}); }
Vec floor(const Vec& a) { return apply_float(intrinsic::floor, {a}); }
Vec ceil(const Vec& a) { return apply_float(intrinsic::ceil, {a}); }
Vec trunc(const Vec& a) { return apply_float(intrinsic::trunc, {a}); }
Vec round(const Vec& a) { return apply_float(intrinsic::roundeven, {a}); }

Vec convert(const Vec& a, DType to) {
  if (a.dtype == to) return a;
  llvm::IRBuilder<>& builder = builder_of(a);
  llvm::Type* type = a.function->state().type(to, a.lanes);
  llvm::Type* half = type->getWithNewType(builder.getHalfTy());
  llvm::Value* result = nullptr;
  if (a.dtype == DType::BF16 && to == DType::F32) return widen_bfloat16(a);
  if (a.dtype == DType::F16 && to == DType::F32) {
    result = builder.CreateFPExt(builder.CreateBitCast(a.ir, half), type);
  } else if (a.dtype == DType::F32 && to == DType::F16) {
    result = builder.CreateBitCast(builder.CreateFPTrunc(a.ir, half), type);
  } else {
    ensure(!is_half(a.dtype) && !is_half(to) && to != DType::Bool, "no instruction makes this conversion");
    const Op::CastOps op = llvm::CastInst::getCastOpcode(a.ir, is_signed(a.dtype), type, is_signed(to));
    result = builder.CreateCast(op, a.ir, type);
  }
  return {a.function, result, to, a.lanes};
}

Vec upper_halves(const Vec& a) {
  if (!permutes_words(a)) return convert(unsigned_shr(a, like(a, 16)), DType::I16);
  llvm::IRBuilder<>& builder = builder_of(a);
  llvm::Value* words = builder.CreateBitCast(a.ir, a.function->state().type(DType::I16, 2 * a.lanes));
  return {a.function, builder.CreateShuffleVector(words, llvm::createStrideMask(1, 2, a.lanes)), DType::I16, a.lanes};
}

Vec bitcast(const Vec& a, DType to) {
  ensure(byte_size(a.dtype) == byte_size(to), "a bitcast is between dtypes of one size");
  if (a.dtype == DType::Bool) return convert(a, to);
  if (to == DType::Bool) return a != 0;
  llvm::IRBuilder<>& builder = builder_of(a);
  return {a.function, builder.CreateBitCast(a.ir, a.function->state().type(to, a.lanes)), to, a.lanes};
}

Vec any(const Vec& mask) {
  ensure(mask.dtype == DType::Bool, "`any` takes a mask");
  if (mask.lanes == 1) return mask;
  if (const std::optional<Scalar> known = constant_value(mask)) return mask.function->constant(*known);
  return {mask.function, builder_of(mask).CreateOrReduce(mask.ir), DType::Bool};
}

Vec broadcast(const Vec& a, int lanes) {
  if (a.lanes == lanes) return a;
  ensure(a.lanes == 1 && std::has_single_bit(static_cast<unsigned>(lanes)), "vectors that meet have equal lengths");
  return {a.function, builder_of(a).CreateVectorSplat(lanes, a.ir), a.dtype, lanes};
}

Vec extract(const Vec& a, int lane) {
  if (a.lanes == 1) return a;
  ensure(lane >= 0 && lane < a.lanes, "an extracted lane exists");
  return {a.function, builder_of(a).CreateExtractElement(a.ir, lane), a.dtype};
}

Vec shuffle(const Vec& a, const Vec& b, std::span<const int> picks) {
  Operands in{a, b};
  const int lanes = in.model.lanes;
  ensure(std::has_single_bit(picks.size()), "a vector's length is a power of two");
  ensure(std::ranges::all_of(picks, [&](int pick) { return pick >= 0 && pick < 2 * lanes; }), "a picked lane exists");
  if (picks.size() == 1) return extract(picks[0] < lanes ? a : b, picks[0] % lanes);
  if (lanes == 1) {
    for (llvm::Value*& value : in.values) value = in.builder.CreateVectorSplat(1, value);
  }
  llvm::Value* picked =
      in.builder.CreateShuffleVector(in.values[0], in.values[1], llvm::ArrayRef(picks.data(), picks.size()));
  return {a.function, picked, a.dtype, static_cast<int>(picks.size())};
}

Vec permute(std::span<const Vec> registers, const Vec& index) {
  ensure(index.dtype == DType::I32 && std::has_single_bit(registers.size()), "a permutation is by an I32");
  const int width = register_lanes(index);
  for (const Vec& part : registers) ensure(part.lanes == width, "a permutation is of full registers");
  const Vec picked = per_register({index}, [&](const Values& part) {
    return bitcast(permute_register(registers, {index.function, part[0], DType::I32, width}), DType::I32).ir;
  });
  return bitcast(picked, registers[0].dtype);
}

Vec pick(std::span<const Vec> entries, const Vec& index) {
  constexpr size_t kHalfRegister = 4;
  if (entries.size() == 1) return entries[0];
  const size_t width = register_lanes(index);
  std::vector<Vec> registers;
  for (size_t first = 0; first < entries.size(); first += width) {
    Vec& part = registers.emplace_back(broadcast(entries[first], static_cast<int>(width)));
    for (size_t k = 1; k < width; ++k) {
      part.ir = builder_of(index).CreateInsertElement(part.ir, entries[(first + k) % entries.size()].ir, k);
    }
  }
  if (entries.size() > kHalfRegister || index.function->target().isa != Isa::Avx2) return permute(registers, index);
  // On AMD's processors, picking within each half of a register is four times as fast as across them.
  const Vec table = bitcast(registers[0], DType::F32);
  const Vec picked = per_register({index}, [&](const Values& part) {
    llvm::Value* lanes =
        builder_of(index).CreateIntrinsic(intrinsic::x86_avx_vpermilvar_ps_256, {}, {table.ir, part[0]});
    return bitcast(same_type(table, lanes), DType::I32).ir;
  });
  return bitcast(picked, entries[0].dtype);
}

namespace avx512 {

Vec scale(const Vec& a, const Vec& power) {
  return apply_avx512(intrinsic::x86_avx512_mask_scalef_ps_512, intrinsic::x86_avx512_mask_scalef_pd_512, {a, power});
}

Vec exponent(const Vec& a) {
  return apply_avx512(intrinsic::x86_avx512_mask_getexp_ps_512, intrinsic::x86_avx512_mask_getexp_pd_512, {a});
}

Vec mantissa(const Vec& a) {
  constexpr int kFromOneAndNanIfNegative = 0b1100;
  return apply_avx512(intrinsic::x86_avx512_mask_getmant_ps_512, intrinsic::x86_avx512_mask_getmant_pd_512, {a},
                      kFromOneAndNanIfNegative);
}

}  // namespace avx512
}  // namespace spotweld::cpu
