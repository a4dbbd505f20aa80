#include "driver/assemble.h"

#include <algorithm>

#include "driver/memory.h"
#include "graph/attributes.h"
#include "graph/complex.h"
#include "loops/analysis.h"
#include "plan/abi.h"
#include "plan/builtin_call.h"
#include "plan/gpu.h"
#include "support/overloaded.h"

namespace spotweld {
namespace {

using loops::Origin;
using Control = loops::ControlStep::Kind;

constexpr int64_t kBuiltinCyclesPerElement = 50;  // It only tells the host whether a call is long.

std::vector<int> buffers_used(const loops::Task& task) {
  std::vector<int> buffers = buffers_read(task);
  for (const int buffer : buffers_written(task)) buffers.push_back(buffer);
  return buffers;
}

bool prepares(const loops::Task& task) {
  const auto* kernel = std::get_if<loops::Kernel>(&task);
  return kernel != nullptr && kernel->prepare;
}

std::string name_of(const loops::LibraryStep& call) {
  const LibraryFunction& function = call.function;
  if (function.routine != LibraryRoutine::Matmul) return fmt::format("cudnn_{}", function.name());
  if (call.operands.size() == 2) return "cublas_matmul";
  return call.operands[2].shape.size() == 1 ? "cublas_matmul_bias" : "cublas_matmul_add";
}

class Assembler {
 public:
  explicit Assembler(const loops::Program& program)
      : program_(program), numbers_(program.buffers.size(), -1), uses_(program.buffers.size()) {
    for (int time = 0; time < std::ssize(program.tasks); ++time) {
      for (const int buffer : buffers_used(program.tasks[time])) {
        Use& use = uses_[buffer];
        if (use.first < 0) use.first = time;
        use.last = time;
        use.per_call |= !prepares(program.tasks[time]);
      }
    }
    for (const int buffer : program.outputs) uses_[buffer].returned = true;
    widen_around_regions();
  }

  Plan run(Code code) {
    plan_.architecture = code.architecture;
    plan_.kernels = std::move(code.kernels);
    plan_.inputs = numbers(program_.inputs);
    declare_sizes();
    auto launch = code.launches.begin();
    std::vector<std::vector<int>> changes(program_.tasks.size());  // The buffers whose lives begin or end there.
    for (int buffer = 0; buffer < std::ssize(uses_); ++buffer) {
      const Use& use = uses_[buffer];
      if (use.first >= 0) changes[use.first].push_back(buffer);
      if (use.last > use.first) changes[use.last].push_back(buffer);
    }
    for (int time = 0; time < std::ssize(program_.tasks); ++time) {
      const loops::Task& task = program_.tasks[time];
      const std::vector<int>& used = changes[time];
      for (const int buffer : used) {
        if (is_allocated(buffer) && uses_[buffer].first == time) allocate(buffer);
      }
      std::visit(
          Overloaded{
              [&](const loops::Kernel& kernel) { add_launch(kernel, std::move(*launch++)); },
              [&](const loops::AliasStep& alias) {
                plan_.steps.emplace_back(step::Alias{number(alias.buffer), number(alias.base), alias.byte_offset});
              },
              [&](const loops::OpaqueStep& call) {
                plan_.steps.emplace_back(
                    step::Opaque{call.id, call.name, numbers(call.operands), numbers(call.results)});
              },
              [&](const loops::LibraryStep& call) { add_library_call(call); },
              [&](const loops::CollectiveStep& collective) { add_collective_step(collective); },
              [&](const loops::ControlStep& control) { add_jumps(control); },
              [&](const loops::SizeStep& size) { add_size_step(size); },
          },
          task);
      for (const int buffer : used) {
        const bool made = is_allocated(buffer) || origin(buffer) == Origin::Aliased || origin(buffer) == Origin::Opaque;
        if (made && uses_[buffer].last == time && !uses_[buffer].returned) {
          plan_.steps.emplace_back(step::Release{number(buffer)});
        }
      }
    }
    for (const int buffer : program_.outputs) {
      if (origin(buffer) == Origin::Placed && numbers_[buffer] < 0) allocate(buffer);  // It is empty.
      plan_.outputs.push_back(number(buffer));
    }
    lay_out();
    return std::move(plan_);
  }

 private:
  struct Use {
    int first = -1;
    int last = -1;
    bool per_call = false;
    bool returned = false;
  };

  // What a loop reads from outside must last through all its iterations, and the host is never called within a region.
  void widen_around_regions() {
    std::vector<int> open;
    for (int end = 0; end < std::ssize(program_.tasks); ++end) {
      const auto* control = std::get_if<loops::ControlStep>(&program_.tasks[end]);
      if (control == nullptr || control->kind == Control::NextArm) continue;
      if (control->kind == Control::Branch || control->kind == Control::Loop) {
        open.push_back(end);
        continue;
      }
      const int begin = open.back();
      open.pop_back();
      for (int buffer = 0; buffer < std::ssize(uses_); ++buffer) {
        Use& use = uses_[buffer];
        if (use.last <= begin || use.first > end) continue;
        const bool hosted = origin(buffer) != Origin::Temporary || is_allocated(buffer);
        if (hosted) use.first = std::min(use.first, begin);
        if (hosted || (control->kind == Control::EndLoop && use.first <= begin)) use.last = std::max(use.last, end);
      }
    }
  }

  void declare_sizes() {
    const auto declare = [&](const Expr& e) {
      for (const Var& size : e.vars()) {
        while (std::ssize(plan_.sizes) <= size.id)
          plan_.sizes.push_back({VarKind::Size, static_cast<int>(plan_.sizes.size())});
        plan_.sizes[size.id] = size;
      }
    };
    for (const Buffer& input : plan_.buffers) {
      std::ranges::for_each(input.shape, declare);
      std::ranges::for_each(input.strides, declare);
      declare(input.value.value_or(0));
    }
    for (const loops::Task& task : program_.tasks) {
      if (const auto* size = std::get_if<loops::SizeStep>(&task)) declare(size->value);
    }
    for (const auto& [margin, fault] : program_.guards) plan_.guards.push_back({margin, fault});
    // The others are eager's errors, which mean nothing for sizes that the program is not made for.
    std::ranges::stable_sort(plan_.guards, {}, [](const Guard& guard) { return guard.fault.kind != ErrorKind::Guard; });
    if (plan_.sizes.empty() || on_gpu()) return;
    sizes_buffer_ = static_cast<int>(plan_.buffers.size());
    plan_.buffers.push_back({Storage::Sizes, DType::I64});
  }

  void add_collective_step(const loops::CollectiveStep& collective) {
    const auto& [start, source, target, waits] = collective;
    if (waits) {
      plan_.steps.emplace_back(step::Wait{number(target)});
    } else {
      const std::string name(op::names_of(start.pattern)[static_cast<size_t>(start.pattern)]);
      plan_.steps.emplace_back(step::Start{name, start.members, start.counts, number(source), number(target)});
    }
  }

  void add_size_step(const loops::SizeStep& size) {
    if (size.buffer < 0) {
      plan_.steps.emplace_back(step::Require{size.value, size.fault});
    } else {
      plan_.steps.emplace_back(step::ReadSize{size.value.var().id, number(size.buffer), size.fault});
    }
  }

  void add_jumps(const loops::ControlStep& control) {
    const int here = static_cast<int>(plan_.steps.size());
    const auto targets = [&](int jump) -> std::vector<int>& { return std::get<step::Jump>(plan_.steps[jump]).targets; };
    switch (control.kind) {
      case Control::Branch:
      case Control::Loop:
        open_jumps_.push_back({here});
        plan_.steps.emplace_back(step::Jump{number(control.selector), {here + 1}});
        return;
      case Control::NextArm:
        plan_.steps.emplace_back(step::Jump{});
        targets(open_jumps_.back()[0]).push_back(here + 1);
        open_jumps_.back().push_back(here);
        return;
      case Control::EndBranch:
        for (const int leave : std::span(open_jumps_.back()).subspan(1)) targets(leave) = {here};
        break;
      case Control::EndLoop: {
        const int entry = open_jumps_.back()[0];
        targets(entry) = {here + 1, entry + 1};
        plan_.steps.emplace_back(step::Jump{number(control.selector), {here + 1, entry + 1}});
      }
    }
    open_jumps_.pop_back();
  }

  bool on_gpu() const { return plan_.architecture != 0; }
  Origin origin(int buffer) const { return program_.buffers[buffer].origin; }
  // The arena is laid out before anything runs, so the host also makes the temporaries whose size depends on data.
  bool is_allocated(int buffer) const {
    return origin(buffer) == Origin::Placed ||
           (origin(buffer) == Origin::Temporary && depends_on_data(program_, program_.buffers[buffer].length));
  }
  void allocate(int buffer) { plan_.steps.emplace_back(step::Allocate{number(buffer)}); }

  Storage storage(int id) const {
    const loops::Buffer& buffer = program_.buffers[id];
    if (buffer.origin == Origin::Seed) return Storage::Seed;
    if (is_allocated(id) && buffer.origin == Origin::Temporary) return Storage::Tensor;
    if (buffer.origin == Origin::Temporary)
      return buffer.constant && uses_[id].per_call ? Storage::Prepared : Storage::Arena;
    switch (buffer.type.form) {
      case Form::Tensor: return Storage::Tensor;
      case Form::Number: return Storage::Number;
      case Form::Object: break;
    }
    return Storage::Object;
  }

  // The plan has only the buffers that something uses.
  int number(int id) {
    if (numbers_[id] >= 0) return numbers_[id];
    const loops::Buffer& buffer = program_.buffers[id];
    const Type type = as_the_host_sees(buffer.type);
    Buffer& added =
        plan_.buffers.emplace_back(Buffer{storage(id), type.dtype, type.shape, {}, 0, buffer.name, buffer.value});
    added.on_host = on_gpu() && added.storage == Storage::Tensor && is_passed_by_value(buffer);
    if (buffer.origin == Origin::Temporary) {
      added.shape = {buffer.length};
      if (is_allocated(id)) added.strides = {1};
    } else if (type.layout) {
      added.strides = type.layout->strides;
    }
    return numbers_[id] = static_cast<int>(plan_.buffers.size()) - 1;
  }

  std::vector<int> numbers(std::vector<int> ids) {
    for (int& id : ids) id = number(id);
    return ids;
  }

  void add_launch(const loops::Kernel& kernel, step::Launch launch) {
    launch.buffers = numbers(std::move(launch.buffers));
    for (const int buffer : buffers_written(kernel)) {
      if (origin(buffer) != Origin::Input) continue;
      launch.written.push_back(number(buffer));
      if (std::ranges::count(plan_.written, number(buffer)) == 0) plan_.written.push_back(number(buffer));
    }
    if (kernel.prepare) {
      plan_.prepare.push_back(std::move(launch));
    } else {
      if (sizes_buffer_) launch.buffers.push_back(*sizes_buffer_);
      plan_.steps.emplace_back(std::move(launch));
    }
  }

  // Calls that differ only in their buffers share a kernel, and so all that the library works out for it.
  void add_library_call(const loops::LibraryStep& call) {
    gpu::LibraryCall made{call.function};
    step::Launch launch;
    for (const auto* list : {&call.operands, &call.results}) {
      for (const auto& [buffer, shape, layout] : *list) {
        made.operands.push_back({program_.buffers[buffer].type.dtype, shape, layout.strides, layout.offset});
        launch.buffers.push_back(number(buffer));
      }
    }
    if (call.function.is_builtin()) {
      launch.kernel = static_cast<int>(plan_.kernels.size());
      const Expr cycles = element_count(made.operands[0].shape) * kBuiltinCyclesPerElement;
      plan_.kernels.push_back({.name = call.function.builtin,
                               .cycles = cycles,
                               .builtin = std::make_shared<const BuiltinCall>(
                                   BuiltinCall{call.function.options, std::move(made.operands)})});
      plan_.steps.emplace_back(std::move(launch));
      return;
    }
    const auto work = std::make_shared<const gpu::Work>(gpu::Work{std::move(made)});
    const auto known = std::ranges::find_if(plan_.kernels, [&](const auto& kernel) { return *kernel.gpu == *work; });
    launch.kernel = static_cast<int>(known - plan_.kernels.begin());
    if (known == plan_.kernels.end()) plan_.kernels.push_back({.name = name_of(call), .gpu = work});
    plan_.steps.emplace_back(std::move(launch));
  }

  // Lays out the temporaries that `accept` takes in one arena, and returns its size.
  template <class Accept>
  Expr lay_out(const Accept& accept, bool forever) {
    const int64_t alignment = on_gpu() ? gpu::kBufferAlignment : kBufferAlignment;
    std::vector<int> ids;
    std::vector<Lifetime> lifetimes;
    for (int id = 0; id < std::ssize(numbers_); ++id) {
      const loops::Buffer& buffer = program_.buffers[id];
      if (numbers_[id] < 0 || buffer.origin != Origin::Temporary || is_allocated(id) || !accept(buffer, uses_[id]))
        continue;
      const Expr bytes = ceil_div(buffer.length * byte_size(buffer.type.dtype), alignment) * alignment;
      ids.push_back(id);
      lifetimes.push_back({bytes, forever ? 0 : uses_[id].first, forever ? 0 : uses_[id].last});
    }
    const ArenaLayout layout = plan_memory(lifetimes);
    for (size_t k = 0; k < ids.size(); ++k) plan_.buffers[numbers_[ids[k]]].offset = layout.offsets[k];
    return layout.bytes;
  }

  void lay_out() {
    plan_.arena_bytes = lay_out([](const auto& buffer, const Use&) { return !buffer.constant; }, false);
    plan_.prepare_arena_bytes =
        lay_out([](const auto& buffer, const Use& use) { return buffer.constant && !use.per_call; }, false);
    plan_.prepared_bytes =
        lay_out([](const auto& buffer, const Use& use) { return buffer.constant && use.per_call; }, true);
  }

  const loops::Program& program_;
  std::vector<int> numbers_;  // Each buffer's number in the plan.
  std::vector<Use> uses_;
  std::vector<std::vector<int>> open_jumps_;  // For each open region, the steps that enter it and that leave its arms.
  std::optional<int> sizes_buffer_;
  Plan plan_;
};

}  // namespace

Plan assemble(const loops::Program& program, Code code) { return Assembler(program).run(std::move(code)); }

}  // namespace spotweld
