#include "cli/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "cli/inputs.h"
#include "cli/outputs.h"
#include "plan/isa.h"
#include "runtime/threads.h"
#include "support/disk_cache.h"
#include "support/memory.h"
#include "weld/session.h"

namespace spotweld::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxTimedCalls = 1'000'000;

using spotweld::in_units;

std::string in_units(Clock::duration time) {
  const double microseconds = std::chrono::duration<double, std::micro>(time).count();
  return microseconds < 1000 ? fmt::format("{:.2f} us", microseconds) : fmt::format("{:.2f} ms", microseconds / 1000);
}

// Holds what a call needs, so that timing it times nothing else.
class Runner {
 public:
  Runner(std::shared_ptr<weld::Module> module, const Invocation& invocation, bool invent)
      : session_(std::move(module)),
        entry_(session_.module()->entry(invocation.entry)),
        inputs_(read_inputs(entry_, invocation.inputs, invent)) {
    if (session_.module()->is_for_gpu()) {
      fail(ErrorKind::Unsupported,
           "the file is for a GPU, and this command runs only CPU code. Use Python or the C library");
    }
    for (const weld::Tensor& input : inputs_.tensors) arguments_.push_back(weld::to_dlpack(input));
    weld::check_storage_offsets(entry_.saved().arguments, arguments_);
    caller_.threads = invocation.threads > 0 ? invocation.threads : runtime::default_thread_count();
    if (invocation.seed) caller_.draw_seed = weld::SeedSequence(*invocation.seed);
  }

  const weld::LoadedEntry& entry() const { return entry_; }
  const weld::LoadedVariant& variant() const { return entry_.choose(arguments_).variant; }
  std::vector<weld::Tensor> call() { return session_.run(entry_, arguments_, caller_).tensors; }
  const std::vector<std::string>& input_files() const { return inputs_.files; }
  int threads() const { return caller_.threads; }

 private:
  weld::Session session_;
  const weld::LoadedEntry& entry_;
  Inputs inputs_;
  std::vector<DLTensor> arguments_;
  weld::Caller caller_;
};

DiskCache users_cache() {
  std::optional<DiskCache> cache = DiskCache::from_environment();
  if (!cache) fail(ErrorKind::Value, "there is no cache, because neither SPOTWELD_CACHE_DIR nor HOME is set");
  return *cache;
}

}  // namespace

std::string run(const Invocation& invocation, const std::string& output) {
  Runner runner(std::make_shared<weld::Module>(invocation.file, invocation.loading), invocation, false);
  const std::vector<weld::Output>& outputs = runner.entry().saved().outputs;
  std::optional<Destination> destination;
  if (!output.empty()) {
    destination.emplace(output, outputs, runner.variant());
    destination->refuse_to_overwrite(invocation.file);
    for (const std::string& file : runner.input_files()) destination->refuse_to_overwrite(file);
  }
  std::vector<NamedTensor> results;
  std::string text;
  for (weld::Tensor& tensor : runner.call()) {
    const std::string& name = outputs[results.size()].name;
    text +=
        fmt::format("{}: {}[{}]\n", printable(name), traits_of(tensor.dtype).torch_name, fmt::join(tensor.shape, ", "));
    results.push_back({name, std::move(tensor)});
  }
  if (destination) destination->write(results);
  return text;
}

std::string bench(const Invocation& invocation, double seconds) {
  const Clock::time_point before_loading = Clock::now();
  const auto module = std::make_shared<weld::Module>(invocation.file, invocation.loading);
  const Clock::duration loading = Clock::now() - before_loading;
  Runner runner(module, invocation, true);
  const auto timed_call = [&] {
    const Clock::time_point start = Clock::now();
    runner.call();
    return Clock::now() - start;
  };
  const Clock::duration first = timed_call();
  std::vector<Clock::duration> times;
  const Clock::time_point start = Clock::now();
  do {
    times.push_back(timed_call());
  } while (std::chrono::duration<double>(Clock::now() - start).count() < seconds && times.size() < kMaxTimedCalls);
  std::ranges::sort(times);
  return fmt::format(
      "Target        {}, on {} threads\nLoading       {}\nFirst call    {}\nFirst result  {}\n"
      "Later calls   median {}, fastest {}, 99th percentile {}, of {}\n",
      module->target(), runner.threads(), in_units(loading), in_units(first), in_units(loading + first),
      in_units(times[times.size() / 2]), in_units(times.front()), in_units(times[times.size() * 99 / 100]),
      times.size());
}

std::string show_cache() {
  const DiskCache cache = users_cache();
  const DiskCache::Usage usage = cache.usage();
  return fmt::format("{}\n{} entries in {}, of at most {}\n", cache.folder().string(), usage.entries,
                     in_units(usage.bytes), in_units(cache.limit_bytes()));
}

std::string clear_cache() {
  const DiskCache cache = users_cache();
  const DiskCache::Usage usage = cache.usage();
  cache.clear();
  return fmt::format("Removed {} entries, {}, from {}\n", usage.entries, in_units(usage.bytes),
                     cache.folder().string());
}

std::string doctor() {
  std::vector<std::string_view> targets;
  for (const Isa isa : kIsas) {
    if (missing_instructions(isa).empty()) targets.insert(targets.begin(), name_of(isa));
  }
  const std::string none = "none: this processor lacks " + missing_instructions(Isa::Avx2);
  if (targets.empty()) targets = {none};
  std::string cache;
  try {
    const DiskCache found = users_cache();
    const DiskCache::Usage usage = found.usage();
    cache = fmt::format("{}: {} entries in {}, of at most {}", printable(found.folder().string()), usage.entries,
                        in_units(usage.bytes), in_units(found.limit_bytes()));
    if (!found.is_usable()) cache += ". It cannot be written, or others could write it, so it is not used";
  } catch (const std::exception& error) {
    cache = error.what();
  }
  return fmt::format("Runtime     {}, file format {}\nTargets     {}\nThreads     {} without PyTorch\nCache       {}\n",
                     SPOTWELD_VERSION, weld::kFormatVersion, fmt::join(targets, ", "), runtime::default_thread_count(),
                     cache);
}

}  // namespace spotweld::cli
