// A task copies a run of its panels to scratch memory, and then one tile's rows after another.
#include "cpu/emit_pairs.h"

#include "cpu/pairs.h"
#include "cpu/register_tile.h"

namespace spotweld::cpu {
namespace {

class PairEmitter {
 public:
  PairEmitter(Emitter& emitter, const Blocking& blocking)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        blocking_(blocking),
        dot_(loops::find<loops::ins::Reduce>(kernel_).value()),
        rows_(blocking.rows),
        width_(blocking.width),
        row_vars_(blocking.shared_vars),
        multiplier_(emitter, blocking.pairs, rows_, blocking.run_steps) {
    row_vars_.push_back(kernel_.parallel - 2);
    for (const int var : row_vars_) rows_shape_.push_back(kernel_.extents[var]);
  }

  Expr run() {
    const Expr kept = blocking_.runs != 1 ? blocking_.task_tiles * blocking_.task_panels : 1;
    sums_ = emitter_.allocate_scratch(DType::F32, kept * (rows_ * width_));
    second_ = emitter_.allocate_scratch(DType::I32, blocking_.task_panels * panel_length());
    Shape counts = blocking_.batch_shape;
    counts.push_back(ceil_div(blocking_.panels.steps(), blocking_.task_panels));
    counts.push_back(ceil_div(blocking_.tiles_shape[0], blocking_.task_tiles));
    const auto run_grain = [&](const Coords& at, const Expr& first, const Expr& end) {
      vars_.assign(kernel_.rank(), 0);
      for (size_t k = 0; k < blocking_.batch_vars.size(); ++k) vars_[blocking_.batch_vars[k]] = at[k];
      first_panel_ = at.end()[-2] * blocking_.task_panels;
      const Expr base = at.back() * blocking_.task_tiles;
      const Expr end_tile = min(base + end, blocking_.tiles_shape[0]);
      emitter_.when_positive(end_tile - base - first, [&] {
        emitter_.loop(blocking_.runs, [&](const Expr& run) { sum_run(run, base + first, end_tile); });
      });
    };
    const Expr tasks = emitter_.for_each_grain(counts, blocking_.task_tiles, run_grain);
    multiplier_.release();
    return tasks;
  }

 private:
  // The rows of a tile are consecutive in all of the row variables together.
  struct Tile {
    Expr top;
    Expr height;
  };

  void sum_run(const Expr& run, const Expr& first_tile, const Expr& end_tile) {
    run_ = run;
    steps_ =
        emitter_.name(clamp(element_count(blocking_.depth_shape) - run * blocking_.run_steps, 0, blocking_.run_steps));
    const Vec second_exponent = copy_panels();
    const Expr& tiles = blocking_.tiles_shape[0];
    emitter_.loop(first_tile, end_tile, {0, tiles.range().hi - 1}, [&](const Expr& number) {
      const Expr all = element_count(rows_shape_);
      const Tile tile{number * rows_,
                      mod(all, rows_) == 0 ? rows_ : emitter_.name(clamp(all - number * rows_, 1, rows_))};
      const Vec first_exponent = copy_rows(tile);
      for_each_panel([&](const Step& panel, const Expr& place) {
        const Expr slot = blocking_.runs != 1 ? (number - first_tile) * blocking_.task_panels + place : 0;
        const Pointer sums = sums_ + emitter_.scalar(slot * (rows_ * width_));
        const int64_t count = ceil_div(panel.width, kPairLanes).value();
        multiplier_.multiply({tile.height, steps_, strips_at(place), count, sums, width_, run}, first_exponent,
                             second_exponent);
        emitter_.when_positive(run + 2 - blocking_.runs, [&] {
          emitter_.loop(tile.height, [&](const Expr& row) {
            finish_row(emitter_, at_row(tile.top + row), dot_, panel, kPairLanes, sums + emitter_.scalar(row * width_));
          });
        });
      });
    });
  }

  // `place` counts from the task's first panel.
  void for_each_panel(const std::function<void(const Step& panel, const Expr& place)>& body) {
    const Expr end = min(first_panel_ + blocking_.task_panels, blocking_.panels.steps());
    for_each_step(emitter_, blocking_.panels, first_panel_, end,
                  [&](const Step& panel) { body(panel, floor_div(panel.start, width_) - first_panel_); });
  }

  int64_t panel_length() const { return width_ / kPairLanes * multiplier_.strip_length(); }
  Pointer strips_at(const Expr& place) { return second_ + emitter_.scalar(place * panel_length()); }
  Id narrow(int operand) const { return bfloat16_behind(kernel_, kernel_.body[dot_].operands[operand]).value(); }

  Coords at_row(const Expr& row) {
    Coords vars = vars_;
    const Coords place = delinearize(emitter_.name(row), rows_shape_);
    for (size_t k = 0; k < place.size(); ++k) vars[row_vars_[k]] = emitter_.name(place[k]);
    return vars;
  }

  // Moves to the start of one of the run's steps, and returns how many of its elements lie past the end.
  Expr move_to_step(Coords& vars, const Expr& step) {
    const Coords place = delinearize(emitter_.name(run_ * blocking_.run_steps + step), blocking_.depth_shape);
    for (size_t k = 0; k < place.size(); ++k) vars[kernel_.parallel + k] = emitter_.name(place[k]);
    vars.back() = vars.back() * kPairStep;
    const Expr& length = kernel_.extents.back();
    return mod(length, kPairStep) == 0 ? 0 : emitter_.name(clamp(vars.back() + kPairStep - length, 0, kPairStep - 1));
  }

  // Returns the least exponent.
  Vec copy_rows(const Tile& tile) {
    const LeastExponent least(function_);
    emitter_.loop(tile.height, [&](const Expr& row) {
      Coords vars = at_row(tile.top + row);
      emitter_.loop(steps_, [&](const Expr& step) {
        const Expr missing = move_to_step(vars, step);
        prefetch_later_row(vars);
        vars.back() = vars.back() + lane(kPairStep);
        Point point = emitter_.point(vars, kPairStep, kPairStep, missing);
        multiplier_.store_row(row, step, multiplier_.pairs_along(point, narrow(0)), least);
      });
    });
    return least.get();
  }

  void prefetch_later_row(Coords vars) {
    if (!blocking_.streamed) return;
    vars[row_vars_.back()] = vars[row_vars_.back()] + rows_;
    Point point = emitter_.point(std::move(vars));
    emitter_.prefetch(point, blocking_.streamed->id, 2);
  }

  // Returns the least exponent.
  Vec copy_panels() {
    const LeastExponent least(function_);
    for_each_panel([&](const Step& panel, const Expr& place) {
      with_fitted_width(emitter_, panel, kPairLanes, [&](const Step& fitted) {
        emitter_.loop(steps_, [&](const Expr& step) {
          Coords vars = vars_;
          const Expr length = kPairStep - move_to_step(vars, step);
          const std::vector<Step> strips = vectors_of(fitted, kPairLanes);
          const auto bits = [&](int64_t strip, const Expr& k) {
            Coords at = vars;
            at.back() = at.back() + k;
            Point point = vector_point(emitter_, std::move(at), kPairLanes, strips[strip]);
            return multiplier_.bits_of(point, narrow(1));
          };
          multiplier_.store_strips(strips_at(place), std::ssize(strips), step, length, bits, least);
        });
      });
    });
    return least.get();
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const Blocking& blocking_;
  Id dot_;
  int64_t rows_;   // Of a tile.
  int64_t width_;  // Of a tile, and a panel.
  std::vector<int> row_vars_;
  Shape rows_shape_;
  PairMultiplier multiplier_;
  Pointer second_;  // The copy of the task's panels.
  Pointer sums_;

  // Where the code that is being emitted stands.
  Coords vars_;
  Expr first_panel_;
  Expr run_;
  Expr steps_;  // In this run.
};

}  // namespace

Expr emit_pairs(Emitter& emitter, const Blocking& blocking) { return PairEmitter(emitter, blocking).run(); }

}  // namespace spotweld::cpu
