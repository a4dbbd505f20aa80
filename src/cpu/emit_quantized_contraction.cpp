// Products of quantised activations and weights. A micro-kernel sums one group for a tile in integers, which are then
// scaled and added to the tile's totals. A panel is a tile's width of the weights.
#include <algorithm>

#include "cpu/amx_groups.h"
#include "cpu/bytes.h"
#include "cpu/micro_kernel.h"
#include "cpu/register_tile.h"
#include "cpu/schedule.h"

namespace spotweld::cpu {
namespace {

namespace ins = loops::ins;

constexpr int64_t kMinTaskMultiplies = 1 << 18;  // Products, about four microseconds.
// So few tiles take little longer than reading the weights. Tasks are then small, since the first is not prefetched.
constexpr int64_t kFewTiles = 8;
constexpr int64_t kPrefetchBytes = 2048;  // How far ahead each stream is fetched when only one tile reads it.
constexpr int64_t kPrefetchScales = 128;  // Likewise, in scales: those of eight groups.

class QuantizedEmitter {
 public:
  QuantizedEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        lanes_(schedule.lanes),
        lane_var_(kernel_.parallel - 1),
        product_id_(loops::find<ins::ByteProduct>(kernel_).value()),
        product_(kernel_.body[product_id_]),
        total_(loops::find<ins::Reduce>(kernel_).value()),
        rows_(kernel_.tile.value().rows),
        width_(kernel_.tile.value().lanes),
        panels_(uniform_axis(kernel_.extents[lane_var_], width_)),
        group_(kernel_.extents.back().value()),
        group_bytes_(group_ * product_.as<ins::ByteProduct>()->bits / 8),
        groups_(kernel_.extents.begin() + kernel_.parallel, kernel_.extents.end() - 1) {
    const loops::VarSet weights = dependences(kernel_)[product_.operands[1]];
    for (int var = 0; var < lane_var_; ++var) {
      const bool batch = (weights & loops::var_bit(var)) != 0;
      (batch ? batch_vars_ : row_vars_).push_back(var);
      (batch ? batch_shape_ : tiles_shape_).push_back(kernel_.extents[var]);
    }
    if (row_vars_.empty()) tiles_shape_.emplace_back(1);
    all_rows_ = tiles_shape_.back();
    rows_ = std::min<int64_t>(rows_, all_rows_.range().hi);
    tiles_shape_.back() = ceil_div(all_rows_, rows_);
    tiles_ = max(element_count(tiles_shape_), 1);
    choose_tasks();
  }

  Expr run() {
    totals_ = emitter_.allocate_scratch(kernel_.body[total_].dtype, rows_ * width_);
    if (uses_amx()) amx_.emplace(emitter_, product_id_);
    const Expr tiles = element_count(tiles_shape_);
    Shape counts = batch_shape_;
    counts.insert(counts.end(), {ceil_div(panels_.steps(), task_panels_), ceil_div(tiles, task_tiles_)});
    if (rows_first_) std::swap(counts.end()[-2], counts.back());
    const Expr tasks = max(element_count(counts), 0);
    emitter_.for_each_task(tasks, [&](const Expr& task) {
      Coords at = delinearize(task, counts);
      for (Expr& coordinate : at) coordinate = emitter_.name(coordinate);
      if (rows_first_) std::swap(at.end()[-2], at.back());
      Coords vars(kernel_.rank());
      for (size_t k = 0; k < batch_vars_.size(); ++k) vars[batch_vars_[k]] = at[k];
      const Expr first_panel = at.end()[-2] * task_panels_;
      const Expr first_tile = at.back() * task_tiles_;
      emitter_.loop(first_tile, min(first_tile + task_tiles_, tiles), {0, tiles.range().hi - 1}, [&](const Expr& tile) {
        Coords place = delinearize(tile, tiles_shape_);
        for (Expr& coordinate : place) coordinate = emitter_.name(coordinate);
        place.back() = place.back() * rows_;
        for (size_t k = 0; k < row_vars_.size(); ++k) vars[row_vars_[k]] = place[k];
        const Expr height =
            mod(all_rows_, rows_) == 0 ? rows_ : emitter_.name(clamp(all_rows_ - place.back(), 1, rows_));
        const auto at_row = [&](const Expr& row) { return down(vars, row); };
        if (amx_) emitter_.when_positive(height - kMinAmxRows + 1, [&] { amx_->copy_codes(height, at_row); });
        for_each_step(
            emitter_, panels_, first_panel, min(first_panel + task_panels_, panels_.steps()), [&](const Step& panel) {
              for_each_part(height, [&](const Step& part) { multiply(vars, part, panel, tile); });
              if (amx_)
                emitter_.when_positive(height - kMinAmxRows + 1, [&] { multiply_by_amx(vars, height, panel, tile); });
              emitter_.loop(height, [&](const Expr& row) {
                finish_row(emitter_, down(vars, row), total_, panel, lanes_, totals_ + emitter_.scalar(row * width_));
              });
            });
      });
    });
    if (amx_) amx_->release();
    return tasks;
  }

 private:
  bool uses_amx() const { return is_for_amx(kernel_.tile.value(), function_.target()); }
  int64_t panel_bytes() const { return likely_extent(element_count(groups_)) * group_bytes_ * width_; }

  // Codes that stay in the second-level cache meet the weights a few panels at a time, from the first-level cache.
  // Larger ones pass through it once for as many panels as it holds.
  void choose_tasks() {
    const Target& target = function_.target();
    const int64_t depth = likely_extent(kernel_.row_length());
    const int64_t panels = panels_.steps().value();
    const auto panels_in = [&](int64_t room) {
      return ceil_div(panels, ceil_div(panels, std::clamp<int64_t>(room / panel_bytes(), 1, panels))).value();
    };
    const std::vector<loops::Access> all = accesses(kernel_);
    const int64_t code_bytes = std::ranges::find(all, product_.operands[0], &loops::Access::id)->bytes;
    // Threads divide the outer loop of tasks. If the weights are the smaller part, each thread then keeps to its own
    // rows from kernel to kernel, and no activations pass between cores.
    const int64_t result_bytes = likely_extent(kernel_.parallel_count()) * 4;
    rows_first_ = code_bytes + result_bytes > panels * panel_bytes();
    const int64_t many = panels_in(target.l2_bytes / 4);
    const int64_t few = panels_in(target.l1_bytes * 3 / 4);
    if (all_rows_.is_constant() || uses_amx()) {
      task_panels_ = code_bytes > target.l2_bytes / 2 || rows_first_ || uses_amx() ? many : few;
    } else {
      task_panels_ = few + (many - few) * clamp(tiles_ - kFewTiles, 0, 1);
    }
    task_tiles_ =
        min(ceil_div(kMinTaskMultiplies * (uses_amx() ? 4 : 1), task_panels_ * width_ * rows_ * depth), tiles_);
    // Few tiles would each wait for the weights, if they were on different threads.
    if (!uses_amx()) task_tiles_ = max(task_tiles_, min(tiles_, kFewTiles) * clamp(kFewTiles + 1 - tiles_, 0, 1));
    prefetches_ = panels * panel_bytes() > target.l1_bytes;
  }

  // The rows of a tile of this height, in parts that each have code of their own. None if AMX takes them.
  void for_each_part(const Expr& height, const std::function<void(const Step&)>& body) {
    if (amx_) {
      const Expr few = all_rows_.is_constant() ? mod(all_rows_, rows_) : height;
      if (few.range().lo >= kMinAmxRows || few == 0) return;
      const Axis parts = halving_axis(few, kMinAmxRows / 2);
      return emitter_.when_positive(kMinAmxRows - height,
                                    [&] { for_each_step(emitter_, parts, 0, parts.steps(), body); });
    }
    if (height.is_constant() || !all_rows_.is_constant()) {
      const Axis parts = halving_axis(height, rows_);
      return for_each_step(emitter_, parts, 0, parts.steps(), body);
    }
    emitter_.when_positive(height - rows_ + 1, [&] { body({0, rows_}); });
    emitter_.when_positive(rows_ - height, [&] { body({0, all_rows_.value() % rows_}); });
  }

  Coords down(Coords vars, const Expr& rows) const {
    if (!row_vars_.empty()) vars[row_vars_.back()] = vars[row_vars_.back()] + rows;
    return vars;
  }

  // Sums all groups, for a `part` of the tile's rows, into the totals.
  void multiply(const Coords& corner, const Step& part, const Step& panel, const Expr& tile) {
    const std::vector<Step> vectors = vectors_of(panel, lanes_);
    const Pointer own = totals_ + emitter_.scalar(part.start * width_);
    const auto place = [&](int64_t k) {
      return own + (k / std::ssize(vectors) * width_ + k % std::ssize(vectors) * lanes_);
    };
    const int64_t count = part.width * std::ssize(vectors);
    const bool in_registers = 2 * count + std::ssize(vectors) + 2 <= function_.target().vector_registers();
    const Vec zero = function_.constant(Scalar::of_int(own.dtype, 0), lanes_);
    std::vector<Variable> totals;
    for (int64_t k = 0; k < count; ++k) {
      if (in_registers) {
        totals.push_back(function_.variable(zero));
      } else {
        function_.store(place(k), zero);
      }
    }
    std::vector<Axis> axes;
    for (const Expr& extent : groups_) axes.push_back(uniform_axis(extent));
    for_each_step(emitter_, axes, [&](const std::vector<Step>& group) {
      Coords vars = down(corner, part.start);
      for (size_t k = 0; k < group.size(); ++k) vars[kernel_.parallel + k] = group[k].start;
      prefetch_weights(vars, panel, tile);
      std::vector<Vec> sums =
          multiply_group(*product_.as<ins::ByteProduct>(), operands(vars, part, vectors), function_.target());
      // LLVM would otherwise move the totals to registers that it does not have, and store each twice.
      if (!in_registers) std::ranges::transform(sums, sums.begin(), pinned);
      for (int64_t k = 0; k < count; ++k) {
        const Coords row = down(vars, k / std::ssize(vectors));
        const Step& vector = vectors[k % vectors.size()];
        if (in_registers) {
          totals[k].set(with_group(totals[k].get(), row, vector, sums[k]));
        } else {
          function_.store(place(k), with_group(function_.load(place(k), lanes_), row, vector, sums[k]));
        }
      }
    });
    for (int64_t k = 0; k < std::ssize(totals); ++k) function_.store(place(k), totals[k].get());
  }

  void multiply_by_amx(const Coords& corner, const Expr& height, const Step& panel, const Expr& tile) {
    const std::vector<Step> vectors = vectors_of(panel, lanes_);
    const auto total = [&](const Expr& row, int64_t vector) {
      return totals_ + emitter_.scalar(row * width_ + vector * lanes_);
    };
    emitter_.loop(height, [&](const Expr& row) {
      for (int64_t vector = 0; vector < std::ssize(vectors); ++vector)
        function_.store(total(row, vector), function_.constant(Scalar::of_int(totals_.dtype, 0), lanes_));
    });
    amx_->multiply(
        corner, height, vectors, [&](const Coords& vars) { prefetch_weights(vars, panel, tile); },
        [&](const Coords& vars, const Expr& row, int64_t vector, const Vec& sum) {
          const Pointer place = total(row, vector);
          function_.store(place, with_group(function_.load(place, lanes_), down(vars, row), vectors[vector], sum));
        });
  }

  // Adds a group's scaled sums. The weights and their scales are padded to whole vectors.
  Vec with_group(const Vec& total, const Coords& vars, const Step& vector, const Vec& sum) {
    Point point = vector_point(emitter_, vars, lanes_, {vector.start, lanes_});
    point.values[product_id_] = sum;
    const std::vector<Id>& terms = kernel_.body[total_].operands;
    const Vec term = emitter_.value(point, terms[0]);
    return terms.size() == 1 ? total + term : fma(term, emitter_.value(point, terms[1]), total);
  }

  GroupOperands operands(const Coords& vars, const Step& part, const std::vector<Step>& vectors) {
    const auto value = [this](Coords at, int lanes, int operand) {
      Point point = emitter_.point(std::move(at), lanes, lanes);
      return broadcast(emitter_.value(point, product_.operands[operand]), lanes);
    };
    return {
        .rows = static_cast<int>(part.width),
        .vectors = static_cast<int>(vectors.size()),
        .steps = static_cast<int>(group_ / 4),
        .codes =
            [=, this](int row, int step) {
              Coords at = down(vars, row);
              at.back() = 4 * step + lane(4);
              return value(at, 4, 0);
            },
        .weights =
            [=, this](int vector, int step) {
              Coords at = vars;
              at[lane_var_] = vectors[vector].start + floor_div(lane(4 * lanes_), 4);
              at.back() = 4 * step + mod(lane(4 * lanes_), 4);
              return value(at, 4 * lanes_, 1);
            },
        .sum_of_codes = [=, this](int row) { return value(down(vars, row), 1, 2); },
    };
  }

  // They are too slow a stream for the hardware to run ahead of.
  void prefetch_scales(const Coords& vars) {
    for (const loops::Access& access : accesses(kernel_)) {
      if (access.strides.back() != 0 || access.strides[kernel_.rank() - 2] == 0 || access.strides[lane_var_] == 0 ||
          groups_.empty()) {
        continue;
      }
      Point point = emitter_.point(vars);
      emitter_.prefetch(point, access.id, 1, kPrefetchScales);
    }
  }

  // The tiles that read a task's panels each fetch their share of the next task's. A lone strip is read at the
  // memory's speed, and fetches just ahead of itself.
  void prefetch_weights(Coords vars, const Step& panel, const Expr& tile) {
    if (!prefetches_) return;
    const std::vector<Step> strips = vectors_of(panel, op::kStripColumns);
    for (const Step& strip : strips) {
      vars[lane_var_] = strip.start;
      prefetch_scales(vars);
    }
    vars[lane_var_] = panel.start;
    const int64_t strip_lines = group_bytes_ * op::kStripColumns / kBufferAlignment;
    const int64_t lines = strip_lines * std::ssize(strips);
    const Expr share = emitter_.name(ceil_div(lines, tiles_));
    // A share is one run of the panel, since memory delivers runs faster than scattered lines.
    const Expr group = linearize(std::span(vars).subspan(kernel_.parallel, groups_.size()), groups_);
    const Expr line_in_panel = mod(tile * share, lines) * element_count(groups_) + group * share;
    const Expr next = tiles_ == 1 && strips.size() == 1
                          ? Expr(kPrefetchBytes)
                          : task_panels_ * panel_bytes() + (line_in_panel - group * strip_lines) * kBufferAlignment;
    // On Zen 5, fetching into the first level is up to a fifth faster.
    const int cache_level = function_.target().dot_product && !function_.target().amx ? 1 : 2;
    const auto fetch = [&](const Expr& line) {
      Point point = emitter_.point(vars);
      emitter_.prefetch(point, product_.operands[1], cache_level, next + line * kBufferAlignment);
    };
    if (share.is_constant()) {
      for (int64_t line = 0; line < share.value(); ++line) fetch(line);
    } else {
      emitter_.loop(share, fetch);
    }
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  int lanes_;
  int lane_var_;
  Id product_id_;
  const loops::Instr& product_;
  Id total_;       // The reduction over the groups.
  int64_t rows_;   // Of a tile.
  int64_t width_;  // Of a tile, and a panel.
  Axis panels_;
  int64_t group_;        // Elements.
  int64_t group_bytes_;  // Of one column's weights.
  Shape groups_;

  std::vector<int> batch_vars_;  // Outer variables with weights of their own.
  std::vector<int> row_vars_;    // The others. A tile's rows run along the last.
  Shape batch_shape_;
  Shape tiles_shape_;
  Expr all_rows_;
  Expr tiles_;
  Expr task_panels_;
  Expr task_tiles_;
  bool rows_first_ = false;
  bool prefetches_ = false;
  Pointer totals_;
  std::optional<AmxGroups> amx_;
};

}  // namespace

Expr emit_quantized_contraction(Emitter& emitter, const Schedule& schedule) {
  return QuantizedEmitter(emitter, schedule).run();
}

}  // namespace spotweld::cpu
