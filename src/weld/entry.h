// An entry with its code loaded, and the choice among its variants.
#pragma once

#include <span>
#include <vector>

#include "runtime/executable.h"
#include "weld/arguments.h"
#include "weld/contents.h"

namespace spotweld::weld {

class LoadedVariant {
 public:
  // One of the plan's inputs that is a weight or state.
  struct Binding {
    int buffer = 0;
    size_t position = 0;  // In its table.
    bool is_written = false;
  };

  // A Value error unless the plan agrees with the entry and with the tensors' types.
  LoadedVariant(const Contents& contents, const Entry& entry, const Variant& variant, Plan plan, size_t number);

  size_t number() const { return number_; }  // Among all variants of all entries.
  const runtime::Executable& executable() const { return executable_; }
  const Plan& plan() const { return executable_.plan(); }
  const Buffer& argument(size_t position) const { return plan().buffers[plan().inputs[position]]; }
  const Buffer& output(size_t position) const { return plan().buffers[plan().outputs[position]]; }
  const std::vector<Binding>& weights() const { return weights_; }
  const std::vector<Binding>& state() const { return state_; }
  bool writes(size_t input) const;
  // The buffer whose memory an output shows, and that buffer's position if it is an argument.
  int base_of(size_t output) const { return output_bases_[output]; }
  std::optional<size_t> argument_behind(size_t output) const;
  bool shows_saved_tensor(size_t output) const;  // A weight or state.

  // Whether one of `launches` may write the input `buffer`.
  bool may_write(std::span<const step::Launch> launches, int buffer) const;
  // The small tensors of the state that a call may write and then fail, so that it has to keep a copy of them.
  const std::vector<Binding>& backed_up() const { return backed_up_; }

 private:
  size_t input_behind(size_t output) const;
  void choose_backups(const Contents& contents);

  runtime::Executable executable_;
  size_t number_;
  size_t argument_count_;
  std::vector<int> output_bases_;
  std::vector<Binding> weights_;
  std::vector<Binding> state_;
  std::vector<Binding> backed_up_;
  bool launches_list_writes_;  // Those of format version 1 do not.
};

// It refers to the contents that it was loaded from.
class LoadedEntry {
 public:
  LoadedEntry(const Entry& saved, std::vector<LoadedVariant> variants);

  const Entry& saved() const { return *saved_; }
  const std::vector<LoadedVariant>& variants() const { return variants_; }
  // Its dtype, rank and device are those of every variant. Its sizes are the first one's.
  const Buffer& argument(size_t position) const { return variants_[0].argument(position); }
  bool is_on_gpu(size_t argument) const { return weld::is_on_gpu(variants_[0].plan(), this->argument(argument)); }
  bool may_write(size_t argument) const;
  // The least and greatest size of an argument's dimension that any variant takes.
  Range range_of(size_t argument, size_t dim) const;

  // The value of an argument that is left out: its default, or the one value that it may have. The entry holds it.
  std::optional<DLTensor> default_of(size_t argument) const;
  // All arguments in order, from those that are `given` and the defaults. Without `names`, the first ones are given.
  std::vector<DLTensor> complete(std::span<const DLTensor> given, std::span<const std::string_view> names = {}) const;
  void check_count(size_t arguments) const;

  struct Choice {
    const LoadedVariant& variant;
    Arguments arguments;
  };
  // The first variant that takes the arguments. If there is none, a Guard error says why.
  Choice choose(std::span<const DLTensor> arguments) const;

 private:
  Choice check_against(const LoadedVariant& variant, std::span<const DLTensor> arguments) const;
  void check_ranges(std::span<const DLTensor> arguments) const;

  const Entry* saved_;
  std::vector<LoadedVariant> variants_;
};

// Checks each plan against its entry and the tensors. It runs nothing, so any machine can do it.
std::vector<LoadedEntry> load_entries(const Contents& contents, const Code& code);

}  // namespace spotweld::weld
