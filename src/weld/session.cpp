#include "weld/session.h"

#include "weld/fork_gate.h"

namespace spotweld::weld {
namespace {

Results results_of(const LoadedVariant& variant, Call& call, const Arguments& arguments) {
  const std::vector<int>& buffers = variant.plan().outputs;
  Results results{&variant};
  results.tensors.reserve(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    Tensor tensor = call.tensor(buffers[i]);
    if (const std::optional<size_t> position = variant.argument_behind(i)) {
      const bool is_itself = variant.base_of(i) == buffers[i];
      tensor = is_itself ? arguments.given(*position) : arguments.as_view_of_given(*position, tensor);
    } else if (variant.shows_saved_tensor(i)) {
      tensor = call.copy_to_device(tensor);
    }
    results.tensors.push_back(std::move(tensor));
  }
  return results;
}

}  // namespace

// The sole use of a session's state.
class Session::Turn {
 public:
  explicit Turn(const Session& session) : session_(session) {
    if (session.holder_ == std::this_thread::get_id()) {
      fail(ErrorKind::Guard, "the session is in the middle of a call on this thread, so its state cannot be used");
    }
    session.mutex_.lock();
    session.holder_ = std::this_thread::get_id();
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    session_.holder_ = std::thread::id();
    session_.mutex_.unlock();
  }

 private:
  ForkDelay delay_;
  const Session& session_;
};

Session::Session(const Session& other) : Session(other.module_) {
  const Turn turn(other);
  state_ = other.state_.copy();
}

Results Session::run(const LoadedEntry& entry, std::span<const DLTensor> arguments, const Caller& caller) {
  auto [variant, checked] = entry.choose(arguments);
  Call call(variant.plan(), checked.sizes(), caller, module_->workspaces(),
            caller.place.value_or(runtime::GpuPlace{checked.gpu().value_or(0)}));
  if (const auto& calls = module_->contents().calls; !calls.empty()) call.expect(calls);
  for (size_t i = 0; i < arguments.size(); ++i) call.bind(variant.plan().inputs[i], checked.for_kernels(i));
  const runtime::Prepared& prepared = module_->bind_weights(variant, caller, call);

  std::optional<Turn> turn;
  std::optional<State::Transaction> transaction;
  if (!variant.state().empty()) {
    turn.emplace(*this);
    transaction.emplace(state_, variant, caller, call);
  }
  bool has_run = false;
  try {
    variant.executable().run(call.addresses(), checked.sizes(), prepared, call);
    has_run = true;
    checked.write_back();
    return results_of(variant, call, checked);
  } catch (...) {
    if (transaction) transaction->roll_back(has_run ? variant.executable().launches() : call.abandoned());
    throw;
  }
}

void Session::reset() {
  State fresh(module_->contents().state);
  const Turn turn(*this);
  std::swap(state_, fresh);
}

Tensor Session::get(size_t position) const {
  const Turn turn(*this);
  return state_.get(position);
}

void Session::set(std::span<const std::pair<size_t, DLTensor>> values) {
  const Turn turn(*this);
  std::vector<Tensor> copies;
  copies.reserve(values.size());
  for (const auto& [position, value] : values) copies.push_back(state_.conform(position, value));
  for (size_t k = 0; k < values.size(); ++k) state_.set(values[k].first, std::move(copies[k]));
}

std::vector<std::pair<size_t, Tensor>> Session::changes() const {
  const Turn turn(*this);
  std::vector<std::pair<size_t, Tensor>> changed;
  for (size_t position = 0; position < module_->contents().state.size(); ++position) {
    if (!state_.is_as_saved(position)) changed.emplace_back(position, state_.get(position));
  }
  return changed;
}

}  // namespace spotweld::weld
