// Each struct is taken apart by a structured binding, so a new field does not compile until it is written here.
#include "plan/serialize.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <unordered_map>

#include "plan/builtin_call.h"
#include "plan/flat.h"
#include "plan/gpu.h"
#include "plan_generated.h"

namespace spotweld {
namespace {

using flatbuffers::Offset;
using stored::Operator;

// A value's position is its number in a file, so these lists only ever grow at the end.
constexpr std::array kStorages{Storage::Tensor, Storage::Number,   Storage::Object, Storage::Seed,
                               Storage::Arena,  Storage::Prepared, Storage::Sizes};
constexpr std::array kErrorKinds{ErrorKind::Unsupported, ErrorKind::Index, ErrorKind::Value, ErrorKind::Runtime,
                                 ErrorKind::Internal,    ErrorKind::Guard, ErrorKind::LinAlg};

using Passed = gpu::Parameter::Kind;
constexpr std::array kParameterKinds{Passed::Pointer, Passed::Value,  Passed::Size,
                                     Passed::Scratch, Passed::Status, Passed::FaultBase};
constexpr std::array kRoutines{LibraryRoutine::Matmul, LibraryRoutine::Convolution, LibraryRoutine::InputGradient,
                               LibraryRoutine::WeightGradient, LibraryRoutine::Attention};

// Limits that keep a malformed file from making the simplifier work for hours, or recurse off the stack.
constexpr size_t kMaxProductTerms = 1024;
constexpr size_t kMaxFactors = 256;
constexpr int kMaxExpressionDepth = 2048;

template <class Enum, size_t Count>
uint8_t number_in(const std::array<Enum, Count>& list, Enum value) {
  const auto found = std::ranges::find(list, value);
  ensure(found != list.end(), "each value of an enumeration has a number in the file");
  return static_cast<uint8_t>(found - list.begin());
}

template <class List>
const auto& item(const List& list, int64_t position, const char* what) {
  if (position < 0 || position >= std::ssize(list)) fail(ErrorKind::Value, "it has no {} number {}", what, position);
  return list[position];
}

DType dtype_numbered(uint8_t number) {
  if (number < kDTypes.size()) return kDTypes[number].dtype;
  fail(ErrorKind::Unsupported, "it uses dtype number {}, which this version of Spotweld does not know", number);
}

class Writer {
  using BufferKey = std::tuple<uint8_t, uint8_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, bool>;

  template <class T>
  auto write(const std::vector<T>& list) {
    std::vector<decltype(write(list[0]))> written;
    written.reserve(list.size());
    for (const T& one : list) written.push_back(write(one));
    return shared(written);
  }

  // A model's layers repeat their shapes, so equal lists of sizes are stored once, and so are empty lists.
  template <class T>
  Offset<flatbuffers::Vector<T>> shared(const std::vector<T>& list) {
    std::vector<uint32_t> key;
    if constexpr (std::is_same_v<T, uint32_t>) key = list;
    if (key.size() != list.size()) return out_.CreateVector(list);
    flatbuffers::uoffset_t& known = lists_[key];
    if (known == 0) known = out_.CreateVector(list).o;
    return known;
  }

 public:
  std::vector<std::byte> finish(const Plan& plan) {
    const auto& [buffers, inputs, outputs, written, kernels, prepare, steps, arena_bytes, prepare_arena_bytes,
                 prepared_bytes, sizes, guards, architecture] = plan;
    // The expressions come last, once all else has added its own.
    const std::tuple fields{write(buffers),        write(inputs),      write(outputs),
                            write(written),        write(kernels),     write(prepare),
                            write(steps),          write(arena_bytes), write(prepare_arena_bytes),
                            write(prepared_bytes), write(sizes),       write(guards),
                            write(architecture)};
    const auto create = [&](auto... field) {
      return stored::CreatePlan(out_, abi_, out_.CreateVector(expressions_), field...);
    };
    stored::FinishPlanBuffer(out_, std::apply(create, fields));
    const auto bytes = std::as_bytes(std::span(out_.GetBufferPointer(), out_.GetSize()));
    return {bytes.begin(), bytes.end()};
  }

 private:
  uint32_t add(Offset<stored::Expression> expression) {
    expressions_.push_back(expression);
    return static_cast<uint32_t>(expressions_.size() - 1);
  }

  uint32_t add(Operator op, int64_t a, int64_t b = 0) { return add(stored::CreateExpression(out_, op, a, b)); }

  Offset<stored::Expression> write(const Var& size) {
    ensure(size.kind == VarKind::Size, "a plan's only variables are sizes");
    return stored::CreateExpression(out_, Operator::Size, size.id, 0, size.range.lo, size.range.hi, size.example);
  }

  uint32_t fold(Operator op, std::span<const Expr> operands) {
    uint32_t result = write(operands[0]);
    for (const Expr& operand : operands.subspan(1)) result = add(op, result, write(operand));
    return result;
  }

  uint32_t add(const Expr& e) {
    switch (e.kind()) {
      case ExprKind::Constant: return add(Operator::Constant, e.value());
      case ExprKind::Var: return add(write(e.var()));
      case ExprKind::Sum: {
        uint32_t sum = write(Expr(e.offset()));
        for (const Term& term : e.terms()) {
          sum = add(Operator::Add, sum, fold(Operator::Multiply, std::array<Expr, 2>{term.factor, term.coefficient}));
        }
        return sum;
      }
      case ExprKind::Product: return fold(Operator::Multiply, e.operands());
      case ExprKind::FloorDiv: return fold(Operator::FloorDivide, e.operands());
      case ExprKind::Mod: return fold(Operator::Modulo, e.operands());
      case ExprKind::Min: return fold(Operator::Minimum, e.operands());
      case ExprKind::Max: break;
    }
    return fold(Operator::Maximum, e.operands());
  }

  uint32_t write(const Expr& e) {
    if (const auto known = positions_.find(e); known != positions_.end()) return known->second;
    return positions_.emplace(e, add(e)).first->second;
  }

  static int write(int number) { return number; }
  Offset<flatbuffers::String> write(const std::string& text) { return out_.CreateSharedString(text); }

  Offset<stored::Buffer> write(const Buffer& buffer) {
    const auto& [storage, dtype, shape, strides, offset, name, value, on_host] = buffer;
    const BufferKey key{number_in(kStorages, storage),
                        static_cast<uint8_t>(dtype),
                        write(shape).o,
                        write(strides).o,
                        write(offset),
                        write(name).o,
                        write(value ? Shape{*value} : Shape{}).o,
                        on_host};
    Offset<stored::Buffer>& known = buffers_[key];
    if (known.IsNull()) known = std::apply([&](auto... field) { return stored::CreateBuffer(out_, field...); }, key);
    return known;
  }

  Offset<stored::GpuParameter> write(const gpu::Parameter& parameter) {
    const auto& [kind, buffer, value, alignment, written] = parameter;
    return stored::CreateGpuParameter(out_, number_in(kParameterKinds, kind), buffer, write(value), alignment, written);
  }

  Offset<stored::GpuKernel> write(const gpu::Kernel& kernel) {
    const auto& [entry, cubin, ptx, blocks, threads, scratch_bytes, parameters] = kernel;
    return stored::CreateGpuKernel(out_, write(entry), out_.CreateVector(cubin), write(ptx), write(blocks), threads,
                                   write(scratch_bytes), write(parameters));
  }

  Offset<stored::LibraryOperand> write(const gpu::Operand& operand) {
    const auto& [dtype, shape, strides, offset] = operand;
    return stored::CreateLibraryOperand(out_, static_cast<uint8_t>(dtype), write(shape), write(strides), write(offset));
  }

  Offset<stored::LibraryCall> write(const gpu::LibraryCall& call) {
    const auto& [function, operands] = call;
    const auto& [routine, stride, dilation, padding, scale, causal, builtin, options] = function;
    const auto narrow = [&](const std::vector<int64_t>& list) {
      return write(std::vector<int>(list.begin(), list.end()));
    };
    return stored::CreateLibraryCall(out_, number_in(kRoutines, routine), narrow(stride), narrow(dilation),
                                     narrow(padding), scale, causal, write(operands));
  }

  Offset<stored::BuiltinCall> write(const BuiltinCall& call) {
    const auto& [options, operands] = call;
    abi_ = kKernelAbi;
    return stored::CreateBuiltinCall(out_, out_.CreateVector(options), write(operands));
  }

  template <class Table>
  static std::pair<stored::GpuWork, Offset<void>> as_work(Offset<Table> work) {
    constexpr stored::GpuWork kKind = stored::GpuWorkTraits<Table>::enum_value;
    return {kKind, work.Union()};
  }

  Offset<stored::Kernel> write(const CompiledKernel& kernel) {
    const auto& [name, code, tasks, cycles, scratch_bytes, on_gpu, builtin, grain] = kernel;
    const auto& [bytes, entry] = code;
    std::pair<stored::GpuWork, Offset<void>> work;
    if (on_gpu) work = std::visit([this](const auto& any) { return as_work(this->write(any)); }, on_gpu->any);
    return stored::CreateKernel(out_, write(name), out_.CreateVector(bytes), entry, write(tasks), write(cycles),
                                write(scratch_bytes), work.first, work.second, builtin ? write(*builtin) : 0,
                                grain == 1 ? 0 : write(std::vector{grain}));
  }

  Offset<stored::Fault> write(const Fault& fault) {
    const auto& [kind, message] = fault;
    if (kind == ErrorKind::LinAlg) abi_ = kKernelAbi;
    return stored::CreateFault(out_, number_in(kErrorKinds, kind), write(message));
  }

  Offset<stored::Launch> write(const step::Launch& launch) {
    const auto& [kernel, buffers, faults, written] = launch;
    return stored::CreateLaunch(out_, kernel, write(buffers), write(faults), write(written));
  }

  Offset<stored::Allocate> write(const step::Allocate& allocate) {
    const auto& [buffer] = allocate;
    return stored::CreateAllocate(out_, buffer);
  }

  Offset<stored::Alias> write(const step::Alias& alias) {
    const auto& [buffer, base, byte_offset] = alias;
    return stored::CreateAlias(out_, buffer, base, write(byte_offset));
  }

  Offset<stored::Opaque> write(const step::Opaque& call) {
    const auto& [id, name, operands, results] = call;
    return stored::CreateOpaque(out_, id, write(name), write(operands), write(results));
  }

  Offset<stored::Release> write(const step::Release& release) {
    const auto& [buffer] = release;
    return stored::CreateRelease(out_, buffer);
  }

  Offset<stored::ReadSize> write(const step::ReadSize& read) {
    const auto& [size, buffer, fault] = read;
    return stored::CreateReadSize(out_, size, buffer, write(fault));
  }

  Offset<stored::Jump> write(const step::Jump& jump) {
    const auto& [selector, targets] = jump;
    return stored::CreateJump(out_, selector, out_.CreateVector(targets));
  }

  Offset<stored::Start> write(const step::Start& start) {
    const auto& [name, members, counts, source, target] = start;
    return stored::CreateStart(out_, write(name), write(members), write(counts), source, target);
  }

  Offset<stored::Wait> write(const step::Wait& wait) {
    const auto& [target] = wait;
    return stored::CreateWait(out_, target);
  }

  Offset<stored::Guard> write(const Guard& guard) {
    const auto& [margin, fault] = guard;
    return stored::CreateGuard(out_, write(margin), write(fault));
  }

  template <class Table>
  Offset<stored::Step> as_step(Offset<Table> action) {
    return stored::CreateStep(out_, stored::ActionTraits<Table>::enum_value, action.Union());
  }

  // A template, so that a kind of step without a function of its own does not convert to a Step and end up here.
  Offset<stored::Step> write(const std::same_as<Step> auto& any) {
    return std::visit([this](const auto& action) { return this->as_step(this->write(action)); }, any);
  }

  flatbuffers::FlatBufferBuilder out_;
  uint32_t abi_ = 1;
  std::vector<Offset<stored::Expression>> expressions_;
  std::unordered_map<Expr, uint32_t> positions_;
  std::map<std::vector<uint32_t>, flatbuffers::uoffset_t> lists_;
  std::map<BufferKey, Offset<stored::Buffer>> buffers_;
};

class Reader {
  template <class Table>
  auto read(const flatbuffers::Vector<Offset<Table>>* list) {
    return flat::each(list, [this](const Table& table) { return this->read(table); });
  }

 public:
  Plan read(const stored::Plan& plan) {
    if (plan.expressions() != nullptr) {
      for (const stored::Expression* expression : *plan.expressions()) add(*expression);
    }
    return {read(plan.buffers()),        read(plan.inputs()),      read(plan.outputs()),
            read(plan.written()),        read(plan.kernels()),     read(plan.prepare()),
            read(plan.steps()),          expr(plan.arena_bytes()), expr(plan.prepare_arena_bytes()),
            expr(plan.prepared_bytes()), read(plan.sizes()),       read(plan.guards()),
            plan.architecture()};
  }

 private:
  static size_t degree(const Expr& e) {
    size_t most = 0;
    for (const Term& term : e.terms()) most = std::max(most, term.factor.operands().size());
    return most;
  }

  static Expr apply(Operator op, const Expr& a, const Expr& b) {
    switch (op) {
      case Operator::Constant:
      case Operator::Size: break;
      case Operator::Add: return a + b;
      case Operator::Multiply:
        if (a.terms().size() * b.terms().size() > kMaxProductTerms || degree(a) + degree(b) > kMaxFactors) {
          fail(ErrorKind::Value, "a product of sizes is too long");
        }
        return a * b;
      case Operator::FloorDivide: return floor_div(a, b);
      case Operator::Modulo: return mod(a, b);
      case Operator::Minimum: return min(a, b);
      case Operator::Maximum: return max(a, b);
    }
    fail(ErrorKind::Value, "an expression has an unknown operator");
  }

  static Var read(const stored::Expression& size) {
    if (size.a() < 0 || !std::in_range<int>(size.a()) || size.low() > size.high()) {
      fail(ErrorKind::Value, "a size variable is malformed");
    }
    return {VarKind::Size, static_cast<int>(size.a()), {size.low(), size.high()}, size.example()};
  }

  void add(const stored::Expression& node) {
    int depth = 0;
    if (node.op() == Operator::Constant) {
      expressions_.emplace_back(node.a());
    } else if (node.op() == Operator::Size) {
      expressions_.emplace_back(read(node));
    } else {
      expressions_.push_back(apply(node.op(), expr(node.a()), expr(node.b())));
      depth = 1 + std::max(depths_[node.a()], depths_[node.b()]);
      if (depth > kMaxExpressionDepth) fail(ErrorKind::Value, "a size is nested deeper than {}", kMaxExpressionDepth);
    }
    depths_.push_back(depth);
  }

  Expr expr(int64_t position) const { return item(expressions_, position, "expression"); }

  std::vector<Expr> exprs(const flatbuffers::Vector<uint32_t>* positions) const {
    std::vector<Expr> list;
    for (const uint32_t position : flat::items(positions)) list.push_back(expr(position));
    return list;
  }

  static std::vector<int> read(const flatbuffers::Vector<int>* numbers) { return flat::copy(numbers); }
  static std::string read(const flatbuffers::String* text) { return flat::text(text); }

  Buffer read(const stored::Buffer& buffer) {
    if (flat::items(buffer.shape()).size() > kMaxRank) fail(ErrorKind::Value, "a tensor has too many dimensions");
    const std::vector<Expr> value = exprs(buffer.value());
    return {item(kStorages, buffer.storage(), "storage"),
            dtype_numbered(buffer.dtype()),
            exprs(buffer.shape()),
            exprs(buffer.strides()),
            expr(buffer.offset()),
            read(buffer.name()),
            value.empty() ? std::nullopt : std::optional(value[0]),
            buffer.on_host()};
  }

  gpu::Parameter read(const stored::GpuParameter& parameter) const {
    return {item(kParameterKinds, parameter.kind(), "kind of parameter"), parameter.buffer(), expr(parameter.value()),
            parameter.alignment(), parameter.written()};
  }

  gpu::Operand read(const stored::LibraryOperand& operand) const {
    return {dtype_numbered(operand.dtype()), exprs(operand.shape()), exprs(operand.strides()), expr(operand.offset())};
  }

  std::shared_ptr<const gpu::Work> read_work(const stored::Kernel& any) {
    if (const stored::GpuKernel* kernel = any.gpu_as_GpuKernel()) {
      return std::make_shared<const gpu::Work>(gpu::Work{
          gpu::Kernel{read(kernel->entry()), flat::copy(kernel->cubin()), read(kernel->ptx()), expr(kernel->blocks()),
                      kernel->threads(), expr(kernel->scratch_bytes()), read(kernel->parameters())}});
    }
    const stored::LibraryCall* call = any.gpu_as_LibraryCall();
    if (call == nullptr) return nullptr;
    const auto widen = [](const flatbuffers::Vector<int>* list) {
      return std::vector<int64_t>(flat::items(list).begin(), flat::items(list).end());
    };
    const LibraryFunction function{item(kRoutines, call->routine(), "library routine"),

                                   widen(call->stride()),
                                   widen(call->dilation()),
                                   widen(call->padding()),
                                   call->scale(),
                                   call->causal()};
    return std::make_shared<const gpu::Work>(gpu::Work{gpu::LibraryCall{function, read(call->operands())}});
  }

  std::shared_ptr<const BuiltinCall> read_builtin(const stored::BuiltinCall* call) {
    if (call == nullptr) return nullptr;
    return std::make_shared<const BuiltinCall>(BuiltinCall{flat::copy(call->options()), read(call->operands())});
  }

  CompiledKernel read(const stored::Kernel& kernel) {
    const std::vector<Expr> grain = exprs(kernel.grain());
    return {read(kernel.name()),
            CodeImage{flat::copy(kernel.code()), kernel.entry()},
            expr(kernel.tasks()),
            expr(kernel.cycles()),
            expr(kernel.scratch_bytes()),
            read_work(kernel),
            read_builtin(kernel.builtin()),
            grain.empty() ? 1 : grain[0]};
  }

  static Fault read(const stored::Fault& fault) {
    return {item(kErrorKinds, fault.kind(), "kind of fault"), read(fault.message())};
  }

  step::Launch read(const stored::Launch& launch) {
    return {launch.kernel(), read(launch.buffers()), read(launch.faults()), read(launch.written())};
  }

  Guard read(const stored::Guard& guard) const { return {expr(guard.margin()), read(*guard.fault())}; }

  Step read(const stored::Step& any) {
    switch (any.action_type()) {
      case stored::Action::NONE: break;
      case stored::Action::Launch: return read(*any.action_as_Launch());
      case stored::Action::Allocate: return step::Allocate{any.action_as_Allocate()->buffer()};
      case stored::Action::Alias: {
        const stored::Alias& alias = *any.action_as_Alias();
        return step::Alias{alias.buffer(), alias.base(), expr(alias.byte_offset())};
      }
      case stored::Action::Opaque: {
        const stored::Opaque& call = *any.action_as_Opaque();
        return step::Opaque{call.id(), read(call.name()), read(call.operands()), read(call.results())};
      }
      case stored::Action::Release: return step::Release{any.action_as_Release()->buffer()};
      case stored::Action::ReadSize: {
        const stored::ReadSize& step = *any.action_as_ReadSize();
        return step::ReadSize{step.size(), step.buffer(), read(*step.fault())};
      }
      case stored::Action::Jump:
        return step::Jump{any.action_as_Jump()->selector(), read(any.action_as_Jump()->targets())};
      case stored::Action::Guard: return read(*any.action_as_Guard());
      case stored::Action::Start: {
        const stored::Start& start = *any.action_as_Start();
        return step::Start{read(start.name()), read(start.members()), exprs(start.counts()), start.source(),
                           start.target()};
      }
      case stored::Action::Wait: return step::Wait{any.action_as_Wait()->target()};
    }
    fail(ErrorKind::Value, "a step is of an unknown kind");
  }

  std::vector<Expr> expressions_;
  std::vector<int> depths_;
};

}  // namespace

std::vector<std::byte> serialize(const Plan& plan) { return Writer().finish(plan); }

Plan deserialize(std::span<const std::byte> bytes) {
  const std::vector<std::byte> aligned(bytes.begin(), bytes.end());
  const auto& root = flat::verified_root<stored::Plan>(aligned, stored::PlanIdentifier());
  if (root.kernel_abi() < 1 || root.kernel_abi() > kKernelAbi) {
    fail(ErrorKind::Unsupported,
         "its kernels follow version {} of the calling convention, and this Spotweld version {}", root.kernel_abi(),
         kKernelAbi);
  }
  try {
    Plan plan = Reader().read(root);
    verify(plan);
    return plan;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Unsupported) throw;
    // What would be a bug in a plan from the compiler is bad input here.
    throw Error(ErrorKind::Value, error.what());
  }
}

}  // namespace spotweld
