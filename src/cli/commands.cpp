#include "cli/commands.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "cli/inputs.h"
#include "cli/outputs.h"
#include "plan/gpu.h"
#include "runtime/threads.h"
#include "support/disk_cache.h"
#include "support/memory.h"
#include "weld/arguments.h"

namespace spotweld::cli {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxTimedCalls = 1'000'000;

using spotweld::in_units;

std::string in_units(Clock::duration time) {
  const double microseconds = std::chrono::duration<double, std::micro>(time).count();
  return microseconds < 1000 ? fmt::format("{:.2f} us", microseconds) : fmt::format("{:.2f} ms", microseconds / 1000);
}

// A file's names must not steer the terminal.
std::string printable(const std::string& name) {
  const bool plain = std::ranges::none_of(name, [](unsigned char byte) { return byte < ' ' || byte > '~'; });
  return plain ? name : fmt::format("{:?}", name);
}

std::string describe(const std::string& name, const Buffer& buffer, bool is_number) {
  const std::string line = fmt::format("  {}: {}", printable(name), traits_of(buffer.dtype).torch_name);
  if (is_number) return line + " number" + (buffer.value ? " " + to_string(*buffer.value) : "");
  const bool usual = buffer.strides == row_major_strides(buffer.shape);
  return line + to_string(buffer.shape) + (usual ? "" : " with strides " + to_string(buffer.strides));
}

std::string describe_signature(const weld::Contents& contents, const Plan& plan) {
  std::string text = "Inputs\n";
  for (size_t i = 0; i < contents.arguments.size(); ++i) {
    const Buffer& buffer = plan.buffers[plan.inputs[i]];
    text += describe(buffer.name, buffer, buffer.storage == Storage::Number);
    if (const auto& fixed = contents.arguments[i].fixed) text += fmt::format(", always {}", *fixed);
    text += std::ranges::count(plan.written, plan.inputs[i]) > 0 ? ", written\n" : "\n";
  }
  text += "Outputs\n";
  for (size_t i = 0; i < contents.outputs.size(); ++i) {
    text += describe(contents.outputs[i].name, plan.buffers[plan.outputs[i]], contents.outputs[i].is_number) + "\n";
  }
  if (!plan.sizes.empty()) text += "Sizes\n";
  for (const Var& size : plan.sizes) text += fmt::format("  s{}: {} to {}\n", size.id, size.range.lo, size.range.hi);
  return text;
}

int64_t size_of(const CompiledKernel& kernel) {
  const auto* on_gpu = kernel.gpu ? std::get_if<gpu::Kernel>(&kernel.gpu->any) : nullptr;
  return on_gpu != nullptr ? std::ssize(on_gpu->cubin) + std::ssize(on_gpu->ptx) : std::ssize(kernel.code.bytes);
}

// Holds what a call needs, so that timing it times nothing else.
class Session {
 public:
  Session(weld::Program& program, const Invocation& invocation, bool invent)
      : program_(program), inputs_(read_inputs(program, invocation.inputs, invent)) {
    if (program.plan().architecture != 0) {
      fail(ErrorKind::Unsupported,
           "the file is for a GPU, and this command runs only CPU code. Use Python or the C library");
    }
    for (const weld::Tensor& input : inputs_.tensors) arguments_.push_back(weld::to_dlpack(input));
    weld::check_storage_offsets(program.contents().arguments, arguments_);
    caller_.threads = invocation.threads > 0 ? invocation.threads : runtime::default_thread_count();
    if (invocation.seed) caller_.draw_seed = weld::SeedSequence(*invocation.seed);
  }

  std::vector<weld::Tensor> call() { return program_.run(arguments_, caller_); }
  const std::vector<std::string>& input_files() const { return inputs_.files; }
  int threads() const { return caller_.threads; }

 private:
  weld::Program& program_;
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

std::string inspect(const std::string& file, weld::Loading how, bool with_plan) {
  const weld::CheckedFile checked(file, how);
  const weld::Contents& contents = checked.contents();
  std::string signature;
  std::string targets = "Targets\n";
  for (const weld::Code& code : contents.code) {
    const std::optional<Isa> isa = find_isa(code.target);
    if (!isa && !find_architecture(code.target)) {
      targets += fmt::format("  {}: unknown to this version\n", printable(code.target));
      continue;
    }
    const runtime::Executable executable = checked.load(code);
    const Plan& plan = executable.plan();
    signature = describe_signature(contents, plan);
    int64_t code_bytes = 0;
    for (const CompiledKernel& kernel : plan.kernels) code_bytes += size_of(kernel);
    const std::string missing = isa ? missing_instructions(*isa) : "";
    targets += fmt::format("  {}: {} kernels in {}, {} of prepared weights{}\n{}", code.target, plan.kernels.size(),
                           in_units(code_bytes), in_units(plan.prepared_bytes.value()),
                           missing.empty() ? "" : "; this CPU lacks " + missing, with_plan ? to_string(plan) : "");
  }
  int64_t weight_bytes = 0;
  for (const weld::Weight& weight : contents.weights) weight_bytes += std::ssize(weight.bytes);
  return fmt::format("{}: {}, format version {}, saved by {}\n{}Weights\n  {} tensors in {}\n{}", file,
                     in_units(checked.bytes()), weld::kFormatVersion, printable(contents.producer), signature,
                     contents.weights.size(), in_units(weight_bytes), targets);
}

std::string run(const Invocation& invocation, const std::string& output) {
  weld::Program program(invocation.file, invocation.loading);
  Session session(program, invocation, false);
  std::optional<Destination> destination;
  if (!output.empty()) {
    destination.emplace(output, program);
    destination->refuse_to_overwrite(invocation.file);
    for (const std::string& file : session.input_files()) destination->refuse_to_overwrite(file);
  }
  std::vector<NamedTensor> results;
  std::string text;
  for (weld::Tensor& tensor : session.call()) {
    const std::string& name = program.contents().outputs[results.size()].name;
    text +=
        fmt::format("{}: {}[{}]\n", printable(name), traits_of(tensor.dtype).torch_name, fmt::join(tensor.shape, ", "));
    results.push_back({name, std::move(tensor)});
  }
  if (destination) destination->write(results);
  return text;
}

std::string bench(const Invocation& invocation, double seconds) {
  const Clock::time_point before_loading = Clock::now();
  weld::Program program(invocation.file, invocation.loading);
  const Clock::duration loading = Clock::now() - before_loading;
  Session session(program, invocation, true);
  const auto timed_call = [&] {
    const Clock::time_point start = Clock::now();
    session.call();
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
      program.target(), session.threads(), in_units(loading), in_units(first), in_units(loading + first),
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
