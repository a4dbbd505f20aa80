#include "cpu/backend.h"

#include <algorithm>
#include <cmath>

#include "cpu/micro_kernel.h"
#include "cpu/pair_attention.h"
#include "cpu/schedule.h"
#include "loops/signature.h"

namespace spotweld::cpu {
namespace {

using loops::Kernel;

Expr emit_body(Emitter& emitter, const Schedule& schedule) {
  switch (schedule.family) {
    case Family::AcrossRows:
    case Family::AlongRow: return emit_rows(emitter, schedule);
    case Family::Transposed: return emit_transposed(emitter, schedule);
    case Family::Winograd: return emit_winograd(emitter, schedule);
    case Family::Attention: return emit_attention(emitter, schedule);
    case Family::Quantize: return emit_quantize(emitter, schedule);
    case Family::QuantizedContraction: return emit_quantized_contraction(emitter, schedule);
    case Family::Contraction: break;
  }
  return emit_contraction(emitter, schedule);
}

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

CompiledKernel compile(const Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Schedule& schedule,
                       const Target& target, std::string* listing) {
  Function function(target);
  Emitter emitter(function, kernel, buffers);
  const Expr tasks = emit_body(emitter, schedule);
  function.finish();
  Function::Listing text;
  CodeImage code;
  try {
    code = function.compile(listing != nullptr ? &text : nullptr);
  } catch (const Error& error) {
    // LLVM's own rewrites can leave a mix of vector widths that it has no instruction for. Scalar code has none.
    const bool unselectable = std::string_view(error.what()).find("Cannot select") != std::string_view::npos;
    if (!unselectable || schedule.lane_var < 0 || kernel.tile || schedule.family == Family::Quantize) throw;
    return compile(kernel, buffers, {.cycles = schedule.cycles * schedule.lanes}, target, listing);
  }
  const std::string name = (schedule.family == Family::Winograd ? "winograd_" : "") + name_of(kernel);
  CompiledKernel compiled{name, std::move(code), tasks, cycles_at_any_size(kernel, schedule.cycles),
                          emitter.scratch_bytes()};
  if (listing != nullptr) {
    *listing = fmt::format("{}: {}, {} tasks\n{}\n{}\n{}", compiled.name, describe(kernel, schedule, target),
                           to_string(tasks), to_string(kernel), text.llvm_ir, text.assembly);
  }
  return compiled;
}

CompiledKernel compile(const Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target,
                       std::string* listing) {
  try {
    return compile(kernel, buffers, choose_schedule(kernel, buffers, target), target, listing);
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
