// The tensors that one session's calls write. It has no lock of its own.
#pragma once

#include "weld/call.h"
#include "weld/entry.h"

namespace spotweld::weld {

// A tensor takes no memory until a call may write it, and one that was saved as zeros only for the pages that are
// written. Positions are those of `saved`, which must outlive it.
class State {
 public:
  explicit State(std::span<const SavedTensor> saved) : saved_(saved), slots_(saved.size()) {}

  State copy() const;
  // A copy in the CPU's memory, with the saved strides.
  Tensor get(size_t position) const;
  bool is_as_saved(size_t position) const { return !slots_[position].tensor.owner && !slots_[position].is_torn; }
  // A copy of `value` for `set`. Another type or device is a Guard error.
  Tensor conform(size_t position, const DLTensor& value) const;
  void set(size_t position, Tensor value) noexcept { slots_[position] = {std::move(value)}; }

  // The state during one call.
  class Transaction {
   public:
    // Gives the call its state, on the device where the plan wants it.
    Transaction(State& state, const LoadedVariant& variant, const Caller& caller, Call& call);

    // After an error, undoes what `begun` may have written. A tensor of which there is no copy is marked as torn, and
    // any use of it is an error until it is set.
    void roll_back(std::span<const step::Launch> begun) noexcept;

   private:
    State& state_;
    const LoadedVariant& variant_;
    std::vector<size_t> as_saved_;  // The positions of those that were as saved when the call began.
    std::vector<std::pair<size_t, Tensor>> backups_;
  };

 private:
  struct Slot {
    Tensor tensor = {};  // It has no owner while the value is the saved one.
    bool is_torn = false;
  };
  void check_whole(size_t position) const;
  Tensor allocate(size_t position) const;
  Tensor copy_from(size_t position, const std::byte* source) const;

  std::span<const SavedTensor> saved_;
  std::vector<Slot> slots_;
  void* stream_ = nullptr;  // Of the last call, if that ran on a GPU.
};

}  // namespace spotweld::weld
