// State of its own, over a module's weights and code. Any number of threads may use a session: calls that touch its
// state take turns, while those of different sessions run at the same time.
#pragma once

#include <thread>

#include "weld/module.h"
#include "weld/state.h"

namespace spotweld::weld {

struct Results {
  const LoadedVariant* variant = nullptr;  // The one that ran.
  // One that is an argument or a view of one borrows its memory, unless the argument's strides allow no such view. One
  // that shows a weight or state is a copy.
  std::vector<Tensor> tensors = {};
};

class Session {
 public:
  explicit Session(std::shared_ptr<Module> module) : module_(std::move(module)), state_(module_->contents().state) {}
  Session(const Session& other);  // With the state as it is between two calls.
  Session& operator=(const Session&) = delete;

  const std::shared_ptr<Module>& module() const { return module_; }

  // `entry` is one of the module's. After an error the state is as before, but for what State::Transaction calls torn.
  Results run(const LoadedEntry& entry, std::span<const DLTensor> arguments, const Caller& caller = {});

  void reset();
  // These take positions in Contents::state.
  Tensor get(size_t position) const;
  void set(std::span<const std::pair<size_t, DLTensor>> values);  // All of them, or after an error none.
  // Copies of the tensors that may differ from the saved ones, between two calls.
  std::vector<std::pair<size_t, Tensor>> changes() const;

 private:
  class Turn;

  std::shared_ptr<Module> module_;
  State state_;
  mutable std::mutex mutex_;  // For the state. Whoever holds it has a ForkDelay too.
  mutable std::atomic<std::thread::id> holder_;
};

}  // namespace spotweld::weld
