#include "weld/module.h"

#include <fmt/format.h>

#include <algorithm>

#include "weld/fork_gate.h"

namespace spotweld::weld {

Module::Module(CheckedFile file)
    : file_(std::move(file)),
      code_(file_.choose_code()),
      entries_(file_.load(code_)),
      preparations_(code_.plans.size()) {}

const LoadedEntry& Module::entry(std::optional<std::string_view> name) const {
  for (const LoadedEntry& entry : entries_) {
    if (name ? entry.saved().name == *name : entries_.size() == 1) return entry;
  }
  std::vector<std::string> names(entries_.size());
  std::ranges::transform(contents().entries, names.begin(), &Entry::name);
  fail(ErrorKind::Guard, "{}. The entries are: {}",
       name ? fmt::format("there is no entry '{}'", *name) : "the file has several entries, so name one",
       fmt::join(names, ", "));
}

size_t Module::find_state(std::string_view name) const {
  const std::vector<SavedTensor>& state = contents().state;
  for (size_t position = 0; position < state.size(); ++position) {
    if (std::ranges::count(state[position].names, name) > 0) return position;
  }
  std::vector<std::string> names(state.size());
  std::ranges::transform(state, names.begin(), &SavedTensor::name);
  fail(ErrorKind::Guard, "there is no state '{}'. The state is: {}", name,
       names.empty() ? "empty" : fmt::to_string(fmt::join(names, ", ")));
}

const runtime::Prepared& Module::bind_weights(const LoadedVariant& variant, const Caller& caller, Call& call) {
  Preparation& preparation = preparations_[variant.number()];
  if (!preparation.is_done.load(std::memory_order_acquire)) {
    const ForkDelay delay;
    const std::lock_guard lock(prepare_mutex_);
    if (!preparation.is_done && is_for_gpu()) {
      move_to_gpu(caller, call.gpu());
    } else if (!preparation.is_done) {
      prepare(variant, caller, call.gpu());
      preparation.is_done = true;
    }
  }
  if (call.gpu().device != gpu_) {
    fail(ErrorKind::Guard,
         "the arguments are on cuda:{}, but the program has its weights on cuda:{}.\nLoad it once for each device.",
         call.gpu().device, gpu_);
  }
  bind(variant, call);
  return preparation.results;
}

// It prepares every variant, so that each has a mark on this stream, behind the weights, for other streams to wait for.
void Module::move_to_gpu(const Caller& caller, const runtime::GpuPlace& place) {
  gpu_ = place.device;
  weights_on_gpu_.assign(contents().weights.size(), {});
  for (const LoadedEntry& entry : entries_) {
    for (const LoadedVariant& variant : entry.variants()) {
      variant.executable().load_on_gpu(place);
      for (const auto& [buffer, position, is_written] : variant.weights()) {
        if (weights_on_gpu_[position].gpu >= 0 || !is_on_gpu(variant.plan(), variant.plan().buffers[buffer])) continue;
        weights_on_gpu_[position] = copy_to_gpu(contents().weights[position].tensor(), caller, place);
      }
      prepare(variant, caller, place);
    }
  }
  for (Preparation& preparation : preparations_) preparation.is_done = true;
}

void Module::prepare(const LoadedVariant& variant, const Caller& caller, const runtime::GpuPlace& place) {
  const runtime::Sizes none;
  Call call(variant.plan(), none, caller, workspaces_, place);
  bind(variant, call);
  preparations_[variant.number()].results = variant.executable().prepare(call.addresses(), call);
}

void Module::bind(const LoadedVariant& variant, Call& call) const {
  for (const auto& [buffer, position, is_written] : variant.weights()) {
    const bool on_gpu = is_on_gpu(variant.plan(), variant.plan().buffers[buffer]);
    call.lend(buffer, on_gpu ? weights_on_gpu_[position].data : contents().weights[position].bytes.data());
  }
}

}  // namespace spotweld::weld
