#include "weld/call.h"

#include <algorithm>
#include <random>

#include "runtime/gpu/device.h"
#include "runtime/threads.h"
#include "support/hash.h"
#include "weld/arguments.h"

namespace spotweld::weld {
namespace {

std::shared_ptr<void> borrow_on_gpu(int64_t bytes, const Caller& caller, const runtime::GpuPlace& place) {
  return caller.borrow ? caller.borrow(bytes) : gpu::Device::at(place.device).allocate(bytes, place.stream);
}

Tensor allocate_on_gpu(Tensor layout, const Caller& caller, const runtime::GpuPlace& place) {
  layout.owner = borrow_on_gpu(bytes_to_allocate(layout), caller, place);
  layout.data = static_cast<std::byte*>(layout.owner.get());
  layout.gpu = place.device;
  return layout;
}

}  // namespace

Tensor copy_to_gpu(const Tensor& source, const Caller& caller, const runtime::GpuPlace& place) {
  Tensor copy = allocate_on_gpu(source, caller, place);
  if (copy.empty()) return copy;
  const gpu::Device::Scope scope(gpu::Device::at(place.device));
  const auto transfer = source.gpu < 0 ? gpu::driver().cuMemcpyHtoDAsync_v2 : gpu::driver().cuMemcpyDtoDAsync_v2;
  gpu::check(transfer(copy.data, source.data, bytes_to_allocate(source), place.stream), "copying a weight");
  return copy;
}

SeedSequence::SeedSequence() {
  std::random_device random;
  restart(uint64_t{random()} << 32 | random());
}

// Hashed, or neighbouring seeds would give the same draws, one call apart.
void SeedSequence::restart(uint64_t seed) { *next_ = hash_combine(0, seed); }

int64_t SeedSequence::operator()() const { return static_cast<int64_t>(hash_combine(0, (*next_)++)); }

Call::Call(const Plan& plan, const runtime::Sizes& sizes, const Caller& caller, runtime::WorkspacePool& workspaces,
           const runtime::GpuPlace& place)
    : plan_(plan),
      sizes_(sizes),
      caller_(caller),
      workspaces_(workspaces),
      place_(place),
      tensors_(plan.buffers.size()),
      addresses_(plan.buffers.size()) {}

Tensor Call::tensor(int buffer) const {
  if (tensors_[buffer]) return *tensors_[buffer];
  Tensor lent = layout_of(plan_.buffers[buffer], sizes_);
  lent.data = static_cast<std::byte*>(addresses_[buffer]);
  lent.gpu = is_on_gpu(plan_, plan_.buffers[buffer]) ? place_.device : -1;
  return lent;
}

void* Call::bind(int buffer, Tensor tensor) {
  return addresses_[buffer] = tensors_[buffer].emplace(std::move(tensor)).data;
}

std::shared_ptr<void> Call::borrow(int64_t bytes) { return borrow_on_gpu(bytes, caller_, place_); }

Tensor Call::copy_to_device(const Tensor& source) {
  return plan_.architecture == 0 ? copy_of(source, source.strides) : copy_to_gpu(source, caller_, place_);
}

void* Call::allocate(const step::Allocate& allocate) {
  Tensor layout = layout_of(plan_.buffers[allocate.buffer], sizes_);
  if (plan_.architecture != 0) return bind(allocate.buffer, allocate_on_gpu(std::move(layout), caller_, place_));
  return bind(allocate.buffer, allocate_tensor(layout.dtype, std::move(layout.shape), std::move(layout.strides)));
}

void* Call::alias(const step::Alias& alias) {
  const Tensor base = tensor(alias.base);
  Tensor view = layout_of(plan_.buffers[alias.buffer], sizes_);
  view.data = view.empty() ? base.data : base.data + sizes_(alias.byte_offset);
  view.owner = base.owner;
  view.gpu = base.gpu;
  return bind(alias.buffer, std::move(view));
}

const HostCall& Call::described(const step::Opaque& call) const {
  if (call.id >= 0 && call.id < std::ssize(calls_) && plan_.architecture == 0) return calls_[call.id];
  fail(ErrorKind::Unsupported, "{} needs PyTorch, so a saved program cannot run it", call.name);
}

void Call::expect(std::span<const HostCall> calls) {
  calls_ = calls;
  for (const Step& any : plan_.steps) {
    if (const auto* call = std::get_if<step::Opaque>(&any))
      registered_function(caller_.find_function, described(*call));
  }
}

void Call::call(const step::Opaque& call, std::span<void*> /*addresses*/) {
  const HostCall& wanted = described(call);
  const auto tensors = [&](const std::vector<int>& buffers) {
    std::vector<Tensor> list(buffers.size());
    std::ranges::transform(buffers, list.begin(), [&](int buffer) { return tensor(buffer); });
    return list;
  };
  for (const int result : call.results) allocate({result});
  registered_function(caller_.find_function, wanted)(wanted, values_of(wanted, tensors(call.operands)),
                                                     tensors(call.results));
}

void Call::check_interrupt() {
  if (caller_.check_interrupt) caller_.check_interrupt();
}

int64_t Call::draw_seed() { return caller_.draw_seed ? caller_.draw_seed() : SeedSequence()(); }

int Call::thread_count() { return caller_.threads > 0 ? caller_.threads : runtime::default_thread_count(); }

void Call::fork_join(int threads, runtime::TeamBody body, void* context) {
  runtime::fork_join(caller_.openmp, threads, body, context);
}

}  // namespace spotweld::weld
