// Pointwise kernels, reductions, scans, sorts and scatters: for each row, or vector of rows, one loop for each pass.
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <utility>

#include "cpu/accumulator.h"
#include "cpu/nest.h"
#include "cpu/row_passes.h"
#include "cpu/schedule.h"
#include "cpu/sliding.h"
#include "cpu/sort_items.h"
#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

using loops::Instr;
using loops::Kernel;
namespace ins = loops::ins;

// Vector instructions in one step of a loop: enough independent work to hide the latency of an accumulator.
constexpr int64_t kUnrolledCost = 64;
constexpr int64_t kMaxChains = 4;          // Along a row.
constexpr int64_t kMaxStrip = 8;           // Vectors of adjacent rows: long enough runs for the hardware prefetcher.
constexpr int64_t kMaxRepeatedCode = 600;  // Vector instructions, over all the borders and the interior of a kernel.
constexpr int64_t kMinKeptVectors = 6;     // Fewer do not pay for walking memory in strides.
constexpr int64_t kStepsAhead = 16;        // Along a row: about the latency of memory.
constexpr int64_t kUncachedTableBytes =
    32 << 20;                      // A smaller table fits a last-level cache, where prefetching only costs.
constexpr int64_t kMinStrips = 8;  // So that threads have something to share.

// Vector registers that one chain's accumulators take.
int64_t registers_per_chain(const Kernel& kernel, const RowPass& pass, int lanes, const Target& target) {
  int64_t bytes = 0;
  for (const std::vector<Id>* ids : {&pass.reductions, &pass.scans}) {
    for (const Id id : *ids) bytes += (byte_size(kernel.body[id].dtype) + (kernel.body[id].index == 0 ? 0 : 4)) * lanes;
  }
  return std::max<int64_t>(ceil_div(bytes, target.vector_bytes()).value(), 1);
}

class RowEmitter {
 public:
  RowEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        schedule_(schedule),
        along_row_(schedule.family == Family::AlongRow) {
    const int64_t row_bytes = estimate(kernel_.row_length()) * 4 * (along_row_ ? 1 : schedule.lanes);
    plan_ = plan_row_passes(kernel_, row_bytes <= function_.target().l2_bytes / 4);
    if (!along_row_ && schedule.lane_var >= 0) choose_step();
    plan_prefetch();
  }

  Expr run() {
    const std::vector<int> order = loop_order();
    const bool across = !along_row_ && schedule_.lane_var >= 0;
    const auto lane_axis = std::ranges::find(order, schedule_.lane_var) - order.begin();
    std::vector<Axis> axes(order.size());
    int64_t code = cost_of(kernel_.body) + 1;
    for (size_t k = order.size(); k-- > 0;) {
      const int var = order[k];
      axes[k] = var == schedule_.lane_var
                    ? split_axis(kernel_, var, schedule_.lanes, strip_)
                    : split_axis(kernel_, var, 1, sliding_ && var == sliding_->var ? sliding_->steps : 1);
      if (var != schedule_.lane_var && code * axes[k].copies() > kMaxRepeatedCode) {
        axes[k] = uniform_axis(kernel_.extents[var]);
      }
      code *= axes[k].copies();
    }
    allocate_scratch();
    double steps = 1;
    for (const Axis& axis : axes) steps *= static_cast<double>(likely_extent(axis.steps()));
    return for_each_step_in_tasks(emitter_, axes, std::max(schedule_.cycles / steps, 1.0), [&](const auto& at) {
      Coords vars(kernel_.rank());
      for (size_t k = 0; k < at.size(); ++k) vars[order[k]] = at[k].start;
      std::vector<Point> rows;
      if (!across) rows.push_back(emitter_.point(vars));
      for (const Step& vector : across ? vectors_of(at[lane_axis], schedule_.lanes) : std::vector<Step>{}) {
        const int active = static_cast<int>(vector.width);
        vars[schedule_.lane_var] = vector.start + lane(active);
        rows.push_back(emitter_.point(vars, schedule_.lanes, active, vector.missing));
      }
      if (sliding_) {
        slide(rows, sliding_->var, at[std::ranges::find(order, sliding_->var) - order.begin()].width);
      }
      for (const RowPass& pass : plan_.passes) emit_pass(pass, rows);
      for (Point& row : rows) emitter_.run(row, plan_.effects);
    });
  }

 private:
  // The state of one pass over one vector of rows, or over one of several interleaved parts of a row.
  struct Chain {
    std::map<Id, Accumulator> accumulators;
    std::vector<Scanner> scanners;
  };

  int unroll(const RowPass& pass, int64_t most) const {
    const int64_t by_registers = function_.target().vector_registers() / 2 /
                                 registers_per_chain(kernel_, pass, schedule_.lanes, function_.target());
    const int64_t by_cost = kUnrolledCost / (pass.cost + std::ssize(pass.reductions) + 1);
    return static_cast<int>(
        std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(std::min({most, by_registers, by_cost}), 1))));
  }

  // The parallel variables, outermost first. Lanes come last, unless another loop inside them would keep many vectors
  // in registers, as with the weights of a depthwise convolution.
  std::vector<int> loop_order() const {
    std::vector<int> order;
    for (int var = 0; var < kernel_.parallel; ++var) {
      if (var != schedule_.lane_var) order.push_back(var);
    }
    if (along_row_ || schedule_.lane_var < 0) return order;
    const bool keeps_many = !order.empty() && !kernel_.has_row() &&
                            std::ranges::count_if(accesses(kernel_), [&](const loops::Access& access) {
                              return access.strides[order.back()] == 0 && access.strides[schedule_.lane_var] != 0;
                            }) >= kMinKeptVectors;
    order.insert(order.end() - (keeps_many ? 1 : 0), schedule_.lane_var);
    return order;
  }

  // Repeats the rows for `steps` values of `var`. All their loads come before the first store, so that equal ones
  // merge.
  void slide(std::vector<Point>& rows, int var, int64_t steps) {
    for (size_t k = 0, count = rows.size(); k < count * (steps - 1); ++k) {
      Point next = rows[k];
      next.vars[var] = next.vars[var] + 1;
      rows.push_back(std::move(next));
    }
    if (kernel_.has_row()) return;
    for (Point& row : rows) {
      for (const Id id : plan_.effects) kernel_.body[id].for_each_input([&](Id input) { emitter_.value(row, input); });
    }
  }

  // A step takes a strip of vectors, or else several places of a window.
  void choose_step() {
    if (kernel_.has_row()) {
      sliding_ = find_sliding_row(kernel_, schedule_, function_.target());
    } else if (const int innermost = loop_order().back(); innermost != schedule_.lane_var) {
      sliding_ = find_sliding_body(kernel_, innermost);
    }
    const int strip = choose_strip();
    if (sliding_ && 2 * sliding_->steps <= strip) sliding_.reset();
    if (!sliding_) strip_ = strip;
  }

  int choose_strip() const {
    if (plan_.passes.empty()) return 1;
    int64_t strip = std::min(kMaxStrip, estimate(kernel_.parallel_count()) / schedule_.lanes / kMinStrips);
    for (const RowPass& pass : plan_.passes) strip = unroll(pass, strip);
    return static_cast<int>(strip);
  }

  // The row, with its last variable rounded up to whole vectors if lanes run along it.
  Shape padded_row() const {
    Shape row(kernel_.extents.begin() + kernel_.parallel, kernel_.extents.end());
    if (along_row_) row.back() = ceil_div(row.back(), schedule_.lanes) * schedule_.lanes;
    return row;
  }

  void allocate_scratch() {
    const Expr length = element_count(padded_row()) * (along_row_ ? 1 : strip_ * schedule_.lanes);
    for (const RowPass& pass : plan_.passes) {
      for (const Id id : pass.saved) saved_[id] = emitter_.allocate_scratch(kernel_.body[id].dtype, length);
      for (const Id id : pass.reductions) {
        // A key and a position for each item, and as much again for merging.
        if (kernel_.body[id].is<ins::Sort>()) saved_[id] = emitter_.allocate_scratch(DType::I64, 4 * length);
      }
    }
  }

  void emit_pass(const RowPass& pass, std::vector<Point>& rows) {
    for (Point& row : rows) {
      for (const Id id : pass.invariants) emitter_.value(row, id);
    }
    const int parts = along_row_ && pass.scans.empty() && !pass.reductions.empty() ? unroll(pass, kMaxChains) : 1;
    std::vector<Axis> axes;
    Expr steps = 1;
    for (int var = kernel_.parallel; var < kernel_.rank(); ++var) {
      axes.push_back(var == schedule_.lane_var ? split_axis(kernel_, var, schedule_.lanes, parts)
                                               : uniform_axis(kernel_.extents[var]));
      steps = steps * axes.back().steps();
    }
    std::vector<Chain> chains(
        along_row_ ? std::min<int64_t>(parts, ceil_div(kernel_.extents.back(), schedule_.lanes).range().hi)
                   : std::ssize(rows));
    bool flushes = false;
    for (Chain& chain : chains) {
      for (const Id id : pass.reductions) {
        if (kernel_.body[id].is<ins::Sort>()) continue;
        flushes |= chain.accumulators.try_emplace(id, emitter_, id, schedule_.lanes, steps.range().hi)
                       .first->second.needs_flush();
      }
      for (const Id id : pass.scans) chain.scanners.emplace_back(emitter_, id, schedule_.lanes, along_row_);
    }
    const Variable counter = function_.variable(function_.index(0));
    const int64_t interval = sliding_ ? std::bit_floor<uint64_t>(2 * Accumulator::kFlushInterval / sliding_->taps)
                                      : Accumulator::kFlushInterval;
    if (sliding_) {  // Its taps are innermost.
      axes.erase(axes.begin() + (sliding_->tap_var - kernel_.parallel));
      axes.push_back(uniform_axis(kernel_.extents[sliding_->tap_var], sliding_->taps));
    }
    for_each_step(emitter_, axes, [&](const std::vector<Step>& at) {
      for (const std::vector<Step>& place : unrolled_taps(at)) emit_step(pass, rows, chains, place);
      if (!flushes) return;
      counter.set(counter.get() + 1);
      const auto flush = [&] {
        for (Chain& chain : chains) {
          for (auto& entry : chain.accumulators) entry.second.flush();
        }
      };
      function_.when((counter.get() & (interval - 1)) == 0, flush, true);
    });
    finish_pass(pass, rows, chains);
  }

  // The places that one iteration covers, each in the order of the row's variables.
  std::vector<std::vector<Step>> unrolled_taps(const std::vector<Step>& at) const {
    if (!sliding_) return {at};
    std::vector<std::vector<Step>> places(at.back().width, {at.begin(), at.end() - 1});
    for (int64_t tap = 0; std::vector<Step> & place : places)
      place.insert(place.begin() + (sliding_->tap_var - kernel_.parallel), Step{at.back().start + tap++});
    return places;
  }

  void emit_step(const RowPass& pass, const std::vector<Point>& rows, std::vector<Chain>& chains,
                 const std::vector<Step>& at) {
    Coords place;
    for (const Step& step : at) place.push_back(step.start);
    const std::vector<Step> vectors = along_row_ ? vectors_of(at.back(), schedule_.lanes) : std::vector<Step>{};
    for (size_t k = 0; k < (along_row_ ? vectors.size() : rows.size()); ++k) {
      Point point = rows[along_row_ ? 0 : k];
      if (along_row_) place.back() = vectors[k].start;
      std::ranges::copy(place, point.vars.begin() + kernel_.parallel);
      Expr slot = linearize(place, padded_row());
      if (along_row_) {
        point.lanes = schedule_.lanes;
        point.active = static_cast<int>(vectors[k].width);
        point.missing = vectors[k].missing;
        point.vars.back() = point.vars.back() + lane(point.active);
      } else {
        slot = (slot * strip_ + static_cast<int64_t>(k)) * schedule_.lanes;
        if (&pass == &plan_.passes.front() && std::cmp_less(k, strip_))
          prefetch_columns(point, static_cast<int64_t>(k));
      }
      emit_element(pass, point, chains[k], slot);
    }
  }

  // `slot` is the element's place in each saved row.
  void emit_element(const RowPass& pass, Point& point, Chain& chain, const Expr& slot) {
    const auto saved = [&](Id id, const Expr& offset) { return saved_.at(id) + emitter_.scalar(offset); };
    for (const Id id : pass.restored) {
      point.values[id] = kernel_.body[id].is<ins::Sort>() ? load_sorted_positions(saved(id, slot * 2), schedule_.lanes)
                                                          : function_.load(saved(id, slot), schedule_.lanes);
    }
    if (&pass == prefetching_) prefetch_next_row(point);
    if (!gathers_.empty()) prefetch_gathers(point);
    for (Scanner& scanner : chain.scanners) scanner.advance(point);
    for (const Id id : pass.reductions) {
      const Instr& instr = kernel_.body[id];
      if (const auto* sort = instr.as<ins::Sort>()) {
        store_sort_items(saved(id, slot * 2), emitter_.value(point, instr.operands[0]), sort->descending,
                         emitter_.scalar(slot), schedule_.lanes);
      } else {
        chain.accumulators.at(id).add(point, along_row_ ? emitter_.active_lanes(point) : Vec{});
      }
    }
    for (const Id id : pass.saved)
      function_.store(saved(id, slot), broadcast(emitter_.value(point, id), schedule_.lanes));
    emitter_.run(point, pass.effects);
  }

  // A strip reads a few lines and then skips many, which the hardware follows badly, and not across pages.
  void find_columns() {
    if (along_row_ || schedule_.lane_var < 0 || !kernel_.has_row()) return;
    for (const loops::Access& access : accesses(kernel_)) {
      if (!access.writes && access.bytes > function_.target().l2_bytes && access.strides[schedule_.lane_var] == 1 &&
          access.strides.back() > int64_t{strip_} * schedule_.lanes && !access.index.uses(VarKind::Value) &&
          likely_extent(kernel_.extents.back()) > 2 * kStepsAhead) {
        columns_.push_back(access.id);
      }
    }
  }

  // Once for each cache line. `vector` counts within the strip.
  void prefetch_columns(const Point& here, int64_t vector) {
    for (const Id id : columns_) {
      if (vector * schedule_.lanes * byte_size(kernel_.body[id].dtype) % kBufferAlignment != 0) continue;
      Point ahead = emitter_.point(here.vars, here.lanes, here.active, here.missing);
      ahead.vars.back() = ahead.vars.back() + kStepsAhead;
      emitter_.prefetch(ahead, id, 2);
    }
  }

  // Rows that a reduction gathers from a large table lie anywhere, so the hardware cannot foresee them.
  void find_gathers() {
    if (along_row_ || schedule_.lane_var < 0 || plan_.passes.size() != 1 || has_ordered_row(kernel_)) return;
    for (const loops::Access& access : accesses(kernel_)) {
      if (access.strides.back() == loops::kFarStride && access.strides[schedule_.lane_var] == 1 &&
          access.index.range().hi > kUncachedTableBytes / byte_size(kernel_.body[access.id].dtype)) {
        gathers_.push_back(access.id);
      }
    }
  }

  // Near the end of a row, it goes on into the next.
  void prefetch_gathers(const Point& here) {
    const int outer = kernel_.parallel - (schedule_.lane_var == kernel_.parallel - 1 ? 2 : 1);
    Point ahead = emitter_.point(here.vars, here.lanes, here.active, here.missing);
    const Expr position = ahead.vars.back() + kStepsAhead;
    ahead.vars.back() = mod(position, kernel_.extents.back());
    if (outer >= 0) {
      ahead.vars[outer] =
          min(ahead.vars[outer] + floor_div(position, kernel_.extents.back()), kernel_.extents[outer] - 1);
    }
    for (const Id id : gathers_) emitter_.prefetch(ahead, id, 2);
  }

  // Only the first pass waits for memory, so the costliest of the others fetches the next row meanwhile.
  void plan_prefetch() {
    find_columns();
    find_gathers();
    if (!along_row_ || plan_.passes.size() < 2 || kernel_.parallel == 0) return;
    for (const loops::Access& access : accesses(kernel_)) {
      const int64_t next_row = access.strides[kernel_.parallel - 1];
      if (!access.writes && access.bytes > function_.target().l2_bytes && access.strides.back() == 1 && next_row > 0 &&
          !access.index.uses(VarKind::Value)) {
        streams_.push_back(access.id);
      }
    }
    prefetching_ = &*std::max_element(plan_.passes.begin() + 1, plan_.passes.end(),
                                      [](const RowPass& a, const RowPass& b) { return a.cost < b.cost; });
  }

  void prefetch_next_row(const Point& here) {
    Point next = emitter_.point(here.vars, here.lanes, here.active, here.missing);
    next.vars[kernel_.parallel - 1] = next.vars[kernel_.parallel - 1] + 1;
    const bool fits = estimate(kernel_.row_length()) * 4 * std::ssize(streams_) <= function_.target().l1_bytes / 4;
    for (const Id id : streams_) emitter_.prefetch(next, id, fits ? 1 : 2);
  }

  void finish_pass(const RowPass& pass, std::vector<Point>& rows, const std::vector<Chain>& chains) {
    for (const Id id : pass.reductions) {
      if (const auto* sort = kernel_.body[id].as<ins::Sort>()) {
        static constexpr std::array kRoutines = {Routine::stable_sort, Routine::top_sorted, Routine::top_unsorted};
        function_.call_sort(kRoutines.at(static_cast<size_t>(sort->ordering)), saved_.at(id),
                            emitter_.scalar(kernel_.row_length()), emitter_.scalar(sort->count));
      } else if (along_row_) {
        std::vector<Accumulator> parts;
        parts.reserve(chains.size());
        for (const Chain& chain : chains) parts.push_back(chain.accumulators.at(id));
        emitter_.supply(rows[0], id, Accumulator::finish_together(parts));
      } else {
        for (size_t k = 0; k < rows.size(); ++k) emitter_.supply(rows[k], id, chains[k].accumulators.at(id).finish());
      }
    }
  }

  Emitter& emitter_;
  Function& function_;
  const Kernel& kernel_;
  const Schedule& schedule_;
  bool along_row_;
  RowPasses plan_;
  std::optional<Sliding> sliding_;
  int strip_ = 1;  // Vectors of rows in one step.
  std::map<Id, Pointer> saved_;
  std::vector<Id> streams_;  // Loads that miss the cache.
  std::vector<Id> columns_;
  std::vector<Id> gathers_;
  const RowPass* prefetching_ = nullptr;
};

}  // namespace

Expr emit_rows(Emitter& emitter, const Schedule& schedule) { return RowEmitter(emitter, schedule).run(); }

}  // namespace spotweld::cpu
