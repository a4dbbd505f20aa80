#include "runtime/executable.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "support/overloaded.h"

namespace spotweld::runtime {
namespace {

constexpr int64_t kScratchSpacing = 4096;  // Bytes: prefetchers stay within a page, and so off other threads' scratch.

int thread_count(const Schedule& schedule, Host& host) {
  return schedule.wants_threads ? std::max(1, host.thread_count()) : 1;
}

// Gives each slot its address: within `arena`, or against a guard page of its own.
void place(std::span<const Slot> slots, std::byte* arena, GuardPages guard, std::vector<Mapping>& guarded,
           std::span<void*> addresses) {
  for (const Slot& slot : slots) {
    addresses[slot.buffer] =
        guard == GuardPages::None ? arena + slot.offset : guarded.emplace_back(slot.bytes, guard).data();
  }
}

class KernelsOnly {
 public:
  KernelsOnly(Host& host, int64_t cycles) : host_(&host) { host.enter_kernels(cycles); }
  KernelsOnly(const KernelsOnly&) = delete;
  KernelsOnly& operator=(const KernelsOnly&) = delete;
  ~KernelsOnly() { host_->leave_kernels(); }

 private:
  Host* host_;
};

[[noreturn]] void raise(const step::Launch& launch, int32_t number) {
  ensure(number >= 0 && number < std::ssize(launch.faults), "a kernel reported a fault that its launch does not list");
  throw Error(launch.faults[number].kind, launch.faults[number].message);
}

}  // namespace

Executable::Executable(Plan plan, GuardPages guard) : plan_(std::move(plan)), guard_(guard) {
  verify(plan_);
  code_ = load(plan_.kernels);
  const std::vector<Step> prepare(plan_.prepare.begin(), plan_.prepare.end());
  preparation_ = make_schedule(plan_, prepare, plan_.prepare_arena_bytes.value(), code_.functions, guard);
  call_ = make_schedule(plan_, plan_.steps, plan_.arena_bytes.value(), code_.functions, guard);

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
  std::string recipe = fmt::format("{}", static_cast<int>(guard_));
  std::unordered_map<int, size_t> kernels;
  std::unordered_map<int, size_t> buffers;
  for (const step::Launch& launch : plan_.prepare) {
    const auto [number, is_new] = kernels.try_emplace(launch.kernel, kernels.size());
    recipe += fmt::format(";k{}", number->second);
    if (const CompiledKernel& kernel = plan_.kernels[launch.kernel]; is_new) {
      recipe += fmt::format(" {} {} {}:", to_string(kernel.tasks), kernel.code.entry, kernel.code.bytes.size());
      recipe.append(kernel.code.bytes.begin(), kernel.code.bytes.end());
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

int64_t Executable::workspace_bytes(const Schedule& schedule, int threads) const {
  if (guard_ != GuardPages::None) return 0;
  return round_up(schedule.arena_bytes, kScratchSpacing) + threads * round_up(schedule.scratch_bytes, kScratchSpacing);
}

Prepared Executable::prepare(std::span<void*> addresses, Host& host) const {
  Prepared prepared;
  std::byte* start = prepared.memory.emplace_back(guard_ == GuardPages::None ? plan_.prepared_bytes.value() : 0).data();
  place(prepared_slots_, start, guard_, prepared.memory, addresses);
  for (const Slot& slot : prepared_slots_) prepared.addresses.push_back(addresses[slot.buffer]);

  // Not from the pool, which would keep memory that only this one run needs.
  const int threads = thread_count(preparation_, host);
  const Mapping workspace(workspace_bytes(preparation_, threads));
  execute(preparation_, addresses, workspace.data(), threads, host, {});
  return prepared;
}

void Executable::run(std::span<void*> addresses, const Prepared& prepared, Host& host,
                     std::span<int64_t> nanoseconds) const {
  ensure(prepared.addresses.size() == prepared_slots_.size(), "a plan ran without the results of its prepare steps");
  for (size_t i = 0; i < prepared_slots_.size(); ++i) addresses[prepared_slots_[i].buffer] = prepared.addresses[i];
  const int threads = thread_count(call_, host);
  const Workspace workspace(host.workspaces(), workspace_bytes(call_, threads));
  execute(call_, addresses, workspace.data(), threads, host, nanoseconds);
}

void Executable::execute(const Schedule& schedule, std::span<void*> addresses, std::byte* memory, int threads,
                         Host& host, std::span<int64_t> nanoseconds) const {
  ensure(addresses.size() == plan_.buffers.size(), "a call needs one address for each buffer");
  std::vector<Mapping> guarded;
  place(schedule.arena, memory, guard_, guarded, addresses);
  std::vector<std::byte*> scratch(threads);
  for (int thread = 0; thread < threads; ++thread) {
    scratch[thread] = guard_ == GuardPages::None ? memory + workspace_bytes(schedule, thread)
                                                 : guarded.emplace_back(schedule.scratch_bytes, guard_).data();
  }
  std::vector<int64_t> seeds(schedule.seeds.size());
  for (size_t i = 0; i < seeds.size(); ++i) {
    seeds[i] = host.draw_seed();
    addresses[schedule.seeds[i]] = &seeds[i];
  }

  std::vector<void*> arguments(schedule.arguments.size());
  const Overloaded perform{
      [&](const LaunchRun& run) {
        for (size_t i = run.first_argument; i < run.first_argument + run.argument_count; ++i) {
          arguments[i] = addresses[schedule.arguments[i]];
        }
        const Batch batch{std::span(schedule.jobs).subspan(run.first_job, run.job_count), arguments, scratch,
                          nanoseconds.empty() ? nanoseconds : nanoseconds.subspan(run.first_job, run.job_count)};
        const KernelsOnly scope(host, run.cycles);
        if (const auto fault = run_batch(batch, host))
          raise(schedule.launches[run.first_job + fault->job], fault->number);
      },
      [&](const step::Allocate& allocate) { addresses[allocate.buffer] = host.allocate(allocate); },
      [&](const step::Alias& alias) { addresses[alias.buffer] = host.alias(alias); },
      [&](const step::Opaque& call) { host.call(call, addresses); },
      [&](const step::Release& release) { host.release(release); },
  };
  for (const Stage& stage : schedule.stages) std::visit(perform, stage);
}

}  // namespace spotweld::runtime
