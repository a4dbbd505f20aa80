#include "variant.h"

#include <algorithm>
#include <forward_list>
#include <utility>

#include "support/overloaded.h"

namespace spotweld::python {
namespace {

// From here on, looking for memory to reuse costs a few per cent of filling it.
constexpr int64_t kLargeResultBytes = 2 << 20;

// Cycles of kernels for which the GIL is released. Below this, getting it back could take far longer than they do.
constexpr int64_t kCyclesWithoutGil = 20'000;

}  // namespace

// The host of one call.
class Variant::Call final : public runtime::Host {
 public:
  explicit Call(const Variant& variant)
      : variant_(variant),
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
    int64_t bytes = byte_size(buffer.dtype);
    for (const Expr& size : buffer.shape) bytes *= size.value();
    const nb::handle allocator = bytes < kLargeResultBytes ? framework_.allocate : framework_.allocate_large;
    PyObject* tensor = PyObject_CallObject(allocator.ptr(), variant_.layouts_[allocate.buffer].ptr());
    if (tensor == nullptr) throw nb::python_error();
    return address_of(objects_[allocate.buffer].given = nb::steal(tensor));
  }

  void* alias(const step::Alias& alias) override {
    const Held& base = objects_[alias.base];
    return address_of(objects_[alias.buffer].given =
                          framework_.view(base.conformed.is_valid() ? base.conformed : base.given,
                                          alias.byte_offset.value(), variant_.layouts_[alias.buffer]));
  }

  void call(const step::Opaque& call, std::span<void*> addresses) override {
    const nb::object results = variant_.calls_[nb::int_(call.id)](list_of(call.operands));
    for (size_t i = 0; i < call.results.size(); ++i) {
      const int buffer = call.results[i];
      Held& held = objects_[buffer];
      held.given = results[i];
      if (!variant_.layouts_[buffer].is_valid()) continue;
      if (plan_.buffers[buffer].storage == Storage::Number) {
        addresses[buffer] = store_number(buffer);
      } else {
        held.conformed = framework_.conform(held.given, variant_.layouts_[buffer], call.name.c_str());
        addresses[buffer] = address_of(held.conformed);
      }
    }
  }

  void release(const step::Release& release) override { objects_[release.buffer] = {}; }
  int64_t draw_seed() override { return nb::cast<int64_t>(framework_.draw_seed()); }
  runtime::WorkspacePool& workspaces() override { return framework_.workspaces; }
  int thread_count() override { return framework_.openmp ? nb::cast<int>(framework_.thread_count()) : 1; }

  void fork_join(int threads, runtime::TeamBody body, void* context) override {
    if (framework_.openmp) {
      framework_.openmp->fork_join(threads, body, context);
    } else {
      body(context, 0, 1);
    }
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
  Framework& framework_;
  const Plan& plan_;
  std::vector<Held> objects_;
  std::vector<void*> addresses_;
  std::forward_list<uint64_t> numbers_;
  std::vector<int64_t> spill_;
  PyThreadState* released_ = nullptr;
};

Variant::Variant(std::shared_ptr<Framework> framework, std::shared_ptr<Program> program,
                 std::shared_ptr<PreparedSets> prepared, const nb::list& constants, nb::dict calls, nb::object finish)
    : framework_(std::move(framework)),
      program_(std::move(program)),
      prepared_(std::move(prepared)),
      calls_(std::move(calls)),
      finish_(std::move(finish)) {
  const Plan& plan = program_->executable.plan();
  for (const nb::handle constant : constants) constants_.push_back(nb::borrow(constant));
  for (const int buffer : program_->executable.prepare_inputs()) {
    weight_inputs_.push_back(std::ranges::find(plan.inputs, buffer) - plan.inputs.begin());
  }

  layouts_.resize(plan.buffers.size());
  const auto describe = [&](int buffer) {
    const Storage storage = plan.buffers[buffer].storage;
    if ((storage == Storage::Tensor || storage == Storage::Number) && !layouts_[buffer].is_valid()) {
      layouts_[buffer] = framework_->layout_of(plan.buffers[buffer]);
    }
  };
  const Overloaded describe_step{
      [&](const step::Launch& launch) { std::ranges::for_each(launch.buffers, describe); },
      [&](const step::Allocate& allocate) { describe(allocate.buffer); },
      [&](const step::Alias& alias) {
        describe(alias.base);
        describe(alias.buffer);
      },
      [](const step::Opaque&) {},
      [](const step::Release&) {},
  };
  for (const Step& any : plan.steps) std::visit(describe_step, any);
}

void Variant::check(int buffer, nb::handle object) const {
  const Buffer& expected = program_->executable.plan().buffers[buffer];
  if (expected.storage != Storage::Tensor) return;
  ensure(framework_->is_tensor(object), "a program takes a tensor where its caller has none");
  std::vector<int64_t> spill;
  const TensorView given = framework_->read(object, spill);
  bool same = given.element_bytes == byte_size(expected.dtype) && given.shape.size() == expected.shape.size();
  for (size_t i = 0; same && i < given.shape.size(); ++i) {
    same = expected.shape[i] == given.shape[i] &&
           (given.shape[i] == 1 || given.extent_bytes() == 0 || expected.strides[i] == given.strides[i]);
  }
  if (!same) fail(ErrorKind::Internal, "the program was compiled for another layout of '{}'", expected.name);
}

void Variant::check(std::span<const Argument> arguments) const {
  const std::vector<int>& inputs = program_->executable.plan().inputs;
  ensure(arguments.size() + constants_.size() == inputs.size(),
         "a program has another number of inputs than its caller");
  for (size_t i = 0; i < arguments.size(); ++i) check(inputs[i], arguments[i].object);
  for (size_t i = 0; i < constants_.size(); ++i) check(inputs[arguments.size() + i], constants_[i]);
}

nb::object Variant::run(std::span<const Argument> arguments) const {
  const runtime::Executable& executable = program_->executable;
  const Plan& plan = executable.plan();
  const auto input = [&](size_t position) -> Argument {
    if (position < arguments.size()) return arguments[position];
    const nb::handle constant = constants_[position - arguments.size()];
    if (plan.buffers[plan.inputs[position]].storage != Storage::Tensor) return {constant};
    std::vector<int64_t> spill;
    const TensorView view = framework_->read(constant, spill);
    return {constant, view.data, view.extent_bytes()};
  };
  Call call(*this);
  for (size_t i = 0; i < plan.inputs.size(); ++i) call.bind(plan.inputs[i], input(i));

  std::shared_ptr<const runtime::Prepared> prepared;
  if (!plan.prepare.empty()) {
    std::vector<Weight> weights;
    weights.reserve(weight_inputs_.size());
    for (const size_t position : weight_inputs_) {
      const Argument weight = input(position);
      weights.push_back({weight.object, weight.data, weight.bytes});
    }
    prepared = prepared_->find_or_prepare(weights, *framework_, [&] {
      ++program_->prepares;
      return executable.prepare(call.addresses(), call);
    });
  }

  ++program_->runs;
  const runtime::Prepared nothing;
  std::vector<int64_t> nanoseconds(program_->profiling ? executable.launches().size() : 0);
  executable.run(call.addresses(), prepared ? *prepared : nothing, call, nanoseconds);
  if (!nanoseconds.empty()) program_->profiles.push_back(std::move(nanoseconds));

  nb::list outputs = call.list_of(plan.outputs);
  if (finish_.is_none()) return outputs;
  nb::list given;
  for (const Argument& argument : arguments) given.append(argument.object);
  return finish_(given, outputs);
}

}  // namespace spotweld::python
