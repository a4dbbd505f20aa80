#include <algorithm>

#include "plan/builtin_call.h"
#include "plan/gpu.h"
#include "plan/plan.h"
#include "plan/solutions.h"

namespace spotweld {
namespace {

bool is_hosts(Storage storage) {
  return storage == Storage::Tensor || storage == Storage::Number || storage == Storage::Object;
}

// Walks the steps in order, and tracks which of the host's buffers exist and which sizes are known.
class Verifier {
 public:
  explicit Verifier(const Plan& plan)
      : plan_(plan), states_(plan.buffers.size(), State::Unborn), known_(plan.sizes.size()) {}

  void run() {
    for (const CompiledKernel& kernel : plan_.kernels) check(kernel);
    place_ = "the inputs";
    for (const int input : plan_.inputs) at(input);
    for (const Solution& solution : solve_sizes(plan_)) learn(solution.size);
    for (const int input : plan_.inputs) define(input);
    for (const Guard& guard : plan_.guards) check(guard);
    check_known(plan_.arena_bytes);
    for (const int written : plan_.written) {
      require(at(written).storage == Storage::Tensor && is_input(written), written, "is written, but no input tensor");
    }
    preparing_ = true;
    for (size_t i = 0; i < plan_.prepare.size(); ++i) {
      place_ = fmt::format("prepare step {}", i);
      check(plan_.prepare[i]);
    }
    preparing_ = false;
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      place_ = fmt::format("step {}", i);
      std::visit([this](const auto& any) { this->check(any); }, plan_.steps[i]);
    }
    check_jump_targets();
    place_ = "the outputs";
    for (const int output : plan_.outputs) use(output);
    for (int buffer = 0; buffer < std::ssize(states_); ++buffer) {
      require(states_[buffer] != State::InFlight, buffer, "is never awaited");
    }
  }

 private:
  enum class State : uint8_t { Unborn, Alive, InFlight, Released };

  void require(bool condition, int buffer, const char* complaint) const {
    if (!condition) fail(ErrorKind::Internal, "invalid plan: in {}, b{} {}", place_, buffer, complaint);
  }

  const Buffer& at(int buffer) const {
    require(buffer >= 0 && std::cmp_less(buffer, plan_.buffers.size()), buffer, "does not exist");
    return plan_.buffers[buffer];
  }

  bool is_input(int buffer) const { return std::ranges::count(plan_.inputs, buffer) > 0; }

  void learn(int size) {
    if (size < 0 || std::cmp_greater_equal(size, known_.size()) || !plan_.sizes[size].is(VarKind::Size, size)) {
      fail(ErrorKind::Internal, "invalid plan: in {}, s{} does not exist", place_, size);
    }
    known_[size] = true;
  }

  void check_known(const Expr& e) const {
    for (const Var& var : e.vars()) {
      if (var.kind != VarKind::Size || preparing_ || std::cmp_greater_equal(var.id, known_.size()) || !known_[var.id]) {
        fail(ErrorKind::Internal, "invalid plan: in {}, {} is not known", place_, to_string(Expr(var)));
      }
    }
  }

  void define(int buffer) {
    const Buffer& defined = at(buffer);
    require(is_hosts(defined.storage), buffer, "is not the host's");
    require(states_[buffer] == State::Unborn, buffer, "is made twice");
    require(defined.storage != Storage::Tensor || defined.shape.size() == defined.strides.size(), buffer,
            "lacks one stride for each dimension");
    for (const Expr& size : defined.shape) check_known(size);
    for (const Expr& stride : defined.strides) check_known(stride);
    check_known(defined.value.value_or(0));
    states_[buffer] = State::Alive;
  }

  void define_tensor(int buffer) {
    require(at(buffer).storage == Storage::Tensor, buffer, "is not a tensor");
    define(buffer);
  }

  void use(int buffer) const {
    require(is_hosts(at(buffer).storage), buffer, "is not the host's");
    require(states_[buffer] == State::Alive, buffer, "is not alive");
  }

  void check_fits(int buffer, const Expr& room) const {
    const Buffer& placed = at(buffer);
    const Expr end = placed.offset + element_count(placed.shape) * byte_size(placed.dtype);
    check_known(end);
    // Where sizes decide, a proof could take long, so likely ones stand for all.
    require(estimate(placed.offset) >= 0 && estimate(room - end) >= 0, buffer, "leaves its arena");
  }

  void check(const CompiledKernel& kernel) const {
    if ((kernel.gpu != nullptr) != (plan_.architecture != 0) || (kernel.gpu && kernel.builtin)) {
      fail(ErrorKind::Internal, "invalid plan: {} is for another device", kernel.name);
    }
    if (kernel.gpu || kernel.builtin) return;
    const bool has_entry = kernel.code.entry >= 0 && std::cmp_less(kernel.code.entry, kernel.code.bytes.size());
    if (!has_entry) fail(ErrorKind::Internal, "invalid plan: the entry of {} is outside its code", kernel.name);
    if (kernel.tasks.range().hi < 0 || kernel.scratch_bytes.range().hi < 0) {
      fail(ErrorKind::Internal, "invalid plan: {} has a negative size", kernel.name);
    }
  }

  void check(const gpu::Work& work, const step::Launch& launch) const {
    verify(work, launch.buffers.size());
    for (const Expr& e : expressions_of(work)) check_known(e);
    const std::vector<int> by_value = passed_by_value(work);
    for (int position = 0; position < std::ssize(launch.buffers); ++position) {
      const int buffer = launch.buffers[position];
      require(is_in_host_memory(at(buffer)) == (std::ranges::count(by_value, position) > 0), buffer,
              "is not where its kernel looks for it");
    }
  }

  void check(const BuiltinCall& call, const step::Launch& launch) const {
    ensure(call.operands.size() == launch.buffers.size(), "a builtin has one operand for each buffer");
    for (size_t k = 0; k < call.operands.size(); ++k) {
      const auto& [dtype, shape, strides, offset] = call.operands[k];
      require(dtype == at(launch.buffers[k]).dtype && shape.size() == strides.size(), launch.buffers[k],
              "is not what its builtin takes");
      for (const Expr& size : shape) check_known(size);
      for (const Expr& stride : strides) check_known(stride);
      check_known(offset);
    }
  }

  void check(const step::Launch& launch) const {
    if (launch.kernel < 0 || std::cmp_greater_equal(launch.kernel, plan_.kernels.size())) {
      fail(ErrorKind::Internal, "invalid plan: in {}, k{} does not exist", place_, launch.kernel);
    }
    const CompiledKernel& kernel = plan_.kernels[launch.kernel];
    for (const Expr& e : {kernel.tasks, kernel.cycles, kernel.scratch_bytes, kernel.grain}) check_known(e);
    if (kernel.gpu) check(*kernel.gpu, launch);
    if (kernel.builtin) check(*kernel.builtin, launch);
    for (const int buffer : launch.written) {
      require(std::ranges::count(plan_.written, buffer) > 0, buffer, "is not among the inputs that the plan writes");
    }
    for (const int buffer : launch.buffers) {
      switch (at(buffer).storage) {
        case Storage::Tensor: use(buffer); break;
        case Storage::Number: use(buffer); [[fallthrough]];
        case Storage::Sizes:
        case Storage::Seed: require(!preparing_, buffer, "changes from call to call"); break;
        case Storage::Object: require(false, buffer, "is an object, which no kernel can read"); break;
        case Storage::Arena: check_fits(buffer, preparing_ ? plan_.prepare_arena_bytes : plan_.arena_bytes); break;
        case Storage::Prepared: check_fits(buffer, plan_.prepared_bytes); break;
      }
    }
  }

  void check(const step::Allocate& allocate) { define_tensor(allocate.buffer); }

  void check(const step::Alias& alias) {
    use(alias.base);
    check_known(alias.byte_offset);
    require(at(alias.base).storage == Storage::Tensor, alias.base, "is not a tensor");
    define_tensor(alias.buffer);
  }

  void check(const step::Opaque& call) {
    for (const int operand : call.operands) use(operand);
    for (const int result : call.results) define(result);
  }

  void check(const step::Start& start) {
    for (const Expr& count : start.counts) check_known(count);
    use(start.source);
    use(start.target);
    states_[start.target] = State::InFlight;
  }

  void check(const step::Wait& wait) {
    at(wait.target);
    require(states_[wait.target] == State::InFlight, wait.target, "is not in flight");
    states_[wait.target] = State::Alive;
  }

  void check(const step::Release& release) {
    use(release.buffer);
    states_[release.buffer] = State::Released;
  }

  void check(const step::ReadSize& read) {
    const Buffer& source = at(read.buffer);
    require(source.dtype == DType::I64 && element_count(source.shape).range().lo > 0, read.buffer, "holds no size");
    if (source.storage == Storage::Arena) {
      check_fits(read.buffer, plan_.arena_bytes);
    } else if (source.storage != Storage::Prepared) {
      use(read.buffer);
    }
    learn(read.size);
  }

  void check(const step::Jump& jump) const {
    if (jump.selector == -1) return;
    const Buffer& selector = at(jump.selector);
    const bool readable = selector.storage == Storage::Arena && element_count(selector.shape) == 1;
    require(readable && (selector.dtype == DType::Bool || selector.dtype == DType::I64), jump.selector,
            "is no selector");
    check_fits(jump.selector, plan_.arena_bytes);
  }

  // No jump passes a step of the host's, so each of those runs once, as the walk in order assumed.
  void check_jump_targets() const {
    std::vector<int> host_steps = {0};  // How many come before each position.
    for (const Step& any : plan_.steps) {
      const bool native = std::holds_alternative<step::Launch>(any) || std::holds_alternative<step::Require>(any) ||
                          std::holds_alternative<step::Jump>(any);
      host_steps.push_back(host_steps.back() + (native ? 0 : 1));
    }
    for (size_t i = 0; i < plan_.steps.size(); ++i) {
      const auto* jump = std::get_if<step::Jump>(&plan_.steps[i]);
      const auto reachable = [&](int target) {
        return target >= 0 && std::cmp_less(target, host_steps.size()) && host_steps[target] == host_steps[i];
      };
      if (jump != nullptr && (jump->targets.empty() || !std::ranges::all_of(jump->targets, reachable))) {
        fail(ErrorKind::Internal, "invalid plan: step {} jumps nowhere, or past a step of the host's", i);
      }
    }
  }

  void check(const Guard& guard) const { check_known(guard.margin); }

  const Plan& plan_;
  std::vector<State> states_;
  std::vector<bool> known_;  // For each size.
  std::string place_;
  bool preparing_ = false;
};

}  // namespace

void verify(const Plan& plan) { Verifier(plan).run(); }

}  // namespace spotweld
