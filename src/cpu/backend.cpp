#include "cpu/backend.h"

#include <algorithm>
#include <cmath>

#include "cpu/emit_stages.h"
#include "cpu/micro_kernel.h"
#include "cpu/pair_attention.h"
#include "cpu/schedule.h"
#include "loops/signature.h"

namespace spotweld::cpu {
namespace {

using loops::Kernel;

// Scales the time that was estimated for likely sizes with the domain.
Expr cycles_at_any_size(const Kernel& kernel, double cycles) {
  const Expr count = element_count(kernel.extents);
  if (count.is_constant()) return std::llround(cycles);
  const double each = std::max(cycles, 1.0) / static_cast<double>(likely_extent(count));
  return each >= 1 ? count * std::llround(each) : floor_div(count, std::llround(1 / each));
}

std::string describe(const Kernel& kernel, const Schedule& schedule, const Target& target) {
  const bool in_pairs =
      schedule.family == Family::Attention && !schedule.decoding && PairAttention::suits(kernel, target);
  if (!in_pairs) return to_string(schedule);
  return fmt::format("{}, by {}", to_string(schedule), name_of(target.amx ? Pairs::Amx : Pairs::DotProduct));
}

std::span<const Kernel> stages_of(const Kernel& kernel) {
  return kernel.stages.empty() ? std::span(&kernel, 1) : std::span(kernel.stages);
}

// With one schedule for each stage.
CompiledKernel emit_function(Function& function, const Kernel& kernel, const std::vector<loops::Buffer>& buffers,
                             std::span<const Schedule> schedules) {
  Emitter emitter(function, kernel, buffers);
  const bool staged = !kernel.stages.empty();
  const Expr tasks = staged ? emit_stages(emitter, schedules) : emit_schedule(emitter, schedules[0]);
  return {.name = (!staged && schedules[0].family == Family::Winograd ? "winograd_" : "") + name_of(kernel),
          .tasks = tasks,
          .cycles = cycles_at_any_size(kernel, total_cycles(schedules)) * (staged ? kernel.extents[0] : 1),
          .scratch_bytes = emitter.scratch_bytes(),
          .grain = emitter.grain()};
}

CompiledKernel compile(const Kernel& kernel, const std::vector<loops::Buffer>& buffers, std::vector<Schedule> schedules,
                       const Target& target, std::string* listing) {
  Function function(target);
  CompiledKernel compiled = emit_function(function, kernel, buffers, schedules);
  function.finish();
  Function::Listing text;
  try {
    compiled.code = function.compile(listing != nullptr ? &text : nullptr);
  } catch (const Error& error) {
    // LLVM's own rewrites can leave a mix of vector widths that it has no instruction for. Scalar code has none.
    bool changed = false;
    for (size_t k = 0; Schedule & schedule : schedules) {
      if (stages_of(kernel)[k++].tile || schedule.lane_var < 0 || schedule.family == Family::Quantize) continue;
      schedule = {.cycles = schedule.cycles * schedule.lanes};
      changed = true;
    }
    if (!changed || std::string_view(error.what()).find("Cannot select") == std::string_view::npos) throw;
    return compile(kernel, buffers, std::move(schedules), target, listing);
  }
  if (listing != nullptr) {
    const std::string schedule =
        kernel.stages.empty() ? describe(kernel, schedules[0], target) : describe_schedule(kernel, buffers, target);
    *listing = fmt::format("{}: {}, {} tasks\n{}\n{}\n{}", compiled.name, schedule, to_string(compiled.tasks),
                           to_string(kernel), text.llvm_ir, text.assembly);
  }
  return compiled;
}

CompiledKernel compile(const Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target,
                       std::string* listing) {
  try {
    std::vector<Schedule> schedules;
    for (const Kernel& stage : stages_of(kernel)) schedules.push_back(choose_schedule(stage, buffers, target));
    return compile(kernel, buffers, std::move(schedules), target, listing);
  } catch (const Error& error) {
    if (kernel.locations.empty()) throw;
    fail(error.kind(), "{}, in the kernel for {}", error.what(), to_string(kernel.locations.front()));
  }
}

}  // namespace

Code emit(const loops::Program& program, const Target& target, const Workers& workers, bool with_listings) {
  const loops::DistinctKernels distinct = find_distinct_kernels(program);
  Code code{.kernels = std::vector<CompiledKernel>(distinct.kernels.size())};
  for (const auto& [kernel, number] : distinct.uses) {
    code.launches.push_back({number, buffer_arguments(*kernel), fault_table(*kernel)});
  }
  code.listings.resize(with_listings ? code.kernels.size() : 0);
  for_each_in_parallel(code.kernels.size(), workers, [&](size_t k) {
    std::string* listing = with_listings ? &code.listings[k] : nullptr;
    code.kernels[k] = compile(*distinct.kernels[k], program.buffers, target, listing);
  });
  return code;
}

std::string describe_schedule(const Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target) {
  if (!kernel.stages.empty()) {
    std::string text = fmt::format("{} outer tiles", to_string(kernel.extents[0]));
    for (const Kernel& stage : kernel.stages) text += "; " + describe_schedule(stage, buffers, target);
    return text;
  }
  const Schedule schedule = choose_schedule(kernel, buffers, target);
  std::string text = describe(kernel, schedule, target);
  if (schedule.blocking && schedule.blocking->pairs != Pairs::None)
    return fmt::format("{}, tiles of {} by {}", text, schedule.blocking->rows, schedule.blocking->width);
  if (const std::optional<Id> id = loops::find<loops::ins::ByteProduct>(kernel)) {
    const loops::ins::ByteProduct& product = *kernel.body[*id].as<loops::ins::ByteProduct>();
    text +=
        fmt::format(", {}-bit weights in groups of {}, by {}", product.bits, to_string(kernel.extents.back()),
                    is_for_amx(kernel.tile.value(), target) ? "AMX" : name_of(choose_micro_kernel(product, target)));
  }
  return kernel.tile ? fmt::format("{}, tiles of {} by {}", text, kernel.tile->rows, kernel.tile->lanes) : text;
}

}  // namespace spotweld::cpu
