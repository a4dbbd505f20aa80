// Loads and stores: whole, masked and scattered, with substitutes for the forms that the instruction set lacks.
#include <algorithm>
#include <bit>
#include <numeric>

#include "cpu/instructions.h"
#include "cpu/llvm/state.h"

namespace spotweld::cpu {
namespace {

constexpr int kFewestGatherLanes = 4;   // Two scalar loads beat a gather on every processor.
constexpr int kMostTableRegisters = 4;  // Four permutes and three blends still beat a gather, and leave registers.
constexpr int64_t kZeroBytes = int64_t{8} * kMostLanes;  // The widest load.

DType stored_type(DType dtype) { return dtype == DType::Bool ? DType::U8 : dtype; }
Pointer as_stored(const Pointer& p) { return {p.function, p.ir, stored_type(p.dtype), p.read_only}; }
llvm::Align alignment(const Pointer& p) { return llvm::Align(byte_size(p.dtype)); }
llvm::Type* type_at(const Pointer& p, int lanes) { return p.function->state().type(stored_type(p.dtype), lanes); }
bool has_avx512(const Pointer& p) { return p.function->target().emits_avx512(); }
bool has_gathers(const Pointer& p) { return p.function->target().isa != Isa::Neon && byte_size(p.dtype) >= 4; }
bool has_masked_moves(const Pointer& p) { return has_avx512(p) || has_gathers(p); }
Vec zeros_like(const Pointer& p, int lanes) { return p.function->constant(Scalar::of_int(p.dtype, 0), lanes); }

llvm::IRBuilder<>& builder_of(const Pointer& p) {
  ensure(p.ir != nullptr, "a pointer is used before it is defined");
  return p.function->state().builder;
}

// The address of each lane, or one address for a scalar offset.
llvm::Value* addresses(const Pointer& base, const Vec& offsets) {
  ensure(offsets.function == base.function && (offsets.dtype == DType::I32 || offsets.dtype == DType::I64),
         "offsets are I32 or I64");
  return builder_of(base).CreateGEP(type_at(base, 1), base.ir, offsets.ir);
}

Pointer moved_to(const Pointer& p, llvm::Value* address) { return {p.function, address, p.dtype, p.read_only}; }

Vec loaded(const Pointer& from, llvm::Instruction* access, int lanes) {
  if (from.read_only) {
    access->setMetadata(llvm::LLVMContext::MD_alias_scope, from.function->state().read_only_scope);
    if (llvm::isa<llvm::LoadInst>(access)) {
      access->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(access->getContext(), {}));
    }
  }
  return {from.function, access, from.dtype, lanes};
}

void stored(const Pointer& to, llvm::Instruction* access) {
  access->setMetadata(llvm::LLVMContext::MD_noalias, to.function->state().read_only_scope);
}

// How many leading lanes are on, if the mask is constant and no later lane is.
std::optional<int> prefix_length(const Vec& mask, int lanes) {
  ensure(lanes <= kMostLanes, "a memory access has at most 64 lanes");
  if (!mask) return lanes;
  ensure(mask.dtype == DType::Bool && (mask.lanes == 1 || mask.lanes == lanes), "a mask fits its access");
  if (!llvm::isa<llvm::Constant>(mask.ir)) return std::nullopt;
  int length = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    const std::optional<Scalar> on = constant_value(extract(mask, lane));
    if (!on || (on->as_int() != 0 && length++ != lane)) return std::nullopt;
  }
  return length;
}

// Whether a constant among the mask's conjuncts turns off all of these lanes.
bool are_off(const llvm::Value* mask, int first, int count) {
  if (const auto* both = llvm::dyn_cast<llvm::BinaryOperator>(mask);
      both != nullptr && both->getOpcode() == llvm::Instruction::And)
    return are_off(both->getOperand(0), first, count) || are_off(both->getOperand(1), first, count);
  const auto* constant = llvm::dyn_cast<llvm::Constant>(mask);
  for (int lane = first; constant != nullptr && lane < first + count; ++lane) {
    if (!constant->getAggregateElement(lane)->isNullValue()) return false;
  }
  return constant != nullptr;
}

// Calls `piece(first, count)` for the few runs, each a power of two, that make up `length` lanes.
void for_each_piece(int length, const std::function<void(int, int)>& piece) {
  for (int first = 0; first < length;) {
    const int count = static_cast<int>(std::bit_floor(static_cast<unsigned>(length - first)));
    piece(first, count);
    first += count;
  }
}

// Overwrites the lanes of `into` from `first` on with those of `part`.
Vec insert(const Vec& into, const Vec& part, int first) {
  llvm::IRBuilder<>& builder = cpu::builder_of(into);
  if (part.lanes == 1) return same_type(into, builder.CreateInsertElement(into.ir, part.ir, first));
  std::vector<int> picks(into.lanes, llvm::PoisonMaskElem);
  std::iota(picks.begin(), picks.begin() + part.lanes, 0);
  const Vec widened = same_type(into, builder.CreateShuffleVector(part.ir, picks));
  std::iota(picks.begin(), picks.end(), 0);
  std::iota(picks.begin() + first, picks.begin() + first + part.lanes, into.lanes);
  return shuffle(into, widened, picks);
}

// Where masked-off lanes read from, so that they need no branch.
llvm::Value* zero_memory(Function::State& state) {
  if (llvm::GlobalVariable* made = state.module.getNamedGlobal("zeros")) return made;
  auto* type = llvm::ArrayType::get(state.builder.getInt8Ty(), kZeroBytes);
  auto* zeros = new llvm::GlobalVariable(state.module, type, /*isConstant=*/true, llvm::GlobalValue::PrivateLinkage,
                                         llvm::Constant::getNullValue(type), "zeros");
  zeros->setAlignment(llvm::Align(kBufferAlignment));
  return zeros;
}

// Calls `access(lane, address)` for each lane that may be on. Those that turn out to be off get the address `spare`.
void for_each_lane(const Pointer& base, const Vec& offsets, const Vec& mask, const std::function<llvm::Value*()>& spare,
                   const std::function<void(int, const Pointer&)>& access) {
  llvm::IRBuilder<>& builder = builder_of(base);
  if (const std::optional<int> length = prefix_length(mask, offsets.lanes)) {
    for (int lane = 0; lane < *length; ++lane) access(lane, moved_to(base, addresses(base, extract(offsets, lane))));
    return;
  }
  llvm::Value* chosen =
      builder.CreateSelect(mask.ir, addresses(base, offsets), builder.CreateVectorSplat(offsets.lanes, spare()));
  for (int lane = 0; lane < offsets.lanes; ++lane) {
    access(lane, moved_to(base, builder.CreateExtractElement(chosen, lane)));
  }
}

}  // namespace

Pointer operator+(const Pointer& base, const Vec& elements) {
  ensure(elements.lanes == 1, "a pointer moves by a scalar");
  return moved_to(base, addresses(base, elements));
}

Pointer operator+(const Pointer& base, int64_t elements) {
  if (elements == 0) return base;
  llvm::IRBuilder<>& builder = builder_of(base);
  return moved_to(base, builder.CreateConstGEP1_64(type_at(base, 1), base.ir, elements));
}

Vec Function::load(const Pointer& from, int lanes, const Vec& mask) {
  llvm::IRBuilder<>& builder = builder_of(from);
  if (from.dtype == DType::Bool) return load(as_stored(from), lanes, mask) != 0;
  const std::optional<int> length = prefix_length(mask, lanes);
  llvm::Type* type = type_at(from, lanes);
  if (length == lanes) return loaded(from, builder.CreateAlignedLoad(type, from.ir, alignment(from)), lanes);

  Vec result = zeros_like(from, lanes);
  if (length && (!has_masked_moves(from) || std::popcount(static_cast<unsigned>(*length)) <= 1)) {
    for_each_piece(*length, [&](int first, int count) { result = insert(result, load(from + first, count), first); });
    return result;
  }
  if (mask.lanes == 1) return load(moved_to(from, builder.CreateSelect(mask.ir, from.ir, zero_memory(*state_))), lanes);
  // For AVX2, LLVM 19 can turn a register's share of a masked load into a plain load if all its lanes are known to be
  // off. So such registers are left out here.
  if (const int width = register_lanes(result);
      has_gathers(from) && !has_avx512(from) && lanes > width &&
      (are_off(mask.ir, 0, width) || are_off(mask.ir, lanes - width, width))) {
    for (int first = 0; first < lanes; first += width) {
      std::vector<int> picks(width);
      std::iota(picks.begin(), picks.end(), first);
      if (!are_off(mask.ir, first, width))
        result = insert(result, load(from + first, width, shuffle(mask, mask, picks)), first);
    }
    return result;
  }
  if (has_masked_moves(from)) {
    return loaded(from, builder.CreateMaskedLoad(type, from.ir, alignment(from), mask.ir, result.ir), lanes);
  }
  const Variable value = variable(result);
  const Vec partial = any(~mask);
  when(~partial, [&] { value.set(load(from, lanes)); });
  when(partial, [&] { value.set(gather(from, ramp(DType::I64, lanes), mask)); });
  return value.get();
}

void Function::store(const Pointer& to, const Vec& value, const Vec& mask) {
  llvm::IRBuilder<>& builder = builder_of(to);
  ensure(value.function == this && value.dtype == to.dtype, "a stored value has the dtype of its pointer");
  ensure(!to.read_only, "nothing is stored through a read-only pointer");
  if (mask.lanes > value.lanes) return store(to, broadcast(value, mask.lanes), mask);
  if (to.dtype == DType::Bool) return store(as_stored(to), convert(value, DType::U8), mask);
  const std::optional<int> length = prefix_length(mask, value.lanes);
  if (length == value.lanes) return stored(to, builder.CreateAlignedStore(value.ir, to.ir, alignment(to)));

  // AVX2's masked store takes tens of cycles on many processors, so plain ones replace it where they can.
  if (length && (!has_avx512(to) || std::popcount(static_cast<unsigned>(*length)) <= 1)) {
    return for_each_piece(*length, [&](int first, int count) {
      std::vector<int> picks(count);
      std::iota(picks.begin(), picks.end(), first);
      store(to + first, shuffle(value, value, picks));
    });
  }
  if (mask.lanes == 1) return when(mask, [&] { store(to, value); });
  if (has_masked_moves(to)) return stored(to, builder.CreateMaskedStore(value.ir, to.ir, alignment(to), mask.ir));
  const Vec partial = any(~mask);
  when(~partial, [&] { store(to, value); });
  when(partial, [&] { scatter(to, ramp(DType::I64, value.lanes), value, mask); });
}

Vec Function::gather(const Pointer& base, const Vec& offsets, const Vec& mask) {
  const int lanes = std::max(offsets.lanes, mask.lanes);
  if (lanes == 1) return load(base + offsets, 1, mask);
  if (base.dtype == DType::Bool) return gather(as_stored(base), offsets, mask) != 0;
  const Vec each = broadcast(offsets, lanes);
  Vec result = zeros_like(base, lanes);
  if (has_gathers(base) && prefix_length(mask, lanes).value_or(lanes) >= kFewestGatherLanes) {
    llvm::Value* on = mask ? broadcast(mask, lanes).ir : nullptr;
    llvm::Instruction* access = builder_of(base).CreateMaskedGather(type_at(base, lanes), addresses(base, each),
                                                                    alignment(base), on, result.ir);
    return loaded(base, access, lanes);
  }
  for_each_lane(
      base, each, mask, [&] { return zero_memory(*state_); },
      [&](int lane, const Pointer& address) { result = insert(result, load(address, 1), lane); });
  return result;
}

void Function::scatter(const Pointer& base, const Vec& offsets, const Vec& value, const Vec& mask) {
  ensure(value.function == this && value.dtype == base.dtype, "a stored value has the dtype of its pointer");
  ensure(!base.read_only, "nothing is stored through a read-only pointer");
  const int lanes = std::max({offsets.lanes, value.lanes, mask.lanes});
  if (lanes == 1) return store(base + offsets, value, mask);
  if (base.dtype == DType::Bool) return scatter(as_stored(base), offsets, convert(value, DType::U8), mask);
  const Vec each = broadcast(offsets, lanes);
  const Vec values = broadcast(value, lanes);
  if (has_avx512(base) && byte_size(base.dtype) >= 4 &&
      prefix_length(mask, lanes).value_or(lanes) >= kFewestGatherLanes) {
    llvm::Value* on = mask ? broadcast(mask, lanes).ir : nullptr;
    return stored(base, builder_of(base).CreateMaskedScatter(values.ir, addresses(base, each), alignment(base), on));
  }
  for_each_lane(
      base, each, mask, [&] { return state_->stack_slot(type_at(base, 1)); },
      [&](int lane, const Pointer& address) { store(address, extract(values, lane)); });
}

bool Function::holds_in_registers(DType dtype, int64_t length, int lanes) {
  return lanes >= kFewestGatherLanes && byte_size(dtype) <= 4 &&
         length <= int64_t{kMostTableRegisters} * register_lanes(ramp(DType::I32, lanes));
}

Vec Function::lookup(const Pointer& table, int64_t length, const Vec& offsets) {
  ensure(length > 0 && offsets.dtype == DType::I32, "a lookup has I32 offsets into a table with elements");
  const int width = register_lanes(offsets);
  if (!holds_in_registers(table.dtype, length, offsets.lanes)) return gather(table, offsets);
  // Narrow elements are widened, which like the loads happens once outside the loop.
  const DType bits = table.dtype == DType::BF16 || table.dtype == DType::F16 ? DType::I16 : stored_type(table.dtype);
  const Pointer words{this, table.ir, bits, table.read_only};
  std::vector<Vec> registers;
  for (int first = 0; first < length; first += width) {
    const Vec part = load(words + first, width, first_lanes(static_cast<int>(length) - first, width));
    registers.push_back(byte_size(bits) == 4 ? part : convert(part, DType::I32));
  }
  registers.resize(std::bit_ceil(registers.size()), Vec(registers.back()));
  return bitcast(convert(permute(registers, offsets), bits), table.dtype);
}

void Function::forget_loads() {
  state_->builder.CreateFence(llvm::AtomicOrdering::SequentiallyConsistent, llvm::SyncScope::SingleThread);
}

void Function::prefetch(const Pointer& address, int cache_level) {
  ensure(cache_level == 1 || cache_level == 2, "a prefetch is into the first or second cache level");
  llvm::IRBuilder<>& builder = builder_of(address);
  llvm::Value* for_reading = builder.getInt32(0);
  llvm::Value* locality = builder.getInt32(4 - cache_level);
  llvm::Value* data_cache = builder.getInt32(1);
  stored(address, builder.CreateIntrinsic(builder.getVoidTy(), llvm::Intrinsic::prefetch,
                                          {address.ir, for_reading, locality, data_cache}));
}

}  // namespace spotweld::cpu
