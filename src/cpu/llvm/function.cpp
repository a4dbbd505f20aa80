// A kernel's frame, constants, control flow and calls.
#include <llvm/ADT/StringExtras.h>
#include <llvm/Bitcode/BitcodeWriter.h>
#include <llvm/IR/MDBuilder.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/raw_ostream.h>

#include <bit>
#include <limits>

#include "cpu/instructions.h"
#include "cpu/llvm/state.h"

namespace spotweld::cpu {
namespace {

// The parameters of a KernelFunction.
enum Parameter : uint8_t { kBuffers, kFirstTask, kEndTask, kScratch, kRoutines, kResumes };

constexpr int kNoFault = std::numeric_limits<int32_t>::max();
constexpr uint32_t kRareOdds = 1U << 20;  // Long enough odds that registers spill in the rare block and not before it.

void add_attributes(llvm::Function& kernel, const Target& target) {
  const Isa isa = target.isa;
  const bool dot_product = target.dot_product && !target.emulated;
  if (isa == Isa::Neon) {
    if (dot_product) kernel.addFnAttr("target-features", "+reserve-x18,+dotprod");  // It replaces the machine's list.
  } else {
    const bool wide = target.emits_avx512();
    std::string features = "+fast-gather";
    if (dot_product) features += wide ? ",+avx512vnni" : ",+avxvnni";
    if (wide && target.bfloat16) features += ",+avx512bf16";
    if (wide && target.amx) features += ",+amx-tile,+amx-int8,+amx-bf16";
    kernel.addFnAttr("target-cpu", wide ? "x86-64-v4" : "x86-64-v3");
    kernel.addFnAttr("target-features", features);
    kernel.addFnAttr("prefer-vector-width", wide ? "512" : "256");
    kernel.addFnAttr("min-legal-vector-width", wide ? "512" : "256");
  }
  kernel.addFnAttr("no-jump-tables", "true");
  kernel.addFnAttr("no-builtins");
  kernel.addFnAttr(llvm::Attribute::NoUnwind);
  kernel.addParamAttr(kScratch, llvm::Attribute::NoAlias);
  kernel.setAlignment(llvm::Align(kBufferAlignment));
}

// Reads an entry of the table of buffers or of routines.
llvm::Value* table_entry(llvm::IRBuilder<>& builder, llvm::Value* table, int position) {
  llvm::Type* pointer = builder.getPtrTy();
  llvm::LoadInst* entry = builder.CreateLoad(pointer, builder.CreateConstGEP1_64(pointer, table, position));
  entry->setMetadata(llvm::LLVMContext::MD_invariant_load, llvm::MDNode::get(builder.getContext(), {}));
  return entry;
}

llvm::CallInst* call_routine(Function::State& state, Routine routine, llvm::Type* result,
                             llvm::ArrayRef<llvm::Value*> arguments) {
  llvm::SmallVector<llvm::Type*> types;
  for (const llvm::Value* argument : arguments) types.push_back(argument->getType());
  llvm::Value* callee = table_entry(state.builder, state.kernel->getArg(kRoutines), static_cast<int>(routine));
  llvm::CallInst* call = state.builder.CreateCall(llvm::FunctionType::get(result, types, false), callee, arguments);
  call->setDoesNotThrow();
  call->addFnAttr(llvm::Attribute::WillReturn);
  return call;
}

llvm::Constant* constant_of(Function::State& state, const Scalar& value) {
  llvm::Type* type = state.type(value.dtype());
  if (type->isFloatingPointTy()) return llvm::ConstantFP::get(type, value.as_float());
  return llvm::ConstantInt::get(type, value.bits());
}

}  // namespace

llvm::Type* Function::State::type(DType dtype, int lanes) {
  ensure(lanes > 0 && std::has_single_bit(static_cast<unsigned>(lanes)), "a vector's length is a power of two");
  llvm::Type* element = dtype == DType::F32    ? builder.getFloatTy()
                        : dtype == DType::F64  ? builder.getDoubleTy()
                        : dtype == DType::Bool ? builder.getInt1Ty()
                                               : builder.getIntNTy(8 * byte_size(dtype));
  return lanes == 1 ? element : llvm::FixedVectorType::get(element, lanes);
}

llvm::Value* Function::State::stack_slot(llvm::Type* type) {
  return llvm::IRBuilder<>(kernel->getEntryBlock().getTerminator()).CreateAlloca(type);
}

Function::Function(const Target& target) : state_(std::make_unique<State>(target)) {
  State& s = *state_;
  llvm::Type* pointer = s.builder.getPtrTy();
  llvm::Type* task = s.type(DType::I64);
  auto* signature = llvm::FunctionType::get(s.type(DType::I32), {pointer, task, task, pointer, pointer, task}, false);
  s.kernel = llvm::Function::Create(signature, llvm::Function::ExternalLinkage, "kernel", s.module);
  add_attributes(*s.kernel, target);

  llvm::MDBuilder metadata(s.context);
  s.read_only_scope =
      llvm::MDNode::get(s.context, metadata.createAliasScope("read_only", metadata.createAliasScopeDomain("kernel")));

  // The first block collects what is valid everywhere: stack slots and the addresses of buffers.
  s.builder.SetInsertPoint(llvm::BasicBlock::Create(s.context, "", s.kernel));
  auto* body = llvm::BasicBlock::Create(s.context, "", s.kernel);
  s.builder.CreateBr(body);
  s.builder.SetInsertPoint(body);
  s.fault = variable(constant(Scalar::of_int(DType::I32, kNoFault)));
}

Function::~Function() = default;

const Target& Function::target() const { return state_->target; }

Pointer Function::buffer(int position, DType dtype, bool read_only) {
  llvm::Value*& address = state_->buffers[position];
  if (address == nullptr) {
    llvm::IRBuilder<> entry(state_->kernel->getEntryBlock().getTerminator());
    address = table_entry(entry, state_->kernel->getArg(kBuffers), position);
  }
  return {this, address, dtype, read_only};
}

Pointer Function::scratch(int64_t byte_offset, DType dtype) {
  llvm::IRBuilder<> entry(state_->kernel->getEntryBlock().getTerminator());
  return {this, entry.CreateConstGEP1_64(entry.getInt8Ty(), state_->kernel->getArg(kScratch), byte_offset), dtype};
}

Vec Function::first_task() { return {this, state_->kernel->getArg(kFirstTask)}; }
Vec Function::resumes() { return Vec{this, state_->kernel->getArg(kResumes)} != 0; }
Vec Function::end_task() { return {this, state_->kernel->getArg(kEndTask)}; }

Vec Function::constant(Scalar value, int lanes) {
  return broadcast({this, constant_of(*state_, value), value.dtype()}, lanes);
}

Vec Function::constants(std::span<const Scalar> lanes) {
  ensure(std::has_single_bit(lanes.size()), "a vector's length is a power of two");
  if (lanes.size() == 1) return constant(lanes[0]);
  llvm::SmallVector<llvm::Constant*, kMostLanes> elements;
  for (const Scalar& lane : lanes) {
    ensure(lane.dtype() == lanes[0].dtype(), "the lanes of a constant share a dtype");
    elements.push_back(constant_of(*state_, lane));
  }
  return {this, llvm::ConstantVector::get(elements), lanes[0].dtype(), static_cast<int>(lanes.size())};
}

Vec Function::ramp(DType dtype, int lanes) {
  std::vector<Scalar> values(lanes);
  for (int lane = 0; lane < lanes; ++lane) values[lane] = Scalar::of_int(dtype, lane);
  return constants(values);
}

Vec Function::first_lanes(int count, int lanes) { return ramp(DType::I32, lanes) < count; }

Variable Function::variable(const Vec& initial) {
  ensure(initial.function == this, "a variable starts from a value of its own function");
  const Variable made{same_type(initial, state_->stack_slot(initial.ir->getType()))};
  made.set(initial);
  return made;
}

Vec Variable::get() const {
  llvm::IRBuilder<>& builder = builder_of(slot);
  return same_type(slot, builder.CreateLoad(slot.function->state().type(slot.dtype, slot.lanes), slot.ir));
}

void Variable::set(const Vec& value) const {
  ensure(value.function == slot.function && value.dtype == slot.dtype, "a variable keeps its dtype");
  builder_of(slot).CreateStore(broadcast(value, slot.lanes).ir, slot.ir);
}

Vec Function::at_entry(const std::function<Vec()>& make) {
  const llvm::IRBuilder<>::InsertPointGuard here(state_->builder);
  state_->builder.SetInsertPoint(state_->kernel->getEntryBlock().getTerminator());
  return make();
}

void Function::loop(const Vec& begin, const Vec& end, const std::function<void(const Vec&)>& body) {
  for (const Vec* bound : {&begin, &end}) {
    ensure(bound->function == this && bound->dtype == DType::I64 && bound->lanes == 1, "loop bounds are scalar I64s");
  }
  if (const auto span = constant_value(end - begin); span && span->as_int() == 1) return body(begin);

  llvm::IRBuilder<>& builder = state_->builder;
  llvm::BasicBlock* before = builder.GetInsertBlock();
  auto* head = llvm::BasicBlock::Create(state_->context, "", state_->kernel);
  builder.CreateBr(head);
  builder.SetInsertPoint(head);
  llvm::PHINode* counter = builder.CreatePHI(begin.ir->getType(), 2);
  counter->addIncoming(begin.ir, before);
  body(same_type(begin, counter));

  llvm::Value* next = builder.CreateNSWAdd(counter, builder.getInt64(1));
  counter->addIncoming(next, builder.GetInsertBlock());
  auto* after = llvm::BasicBlock::Create(state_->context, "", state_->kernel);
  builder.CreateCondBr(builder.CreateICmpSLT(next, end.ir), head, after);
  builder.SetInsertPoint(after);
}

void Function::when(const Vec& condition, const std::function<void()>& body, bool rare) {
  ensure(condition.function == this && condition.dtype == DType::Bool && condition.lanes == 1,
         "a condition is a scalar Bool");
  llvm::IRBuilder<>& builder = state_->builder;
  auto* taken = llvm::BasicBlock::Create(state_->context, "", state_->kernel);
  auto* after = llvm::BasicBlock::Create(state_->context, "", state_->kernel);
  builder.CreateCondBr(condition.ir, taken, after,
                       rare ? llvm::MDBuilder(state_->context).createBranchWeights(1, kRareOdds) : nullptr);
  builder.SetInsertPoint(taken);
  body();
  builder.CreateBr(after);
  after->moveAfter(builder.GetInsertBlock());
  builder.SetInsertPoint(after);
}

void Function::report(const Vec& failed, int fault) {
  const Vec so_far = state_->fault.get();
  state_->fault.set(select(any(failed), min(so_far, like(so_far, fault)), so_far));
}

Vec Function::call(Routine routine, std::span<const Vec> operands) {
  State& s = *state_;
  int lanes = 1;
  for (const Vec& operand : operands) {
    ensure(operand.function == this && operand.dtype == DType::F64, "a math routine takes F64 operands");
    lanes = std::max(lanes, operand.lanes);
  }
  const auto call_once = [&](const std::function<Vec(size_t)>& operand) {
    llvm::SmallVector<llvm::Value*> arguments;
    for (size_t i = 0; i < operands.size(); ++i) arguments.push_back(operand(i).ir);
    llvm::CallInst* result = call_routine(s, routine, s.type(DType::F64), arguments);
    result->setDoesNotAccessMemory();
    return Vec{this, result, DType::F64};
  };
  if (lanes == 1) return call_once([&](size_t i) { return operands[i]; });

  // A loop over the lanes on the stack keeps the code small. Results replace the first operand.
  std::vector<Pointer> spilled;
  for (const Vec& operand : operands) {
    spilled.push_back({this, s.stack_slot(llvm::ArrayType::get(s.type(DType::F64), lanes)), DType::F64});
    store(spilled.back(), broadcast(operand, lanes));
  }
  loop(index(0), index(lanes), [&](const Vec& lane) {
    store(spilled[0] + lane, call_once([&](size_t i) { return load(spilled[i] + lane, 1); }));
  });
  return load(spilled[0], lanes);
}

void Function::call_sort(Routine routine, const Pointer& items, const Vec& length, const Vec& count) {
  call_routine(*state_, routine, state_->builder.getVoidTy(), {items.ir, length.ir, count.ir});
}

void Function::finish() {
  ensure(state_->fingerprint.empty(), "a function is finished once");
  const Vec fault = state_->fault.get();
  state_->builder.CreateRet(select(fault == kNoFault, like(fault, 0), fault + 1).ir);
  // Bitcode holds the whole module, as text would, but is written many times faster.
  std::string bitcode;
  llvm::raw_string_ostream stream(bitcode);
  llvm::WriteBitcodeToFile(state_->module, stream);
  state_->fingerprint = llvm::toHex(llvm::BLAKE3::hash(llvm::arrayRefFromStringRef(bitcode)), /*LowerCase=*/true);
}

std::string Function::fingerprint() const {
  ensure(!state_->fingerprint.empty(), "only a finished function has a fingerprint");
  return state_->fingerprint;
}

Vec patch(const Vec& usual, const Vec& where, const std::function<Vec()>& rare) {
  const Variable result = usual.function->variable(broadcast(usual, std::max(usual.lanes, where.lanes)));
  usual.function->when(any(where), [&] { result.set(select(where, rare(), usual)); }, /*rare=*/true);
  return result.get();
}

}  // namespace spotweld::cpu
