#include "runtime/executable.h"

#include <unordered_map>
#include <utility>

#include "plan/gpu.h"

namespace spotweld::runtime {
namespace {

std::string ptx_of(const gpu::Work& work) {
  const auto* kernel = std::get_if<gpu::Kernel>(&work.any);
  return kernel != nullptr ? kernel->ptx : "";
}

}  // namespace

Executable::Executable(Plan plan, GuardPages guard) : plan_(std::move(plan)) {
  verify(plan_);
  binder_ = Binder(plan_);
  backend_ = plan_.architecture != 0 ? gpu_backend(plan_) : cpu_backend(plan_, guard);
  const std::vector<Step> prepare(plan_.prepare.begin(), plan_.prepare.end());
  preparation_ =
      make_schedule(plan_, prepare, plan_.prepare_arena_bytes, backend_->functions(), backend_->guard_pages());
  call_ = make_schedule(plan_, plan_.steps, plan_.arena_bytes, backend_->functions(), backend_->guard_pages());

  std::vector<bool> seen(plan_.buffers.size());
  for (const int buffer : preparation_.arguments) {
    if (seen[buffer]) continue;
    seen[buffer] = true;
    if (plan_.buffers[buffer].storage == Storage::Tensor) prepare_inputs_.push_back(buffer);
    for (const Slot& slot : slots_of(plan_, {buffer}, Storage::Prepared)) prepared_slots_.push_back(slot);
  }
  for (const Slot& slot : slots_of(plan_, call_.arguments, Storage::Prepared)) {
    ensure(seen[slot.buffer] || slot.bytes == 0, "a launch reads a Prepared buffer that no prepare step writes");
  }
}

std::string Executable::prepare_recipe() const {
  std::string recipe = fmt::format("{}", static_cast<int>(backend_->guard_pages()));
  std::unordered_map<int, size_t> kernels;
  std::unordered_map<int, size_t> buffers;
  for (const step::Launch& launch : plan_.prepare) {
    const auto [number, is_new] = kernels.try_emplace(launch.kernel, kernels.size());
    recipe += fmt::format(";k{}", number->second);
    if (const CompiledKernel& kernel = plan_.kernels[launch.kernel]; is_new) {
      recipe += fmt::format(" {} {} {}:", to_string(kernel.tasks), kernel.code.entry, kernel.code.bytes.size());
      recipe.append(kernel.code.bytes.begin(), kernel.code.bytes.end());
      if (kernel.gpu) recipe += to_string(*kernel.gpu) + ptx_of(*kernel.gpu);
    }
    for (const int index : launch.buffers) {
      const Buffer& buffer = plan_.buffers[index];
      recipe += fmt::format(",b{} {} {}{}{}", buffers.try_emplace(index, buffers.size()).first->second,
                            static_cast<int>(buffer.storage), name_of(buffer.dtype), to_string(buffer.shape),
                            to_string(buffer.strides));
    }
  }
  return recipe;
}

Prepared Executable::prepare(std::span<void*> addresses, Host& host) const {
  ensure(addresses.size() == plan_.buffers.size(), "a call needs one address for each buffer");
  Sizes none;
  Prepared prepared = backend_->prepare({plan_, preparation_, addresses, none, host}, prepared_slots_);
  for (const Slot& slot : prepared_slots_) prepared.addresses.push_back(addresses[slot.buffer]);
  return prepared;
}

void Executable::run(std::span<void*> addresses, Sizes& sizes, const Prepared& prepared, Host& host,
                     std::span<int64_t> nanoseconds) const {
  ensure(addresses.size() == plan_.buffers.size(), "a call needs one address for each buffer");
  ensure(prepared.addresses.size() == prepared_slots_.size(), "a plan ran without the results of its prepare steps");
  ensure(sizes.values.size() == plan_.sizes.size(), "a plan ran without its sizes");
  for (size_t i = 0; i < prepared_slots_.size(); ++i) addresses[prepared_slots_[i].buffer] = prepared.addresses[i];
  backend_->run({plan_, call_, addresses, sizes, host, nanoseconds}, prepared);
}

}  // namespace spotweld::runtime
