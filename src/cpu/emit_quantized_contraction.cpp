// Products of quantised activations and weights. A micro-kernel sums one group for a tile in integers, which are then
// scaled and added to the tile's totals. A panel is a tile's width of the weights.
#include <algorithm>
#include <utility>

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
constexpr int64_t kMaxAmxRows = 256;      // Of a tile. Each weight is read once for this many.
constexpr int64_t kShortPartRows = 4;     // Of a tile that has too few for AMX.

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
        width_(uses_amx() ? Amx::kSide : kernel_.tile.value().lanes),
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
    if (uses_amx()) {
      rows_shape_ = std::exchange(tiles_shape_, Shape{element_count(tiles_shape_)});
    }
    all_rows_ = tiles_shape_.back();
    rows_ = uses_amx() ? amx_rows() : std::min<int64_t>(rows_, all_rows_.range().hi);
    tiles_shape_.back() = ceil_div(all_rows_, rows_);
    tiles_ = max(element_count(tiles_shape_), 1);
    prefetches_ = panels_.steps().value() * panel_bytes() > function_.target().l1_bytes;
    if (!uses_amx()) choose_tasks();
  }

  Expr run() {
    totals_ = emitter_.allocate_scratch(kernel_.body[total_].dtype, rows_ * width_);
    return uses_amx() ? run_with_amx() : run_with_vectors();
  }

 private:
  using AtRow = std::function<Coords(const Expr& row)>;  // Of the tile.

  // One of the `count` passes over a panel that together prefetch the panel so many `ahead`.
  struct Turn {
    Expr number = 0;
    Expr count = 1;
    Expr ahead = 1;
  };

  Expr run_with_vectors() {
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
        const Expr height = height_from(place.back());
        const auto prefetch = [&](const Coords& at_group, const Step& panel) {
          prefetch_weights(at_group, panel, {tile, tiles_, task_panels_});
        };
        const AtRow at_row = [&](const Expr& row) { return down(vars, row); };
        for_each_step(emitter_, panels_, first_panel, min(first_panel + task_panels_, panels_.steps()),
                      [&](const Step& panel) {
                        for_each_part(height, [&](const Step& part) { multiply(at_row, part, panel, prefetch); });
                        finish(at_row, height, panel);
                      });
      });
    });
    return tasks;
  }

  // A tile's rows are consecutive in all of the row variables together. A grain copies their codes, and its panels
  // stream past them. The vector units take a last tile of few rows.
  Expr run_with_amx() {
    AmxGroups amx(emitter_, product_id_, rows_);
    Shape counts = batch_shape_;
    counts.push_back(tiles_shape_[0]);
    const auto run_grain = [&](const Coords& at, const Expr& first, const Expr& end) {
      const Expr top = at.back() * rows_;
      const Expr height = height_from(top);
      const AtRow at_row = [&](const Expr& row) {
        Coords vars(kernel_.rank());
        for (size_t k = 0; k < batch_vars_.size(); ++k) vars[batch_vars_[k]] = at[k];
        const Coords place = delinearize(top + row, rows_shape_);
        for (size_t k = 0; k < row_vars_.size(); ++k)
          vars[row_vars_[k]] = place.size() == 1 ? place[k] : emitter_.name(place[k]);
        return vars;
      };
      emitter_.when_positive(height - least_amx_rows() + 1,
                             [&] { emitter_.unless_kept([&] { amx.copy_codes(height, at_row); }); });
      for_each_step(emitter_, panels_, first, end, [&](const Step& panel) {
        for_each_short_part(height, [&](const Step& part) {
          multiply(at_row, part, panel, [&](const Coords& vars, const Step&) { prefetch_weights(vars, panel, {}); });
        });
        emitter_.when_positive(height - least_amx_rows() + 1, [&] {
          const auto prefetch = [&](const Coords& vars, const Expr& turn, const Expr& turns) {
            prefetch_weights(vars, panel, {turn, turns});
          };
          amx.multiply(at_row(0), height, vectors_of(panel, lanes_), prefetch, totals_);
        });
        finish(at_row, height, panel);
      });
    };
    const Expr tasks = emitter_.for_each_keeping_grain(counts, panels_.steps(), run_grain);
    amx.release();
    return tasks;
  }

  Expr height_from(const Expr& top) {
    return mod(all_rows_, rows_) == 0 ? rows_ : emitter_.name(clamp(all_rows_ - top, 1, rows_));
  }

  void finish(const AtRow& at_row, const Expr& height, const Step& panel) {
    emitter_.loop(height, [&](const Expr& row) {
      finish_row(emitter_, at_row(row), total_, panel, lanes_, totals_ + emitter_.scalar(row * width_));
    });
  }

  // Weights that stay in the cache need no more than one block of rows, whose results are then written nearly in order.
  int64_t amx_rows() const {
    const int64_t room = function_.target().l2_bytes / 4;
    if (panels_.steps().value() * panel_bytes() <= room) return Amx::kSide;
    const int64_t most = std::clamp<int64_t>(room / likely_extent(kernel_.row_length()), Amx::kSide, kMaxAmxRows);
    const int64_t blocks = ceil_div(all_rows_.is_constant() ? all_rows_.value() : most, Amx::kSide).value();
    return ceil_div(blocks, ceil_div(blocks, most / Amx::kSide)).value() * Amx::kSide;
  }

  bool uses_amx() const { return is_for_amx(kernel_.tile.value(), function_.target()); }
  int least_amx_rows() const { return min_amx_rows(product_.as<ins::ByteProduct>()->bits); }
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
    if (all_rows_.is_constant()) {
      task_panels_ = code_bytes > target.l2_bytes / 2 || rows_first_ ? many : few;
    } else {
      task_panels_ = few + (many - few) * clamp(tiles_ - kFewTiles, 0, 1);
    }
    task_tiles_ = min(ceil_div(kMinTaskMultiplies, task_panels_ * width_ * rows_ * depth), tiles_);
    // Few tiles would each wait for the weights, if they were on different threads.
    task_tiles_ = max(task_tiles_, min(tiles_, kFewTiles) * clamp(kFewTiles + 1 - tiles_, 0, 1));
  }

  // The rows of a tile that has too few for AMX, in parts that each have code of their own.
  void for_each_short_part(const Expr& height, const std::function<void(const Step&)>& body) {
    const Expr few = all_rows_.is_constant() ? mod(all_rows_, rows_) : height;
    if (few.range().lo >= least_amx_rows() || few == 0) return;
    const Axis parts = halving_axis(few, kShortPartRows);
    emitter_.when_positive(least_amx_rows() - height, [&] { for_each_step(emitter_, parts, 0, parts.steps(), body); });
  }

  // Likewise for any tile, without AMX.
  void for_each_part(const Expr& height, const std::function<void(const Step&)>& body) {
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
  void multiply(const AtRow& at_row, const Step& part, const Step& panel,
                const std::function<void(const Coords&, const Step&)>& prefetch) {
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
    std::vector<Coords> rows;
    rows.reserve(part.width);
    for (int64_t row = 0; row < part.width; ++row) rows.push_back(at_row(part.start + row));
    std::vector<Axis> axes;
    for (const Expr& extent : groups_) axes.push_back(uniform_axis(extent));
    for_each_step(emitter_, axes, [&](const std::vector<Step>& group) {
      for (Coords& vars : rows) {
        for (size_t k = 0; k < group.size(); ++k) vars[kernel_.parallel + k] = group[k].start;
      }
      prefetch(rows[0], panel);
      std::vector<Vec> sums =
          multiply_group(*product_.as<ins::ByteProduct>(), operands(rows, vectors), function_.target());
      // LLVM would otherwise move the totals to registers that it does not have, and store each twice.
      if (!in_registers) std::ranges::transform(sums, sums.begin(), pinned);
      for (int64_t k = 0; k < count; ++k) {
        const Coords& row = rows[k / vectors.size()];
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

  // Adds a group's scaled sums. The weights and their scales are padded to whole vectors.
  Vec with_group(const Vec& total, const Coords& vars, const Step& vector, const Vec& sum) {
    Point point = vector_point(emitter_, vars, lanes_, {vector.start, lanes_});
    point.values[product_id_] = sum;
    const std::vector<Id>& terms = kernel_.body[total_].operands;
    const Vec term = emitter_.value(point, terms[0]);
    return terms.size() == 1 ? total + term : fma(term, emitter_.value(point, terms[1]), total);
  }

  GroupOperands operands(const std::vector<Coords>& rows, const std::vector<Step>& vectors) {
    const auto value = [this](Coords at, int lanes, int operand) {
      Point point = emitter_.point(std::move(at), lanes, lanes);
      return broadcast(emitter_.value(point, product_.operands[operand]), lanes);
    };
    return {
        .rows = static_cast<int>(rows.size()),
        .vectors = static_cast<int>(vectors.size()),
        .steps = static_cast<int>(group_ / 4),
        .codes =
            [=](int row, int step) {
              Coords at = rows[row];
              at.back() = 4 * step + lane(4);
              return value(at, 4, 0);
            },
        .weights =
            [=, this](int vector, int step) {
              Coords at = rows[0];
              at[lane_var_] = vectors[vector].start + floor_div(lane(4 * lanes_), 4);
              at.back() = 4 * step + mod(lane(4 * lanes_), 4);
              return value(at, 4 * lanes_, 1);
            },
        .sum_of_codes = [=](int row) { return value(rows[row], 1, 2); },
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

  // The turns that read a panel each fetch their share of a later one. A lone strip is read at the
  // memory's speed, and fetches just ahead of itself.
  void prefetch_weights(Coords vars, const Step& panel, const Turn& turn) {
    if (!prefetches_) return;
    const std::vector<Step> strips = vectors_of(panel, op::kStripColumns);
    for (const Step& strip : strips) {
      vars[lane_var_] = strip.start;
      prefetch_scales(vars);
    }
    vars[lane_var_] = panel.start;
    const int64_t strip_lines = group_bytes_ * op::kStripColumns / kBufferAlignment;
    const int64_t lines = strip_lines * std::ssize(strips);
    const Expr share = emitter_.name(ceil_div(lines, turn.count));
    // A share is one run of the panel, since memory delivers runs faster than scattered lines.
    const Expr group = linearize(std::span(vars).subspan(kernel_.parallel, groups_.size()), groups_);
    const Expr line_in_panel = mod(turn.number * share, lines) * element_count(groups_) + group * share;
    const Expr next = turn.count == 1 && strips.size() == 1
                          ? Expr(kPrefetchBytes)
                          : turn.ahead * panel_bytes() + (line_in_panel - group * strip_lines) * kBufferAlignment;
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
  Shape rows_shape_;  // With AMX, whose `tiles_shape_` is one count.
  Shape tiles_shape_;
  Expr all_rows_;
  Expr tiles_;
  Expr task_panels_;
  Expr task_tiles_;
  bool rows_first_ = false;
  bool prefetches_ = false;
  Pointer totals_;
};

}  // namespace

Expr emit_quantized_contraction(Emitter& emitter, const Schedule& schedule) {
  return QuantizedEmitter(emitter, schedule).run();
}

}  // namespace spotweld::cpu
