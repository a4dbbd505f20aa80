#include "variant.h"

#include <algorithm>
#include <forward_list>
#include <utility>

#include "plan/solutions.h"
#include "runtime/threads.h"
#include "support/overloaded.h"

namespace spotweld::python {
namespace {

// From here on, looking for memory to reuse costs a few per cent of filling it.
constexpr double kLargeResultBytes = 2 << 20;

// Cycles of kernels for which the GIL is released. Below this, getting it back could take far longer than they do.
constexpr int64_t kCyclesWithoutGil = 20'000;

}  // namespace

// The host of one call.
class Variant::Call final : public runtime::Host {
 public:
  Call(const Variant& variant, const runtime::Sizes& sizes)
      : variant_(variant),
        sizes_(sizes),
        framework_(*variant.framework_),
        plan_(variant.program_->executable.plan()),
        objects_(plan_.buffers.size()),
        addresses_(plan_.buffers.size()) {}

  std::span<void*> addresses() { return addresses_; }

  void bind(int buffer, const Argument& argument) {
    objects_[buffer].given = nb::borrow(argument.object);
    addresses_[buffer] = plan_.buffers[buffer].storage == Storage::Number ? store_number(buffer) : argument.data;
  }

  nb::list list_of(const std::vector<int>& buffers) const {
    nb::list list;
    for (const int buffer : buffers) list.append(objects_[buffer].given);
    return list;
  }

  void* allocate(const step::Allocate& allocate) override {
    const Buffer& buffer = plan_.buffers[allocate.buffer];
    auto bytes = static_cast<double>(byte_size(buffer.dtype));
    for (const Expr& size : buffer.shape) bytes *= static_cast<double>(sizes_(size));
    const nb::handle allocator = bytes < kLargeResultBytes ? framework_.allocate : framework_.allocate_large;
    PyObject* tensor = PyObject_CallObject(allocator.ptr(), layout(allocate.buffer).ptr());
    if (tensor == nullptr) throw nb::python_error();
    return address_of(objects_[allocate.buffer].given = nb::steal(tensor));
  }

  void* alias(const step::Alias& alias) override {
    const Held& base = objects_[alias.base];
    return address_of(objects_[alias.buffer].given =
                          framework_.view(base.conformed.is_valid() ? base.conformed : base.given,
                                          sizes_(alias.byte_offset), layout(alias.buffer)));
  }

  void call(const step::Opaque& call, std::span<void*> addresses) override {
    const nb::object work = variant_.calls_[nb::int_(call.id)];
    const nb::object results = nb::isinstance<Expr>(work) ? nb::object(nb::make_tuple(sizes_(nb::cast<Expr>(work))))
                                                          : work(list_of(call.operands));
    for (size_t i = 0; i < call.results.size(); ++i) {
      const int buffer = call.results[i];
      Held& held = objects_[buffer];
      held.given = results[i];
      if (!variant_.layouts_[buffer].is_valid()) continue;
      if (plan_.buffers[buffer].storage == Storage::Number) {
        addresses[buffer] = store_number(buffer);
      } else {
        held.conformed =
            framework_.conform(held.given, layout(buffer), call.name.c_str(), plan_.buffers[buffer].on_host);
        addresses[buffer] = address_of(held.conformed);
      }
    }
  }

  void begin_exchange() {
    if (!variant_.communicator_.is_none()) exchange_ = variant_.communicator_();
  }

  void start(const step::Start& start) override {
    nb::list members;
    for (const int member : start.members) members.append(member);
    nb::list counts;
    for (const Expr& count : start.counts) counts.append(sizes_(count));
    exchange_.attr("start")(start.target, members, counts, objects_[start.source].given, objects_[start.target].given);
  }

  void wait(const step::Wait& wait) override { exchange_.attr("wait")(wait.target); }
  void release(const step::Release& release) override { objects_[release.buffer] = {}; }
  void check_interrupt() override {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  int64_t draw_seed() override { return nb::cast<int64_t>(framework_.draw_seed()); }
  runtime::WorkspacePool& workspaces() override { return framework_.workspaces; }
  runtime::GpuPlace gpu() override { return framework_.gpu_place(); }
  std::shared_ptr<void> borrow(int64_t bytes) override { return framework_.borrow(bytes); }
  int thread_count() override { return std::min(nb::cast<int>(framework_.thread_count()), runtime::kMaxThreads); }

  void fork_join(int threads, runtime::TeamBody body, void* context) override {
    runtime::fork_join(framework_.openmp(), threads, body, context);
  }

  int simulated_threads() override { return variant_.program_->simulated_threads; }
  bool is_profiled() override { return framework_.is_profiled(); }

  void profile(const std::string& kernel, const std::function<void()>& launch) override {
    framework_.profiler_range(("spotweld::" + kernel).c_str(), nb::cpp_function([&] { launch(); }));
  }

  void enter_kernels(int64_t cycles) override {
    if (cycles >= kCyclesWithoutGil) released_ = PyEval_SaveThread();
  }

  void leave_kernels() override {
    if (released_ != nullptr) PyEval_RestoreThread(std::exchange(released_, nullptr));
  }

 private:
  struct Held {
    nb::object given;      // What the host returns and hands to opaque calls.
    nb::object conformed;  // For an opaque call's result, the same data in the layout that kernels expect.
  };

  nb::object layout(int buffer) const {
    const nb::object& known = variant_.layouts_[buffer];
    return known.is_none() ? framework_.layout_of(plan_.buffers[buffer], sizes_) : known;
  }

  void* address_of(nb::handle tensor) { return framework_.read(tensor, spill_).data; }

  // A Bool is read from the low byte.
  void* store_number(int buffer) {
    PyObject* number = objects_[buffer].given.ptr();
    const DType dtype = plan_.buffers[buffer].dtype;
    const Scalar value = is_float(dtype) ? Scalar::of_float(dtype, PyFloat_AsDouble(number))
                                         : Scalar::of_int(dtype, PyLong_AsLongLong(number));
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return &numbers_.emplace_front(value.bits());
  }

  const Variant& variant_;
  const runtime::Sizes& sizes_;
  Framework& framework_;
  const Plan& plan_;
  std::vector<Held> objects_;
  std::vector<void*> addresses_;
  std::forward_list<uint64_t> numbers_;
  std::vector<int64_t> spill_;
  nb::object exchange_;  // See spotweld/_compile/communicator.py.
  PyThreadState* released_ = nullptr;
};

Variant::Variant(std::shared_ptr<Framework> framework, std::shared_ptr<Program> program,
                 std::shared_ptr<PreparedSets> prepared, const nb::list& constants, nb::dict calls, nb::object finish,
                 nb::object communicator, nb::object watch, bool always_watched)
    : framework_(std::move(framework)),
      program_(std::move(program)),
      prepared_(std::move(prepared)),
      calls_(std::move(calls)),
      finish_(std::move(finish)),
      communicator_(std::move(communicator)),
      watch_(std::move(watch)),
      always_watched_(always_watched) {
  const Plan& plan = program_->executable.plan();
  for (const nb::handle constant : constants) constants_.push_back(nb::borrow(constant));
  for (const int buffer : program_->executable.prepare_inputs()) {
    weight_inputs_.push_back(std::ranges::find(plan.inputs, buffer) - plan.inputs.begin());
  }

  layouts_.resize(plan.buffers.size());
  const auto describe = [&](int buffer) {
    const Storage storage = plan.buffers[buffer].storage;
    if ((storage == Storage::Tensor || storage == Storage::Number) && !layouts_[buffer].is_valid()) {
      layouts_[buffer] = spotweld::is_sized(plan.buffers[buffer])
                             ? nb::none()
                             : nb::object(framework_->layout_of(plan.buffers[buffer], {}));
    }
  };
  const Overloaded describe_step{
      [&](const step::Launch& launch) { std::ranges::for_each(launch.buffers, describe); },
      [&](const step::Allocate& allocate) { describe(allocate.buffer); },
      [&](const step::Alias& alias) {
        describe(alias.base);
        describe(alias.buffer);
      },
      [&](const step::ReadSize& read) { describe(read.buffer); },
      [](const auto&) {},
  };
  for (const Step& any : plan.steps) std::visit(describe_step, any);
}

nb::handle Variant::input(std::span<const Argument> arguments, size_t position) const {
  return position < arguments.size() ? arguments[position].object : constants_[position - arguments.size()];
}

runtime::Sizes Variant::bind_sizes(std::span<const Argument> arguments) const {
  const Plan& plan = program_->executable.plan();
  if (plan.sizes.empty() && plan.guards.empty()) return {};
  std::vector<int64_t> spill;
  return program_->executable.binder().bind(plan, [&](size_t position) -> runtime::Given {
    const nb::handle object = input(arguments, position);
    if (plan.buffers[plan.inputs[position]].storage == Storage::Number) return {.number = nb::cast<int64_t>(object)};
    const TensorView view = framework_->read(object, spill);
    return {view.shape, view.strides};
  });
}

void Variant::check(std::span<const Argument> arguments) const {
  const Plan& plan = program_->executable.plan();
  ensure(arguments.size() + constants_.size() == plan.inputs.size(),
         "a program has another number of inputs than its caller");
  std::vector<int64_t> spill;
  for (size_t position = 0; position < plan.inputs.size(); ++position) {
    const Buffer& expected = plan.buffers[plan.inputs[position]];
    if (expected.storage != Storage::Tensor) continue;
    ensure(framework_->is_tensor(input(arguments, position)), "a program takes a tensor where its caller has none");
    const TensorView given = framework_->read(input(arguments, position), spill);
    ensure(given.element_bytes == byte_size(expected.dtype), "a program takes another dtype than its caller has");
    if (!spotweld::is_sized(expected))
      program_->executable.binder().check(plan, position, {given.shape, given.strides}, {});
  }
  // Last, since it also raises eager's errors, which mean nothing for arguments that the program is not made for.
  bind_sizes(arguments);
}

bool Variant::accepts(std::span<const Argument> arguments) const {
  try {
    check(arguments);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Internal) throw;
    return error.kind() != ErrorKind::Guard;  // Any other is eager's, and the run raises it again.
  }
  return true;
}

Argument Variant::read(nb::handle object, size_t position) const {
  const Plan& plan = program_->executable.plan();
  if (plan.buffers[plan.inputs.at(position)].storage != Storage::Tensor) return {object};
  std::vector<int64_t> spill;
  const TensorView view = framework_->read(object, spill);
  if (view.data == nullptr && view.extent_bytes() > 0) {
    fail(ErrorKind::Runtime, "'{}' has elements, but no memory is allocated for them",
         plan.buffers[plan.inputs[position]].name);
  }
  return {object, view.data, view.extent_bytes()};
}

nb::object Variant::call(const nb::args& objects) const {
  std::vector<Argument> arguments;
  for (const nb::handle object : objects) arguments.push_back(read(object, arguments.size()));
  check(arguments);
  return run(arguments);
}

nb::object Variant::run(std::span<const Argument> arguments, nb::object owner) const {
  const runtime::Executable& executable = program_->executable;
  const Plan& plan = executable.plan();
  const auto argument_at = [&](size_t position) {
    return position < arguments.size() ? arguments[position] : read(input(arguments, position), position);
  };
  runtime::Sizes sizes = bind_sizes(arguments);
  Call call(*this, sizes);
  for (size_t i = 0; i < plan.inputs.size(); ++i) call.bind(plan.inputs[i], argument_at(i));

  std::shared_ptr<const runtime::Prepared> prepared;
  if (!plan.prepare.empty()) {
    std::vector<Weight> weights;
    weights.reserve(weight_inputs_.size());
    for (const size_t position : weight_inputs_) {
      const Argument weight = argument_at(position);
      weights.push_back({weight.object, weight.data, weight.bytes});
    }
    prepared = prepared_->find_or_prepare(weights, *framework_, [&] {
      ++program_->prepares;
      return executable.prepare(call.addresses(), call);
    });
  }

  if (finish_.is_none()) owner.reset();
  ++program_->runs;
  call.begin_exchange();
  const runtime::Prepared nothing;
  std::vector<int64_t> nanoseconds(program_->profiling ? executable.launches().size() : 0);
  executable.run(call.addresses(), sizes, prepared ? *prepared : nothing, call, nanoseconds);
  if (!nanoseconds.empty()) program_->profiles.push_back(std::move(nanoseconds));

  nb::list outputs = call.list_of(plan.outputs);
  if (finish_.is_none()) return outputs;
  nb::list given;
  for (const Argument& argument : arguments) given.append(argument.object);
  return finish_(given, outputs);
}

}  // namespace spotweld::python
