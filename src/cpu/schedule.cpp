// Chooses the variable to vectorise by estimating the instructions that each choice executes.
#include "cpu/schedule.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "cpu/paired_stores.h"
#include "cpu/row_passes.h"
#include "cpu/tile.h"
#include "cpu/winograd.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

using loops::Access;
using loops::Instr;
using loops::Kernel;
namespace ins = loops::ins;

// Costs are in vector instructions, of which a core retires about two in a cycle.
constexpr double kCyclesPerInstruction = 0.5;
constexpr double kMemoryBytesPerCycle = 4;  // What one core reads from main memory.
constexpr double kAccessCost = 3;           // A vector from the second-level cache.
constexpr double kGatherCostPerLane = 4;    // Between Intel's gathers and AMD's.
constexpr double kScatterCostPerLane = 6;
constexpr double kFarScalarCost = 2;  // One element, on another cache line than the one before.
constexpr double kTurnCost = 2;       // A vector's share of each level of a transpose, and of its trip through scratch.
constexpr double kLookupCost = 4;     // A table held in registers.
constexpr double kShuffleLatency = 6;  // One level of a reduction across lanes.
constexpr int kMinChainCost = 12;
constexpr int64_t kMaxInterleavedCost = 150;  // Beyond this, the body has parallelism of its own, and much code.
constexpr int kRegistersPerChain = 8;
constexpr int64_t kMaxShuffledStride = 4;
constexpr int64_t kMaxTableLength = 64;

class Estimator {
 public:
  Estimator(const Kernel& kernel, const std::vector<loops::Buffer>& buffers)
      : kernel_(kernel), buffers_(buffers), depends_(dependences(kernel)), accesses_(accesses(kernel)) {
    for (const auto& [first, second] : paired_stores(kernel)) paired_.insert({first, second});
  }

  // The accesses that `cross_var` would make contiguous.
  std::vector<Id> turned(int lane_var, int cross_var) const {
    std::vector<Id> ids;
    for (const Access& access : accesses_) {
      if (access.strides[cross_var] == 1 && access.strides[lane_var] > 1 &&
          !kernel_.body[access.id].is<ins::Search>()) {
        ids.push_back(access.id);
      }
    }
    return ids;
  }

  double cycles(const Schedule& schedule) const {
    const auto rows = static_cast<double>(likely_extent(kernel_.parallel_count()));
    const auto length = static_cast<double>(likely_extent(kernel_.row_length()));
    const bool along_row = schedule.family == Family::AlongRow;
    double per_row = 0;
    double per_element = 0;
    for (Id id = 0; id < std::ssize(kernel_.body); ++id) {
      const Instr& instr = kernel_.body[id];
      const bool in_row = (depends_[id] & row_vars(kernel_)) != 0 || instr.is<ins::Reduce>();
      const auto* scan = along_row ? nullptr : instr.as<ins::Scan>();  // It combines once for each element.
      (in_row ? per_element : per_row) +=
          static_cast<double>(scan != nullptr ? 1 + cost_of(scan->combine->body) : cost_of(instr));
      if (along_row && instr.is<ins::Reduce>()) {
        per_row += kShuffleLatency * std::countr_zero(static_cast<unsigned>(schedule.lanes));
      }
    }
    for (const Access& access : accesses_) {
      ((depends_[access.id] & row_vars(kernel_)) != 0 ? per_element : per_row) += cost(access, schedule);
    }
    const double share = fill(schedule.lane_var, schedule.lanes);
    const double total = rows * (per_row * (along_row ? 1 : share) + length * per_element * share);
    if (schedule.cross_var < 0) return kCyclesPerInstruction * total;
    const double levels = std::bit_width(static_cast<unsigned>(schedule.lanes));
    const double turning = kTurnCost * levels * static_cast<double>(schedule.turned.size()) * schedule.lanes *
                           fill(schedule.cross_var, schedule.lanes);
    return kCyclesPerInstruction * (total + rows * share * turning);
  }

 private:
  // Vectors for each element along `var`.
  double fill(int var, int lanes) const {
    if (var < 0) return 1;
    const int64_t extent = ample_extent(kernel_.extents[var]);
    return static_cast<double>(ceil_div(extent, lanes).value()) / static_cast<double>(extent);
  }

  double cost(const Access& access, const Schedule& schedule) const {
    if (schedule.lane_var < 0) {
      return !access.strides.empty() && access.strides.back() > kMaxShuffledStride ? kFarScalarCost : 0;
    }
    const int64_t stride = access.strides[schedule.lane_var];
    if (stride == 0) return 0;
    if (stride == 1 || std::ranges::count(schedule.turned, access.id) != 0) return kAccessCost;
    if (stride == 2 && paired_.contains(access.id)) return kAccessCost + 1;
    if (access.writes) return kScatterCostPerLane * schedule.lanes;
    if (const Expr& length = buffers_[access.buffer].length; length.is_constant() && length.value() <= kMaxTableLength)
      return kLookupCost;
    return stride <= kMaxShuffledStride ? kAccessCost * static_cast<double>(stride)
                                        : kGatherCostPerLane * schedule.lanes;
  }

  const Kernel& kernel_;
  const std::vector<loops::Buffer>& buffers_;
  std::vector<loops::VarSet> depends_;
  std::vector<Access> accesses_;
  std::set<Id> paired_;
};

// One register of F32, or of the 64-bit type if every access has one. Narrower types fill part of a register.
int natural_lanes(const Kernel& kernel, const Target& target) {
  const bool wide = std::ranges::all_of(
      kernel.body, [](const Instr& instr) { return instr.buffer < 0 || byte_size(instr.dtype) == 8; });
  return target.vector_bytes() / (wide ? 8 : 4);
}

// A math function is a chain of dependent instructions that fills the processor's scheduler. A vector that spans
// several registers interleaves as many chains.
int interleaved_lanes(const Kernel& kernel, const Schedule& schedule, const Target& target) {
  const bool has_chain =
      std::ranges::any_of(kernel.body, [](const Instr& instr) { return cost_of(instr) >= kMinChainCost; });
  if (!has_chain || cost_of(kernel.body) > kMaxInterleavedCost) return schedule.lanes;
  int lanes = schedule.lanes * target.vector_registers() / kRegistersPerChain;
  while (lanes > schedule.lanes && (lanes > ample_extent(kernel.extents[schedule.lane_var]) ||
                                    !is_contiguous(kernel, schedule.lane_var, lanes))) {
    lanes /= 2;
  }
  return lanes;
}

Schedule contraction_schedule(const Kernel& kernel, const Target& target) {
  const std::optional<Id> attend = loops::find<ins::Attend>(kernel);
  const DType dtype = kernel.body[attend ? *attend : loops::find<ins::Reduce>(kernel).value()].dtype;
  const int lanes = target.vector_bytes() / static_cast<int>(byte_size(dtype));
  if (const std::optional<Winograd> winograd = plan_winograd(kernel, target)) {
    return {Family::Winograd, lanes, kernel.parallel - 1, -1, {}, winograd->cycles};
  }
  auto products = static_cast<double>(likely_extent(element_count(kernel.extents)));
  if (attends_in_pieces(kernel)) {  // Loads and sums across lanes take about as long again as the two products.
    const double vectors = products / static_cast<double>(kernel.extents.back().value() * lanes);
    return {.family = Family::Attention,
            .lanes = lanes,
            .lane_var = kernel.parallel - 1,
            .cycles = 4 * kCyclesPerInstruction * vectors,
            .decoding = true};
  }
  if (attend) {  // Each product runs over only one of the two feature variables.
    products *= 1 / static_cast<double>(likely_extent(kernel.extents.back())) +
                1 / static_cast<double>(likely_extent(kernel.extents[kernel.parallel - 2]));
  }
  return {attend ? Family::Attention : Family::Contraction,
          lanes,
          kernel.parallel - 1,
          -1,
          {},
          kCyclesPerInstruction * products / lanes,
          attend ? std::nullopt : std::optional(choose_blocking(kernel, target))};
}

Schedule quantized_schedule(const Kernel& kernel, const Target& target) {
  const int lanes = target.vector_bytes() / 4;
  const double vectors = static_cast<double>(likely_extent(element_count(kernel.extents))) / lanes;
  if (!kernel.tile) {
    const int quarter = static_cast<int>(kernel.extents.back().value()) / 4;
    return {Family::Quantize,
            quarter,
            kernel.rank() - 1,
            -1,
            {},
            kCyclesPerInstruction * vectors * static_cast<double>(cost_of(kernel.body))};
  }
  // One instruction multiplies four times as many bytes as floats, but may need another to add them up. With few rows,
  // reading the weights takes longer.
  const Id weights = kernel.body[loops::find<ins::ByteProduct>(kernel).value()].operands[1];
  const std::vector<Access> all = accesses(kernel);
  const auto bytes = static_cast<double>(std::ranges::find(all, weights, &Access::id)->bytes);
  return {Family::QuantizedContraction,
          lanes,
          kernel.parallel - 1,
          -1,
          {},
          std::max(kCyclesPerInstruction * vectors / 2, bytes / kMemoryBytesPerCycle)};
}

}  // namespace

std::vector<Id> outer_effects(const Kernel& kernel) { return plan_row_passes(kernel, false).effects; }

Schedule choose_schedule(const Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target) {
  if (loops::contains<ins::ByteProduct>(kernel) || loops::contains<ins::Quantize>(kernel))
    return quantized_schedule(kernel, target);
  if (kernel.tile) return contraction_schedule(kernel, target);
  const Estimator estimator(kernel, buffers);
  Schedule best;
  best.cycles = estimator.cycles(best);
  const auto consider = [&](Schedule schedule) {
    schedule.cycles = estimator.cycles(schedule);
    if (schedule.cycles <= best.cycles) best = std::move(schedule);  // Of equals, the innermost.
  };
  const int widest = natural_lanes(kernel, target);
  const auto lanes_for = [&](int64_t extent) {
    return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(extent, widest))));
  };
  if (loops::contains<ins::Sort>(kernel)) {  // Vectors only prepare the items, so the routine's time remains.
    const bool is_long = kernel.rank() == kernel.parallel + 1 && ample_extent(kernel.extents.back()) >= widest;
    return is_long ? Schedule{Family::AlongRow, widest, kernel.rank() - 1, -1, {}, best.cycles} : best;
  }
  for (int var = 0; var < kernel.parallel; ++var) {
    const int64_t extent = ample_extent(kernel.extents[var]);
    consider({Family::AcrossRows, lanes_for(extent), var});
    for (int cross = 0; cross < kernel.parallel && !kernel.has_row() && !kernel.scatters; ++cross) {
      std::vector<Id> turned = estimator.turned(var, cross);
      const int lanes = lanes_for(std::max(extent, ample_extent(kernel.extents[cross])));
      if (!turned.empty()) consider({Family::Transposed, lanes, var, cross, std::move(turned)});
    }
  }
  if (kernel.has_row() && !kernel.scatters) {
    consider({Family::AlongRow, lanes_for(ample_extent(kernel.extents.back())), kernel.rank() - 1});
  }
  if (best.family == Family::AcrossRows && !kernel.has_row() && best.lanes == widest) {
    best.lanes = interleaved_lanes(kernel, best, target);
  }
  return best;
}

double total_cycles(std::span<const Schedule> schedules) {
  double cycles = 0;
  for (const Schedule& schedule : schedules) cycles += schedule.cycles;
  return cycles;
}

Expr emit_schedule(Emitter& emitter, const Schedule& schedule) {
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

std::string to_string(const Schedule& schedule) {
  static constexpr std::array kFamilies = {"across rows", "along the row", "transposed", "contraction",
                                           "Winograd",    "attention",     "quantise",   "quantised contraction"};
  if (schedule.lane_var < 0) return "scalar";
  return fmt::format(
      "{}, {} lanes along i{}{}{}", schedule.decoding ? "decoding" : kFamilies.at(static_cast<size_t>(schedule.family)),
      schedule.lanes, schedule.lane_var, schedule.cross_var < 0 ? "" : fmt::format(" and i{}", schedule.cross_var),
      schedule.blocking ? ", " + to_string(*schedule.blocking) : "");
}

}  // namespace spotweld::cpu
