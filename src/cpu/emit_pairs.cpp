// A task copies a run of its part of one operand to scratch memory, and keeps it there. It then copies and multiplies
// the other one a tile or a panel at a time, and prefetches the next meanwhile.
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
        multiplier_(emitter, blocking.pairs, rows_, blocking.run_steps,
                    blocking.streams_panels ? Amx::Passing::First : Amx::Passing::Second) {
    row_vars_.push_back(kernel_.parallel - 2);
    for (const int var : row_vars_) rows_shape_.push_back(kernel_.extents[var]);
  }

  Expr run() {
    const bool streams_panels = blocking_.streams_panels;
    const Expr blocks = blocking_.runs != 1 ? blocking_.task_tiles * blocking_.task_panels : 1;
    const Expr held_tiles = streams_panels ? blocking_.task_tiles : 1;
    sums_ = emitter_.allocate_scratch(DType::F32, blocks * (rows_ * width_));
    first_ = emitter_.allocate_scratch(DType::I32, held_tiles * multiplier_.tile_length());
    exponents_ = emitter_.allocate_scratch(DType::I32, held_tiles);
    second_ = emitter_.allocate_scratch(DType::I32, (streams_panels ? 1 : blocking_.task_panels) * panel_length());
    const Expr kept = streams_panels ? blocking_.tiles_shape[0] : blocking_.panels.steps();
    const Expr streamed = streams_panels ? blocking_.panels.steps() : blocking_.tiles_shape[0];
    const Expr grain = streams_panels ? blocking_.task_panels : blocking_.task_tiles;
    Shape counts = blocking_.batch_shape;
    counts.insert(counts.end(), {ceil_div(kept, task_kept()), ceil_div(streamed, grain)});
    const auto run_grain = [&](const Coords& at, const Expr& first, const Expr& end) {
      vars_.assign(kernel_.rank(), 0);
      for (size_t k = 0; k < blocking_.batch_vars.size(); ++k) vars_[blocking_.batch_vars[k]] = at[k];
      const Span own_streamed{at.back() * grain + first, min(at.back() * grain + end, streamed)};
      const Span own_kept{at.end()[-2] * task_kept(), min((at.end()[-2] + 1) * task_kept(), kept)};
      tiles_ = streams_panels ? own_kept : own_streamed;
      panels_ = streams_panels ? own_streamed : own_kept;
      emitter_.when_positive(own_streamed.end - own_streamed.first, [&] {
        emitter_.loop(blocking_.runs, [&](const Expr& run) {
          run_ = run;
          steps_ = emitter_.name(
              clamp(element_count(blocking_.depth_shape) - run * blocking_.run_steps, 0, blocking_.run_steps));
          streams_panels ? stream_panels() : stream_tiles();
        });
      });
    };
    const Expr tasks = blocking_.runs == 1 ? emitter_.for_each_keeping_grain(counts, grain, run_grain)
                                           : emitter_.for_each_grain(counts, grain, run_grain);
    multiplier_.release();
    return tasks;
  }

 private:
  struct Span {
    Expr first;
    Expr end;
  };

  // The rows of a tile are consecutive in all of the row variables together. A place counts from the task's first.
  struct Tile {
    Expr top;
    Expr height;
    Expr place;
  };

  // A run of a tile or a panel, in scratch memory.
  struct Copy {
    Pointer memory;
    Vec least_exponent;
  };

  using Prefetch = std::function<void(const Expr& step)>;

  const Expr& task_kept() const { return blocking_.streams_panels ? blocking_.task_tiles : blocking_.task_panels; }

  void stream_tiles() {
    const auto strips_at = [&](const Expr& place) { return second_ + emitter_.scalar(place * panel_length()); };
    emitter_.unless_kept([&] {
      const LeastExponent least(function_);
      emitter_.loop(steps_, [&](const Expr& step) {
        for_each_panel([&](const Step& panel, const Expr& place) { copy_step(panel, step, strips_at(place), least); });
      });
      function_.store(exponents_, least.get());
    });
    const Vec exponent = function_.load(exponents_, 1);
    for_each_tile([&](const Tile& tile) {
      const Copy rows{first_, copy_rows(tile, first_)};
      for_each_panel([&](const Step& panel, const Expr& place) {
        multiply(tile, rows, panel, place, {strips_at(place), exponent}, prefetch_next_tile(tile, place + 1));
      });
    });
  }

  void stream_panels() {
    const auto rows_of = [&](const Tile& tile) {
      return first_ + emitter_.scalar(tile.place * multiplier_.tile_length());
    };
    const auto exponent_of = [&](const Tile& tile) { return exponents_ + emitter_.scalar(tile.place); };
    emitter_.unless_kept([&] {
      for_each_tile([&](const Tile& tile) { function_.store(exponent_of(tile), copy_rows(tile, rows_of(tile))); });
    });
    for_each_panel([&](const Step& panel, const Expr& place) {
      const LeastExponent least(function_);
      const Prefetch prefetch = prefetch_next_panel(panel, 0);
      emitter_.loop(steps_, [&](const Expr& step) {
        prefetch(step);
        copy_step(panel, step, second_, least);
      });
      const Copy strips{second_, least.get()};
      for_each_tile([&](const Tile& tile) {
        multiply(tile, {rows_of(tile), function_.load(exponent_of(tile), 1)}, panel, place, strips,
                 prefetch_next_panel(panel, tile.place + 1));
      });
    });
  }

  void multiply(const Tile& tile, const Copy& rows, const Step& panel, const Expr& panel_place, const Copy& strips,
                const Prefetch& prefetch) {
    const Expr slot = blocking_.runs != 1 ? tile.place * blocking_.task_panels + panel_place : 0;
    const Pointer sums = sums_ + emitter_.scalar(slot * (rows_ * width_));
    const int64_t count = ceil_div(panel.width, kPairLanes).value();
    multiplier_.multiply({tile.height, steps_, rows.memory, strips.memory, count, sums, width_, run_, prefetch},
                         rows.least_exponent, strips.least_exponent);
    emitter_.when_positive(run_ + 2 - blocking_.runs, [&] {
      emitter_.loop(tile.height, [&](const Expr& row) {
        finish_row(emitter_, at_row(tile.top + row), dot_, panel, kPairLanes, sums + emitter_.scalar(row * width_));
      });
    });
  }

  void for_each_tile(const std::function<void(const Tile&)>& body) {
    emitter_.loop(tiles_.first, tiles_.end, {0, blocking_.tiles_shape[0].range().hi - 1}, [&](const Expr& number) {
      const Expr all = element_count(rows_shape_);
      body({number * rows_, mod(all, rows_) == 0 ? rows_ : emitter_.name(clamp(all - number * rows_, 1, rows_)),
            number - tiles_.first});
    });
  }

  void for_each_panel(const std::function<void(const Step& panel, const Expr& place)>& body) {
    for_each_step(emitter_, blocking_.panels, panels_.first, panels_.end,
                  [&](const Step& panel) { body(panel, floor_div(panel.start, width_) - panels_.first); });
  }

  int64_t panel_length() const { return width_ / kPairLanes * multiplier_.strip_length(); }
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
  Vec copy_rows(const Tile& tile, const Pointer& to) {
    const LeastExponent least(function_);
    emitter_.loop(tile.height, [&](const Expr& row) {
      Coords vars = at_row(tile.top + row);
      emitter_.loop(steps_, [&](const Expr& step) {
        const Expr missing = move_to_step(vars, step);
        if (blocking_.streamed) emitter_.when_positive(share_of(rows_) - row, [&] { prefetch_later_row(vars); });
        vars.back() = vars.back() + lane(kPairStep);
        Point point = emitter_.point(vars, kPairStep, kPairStep, missing);
        multiplier_.store_row(to, row, step, multiplier_.pairs_along(point, narrow(0)), least);
      });
    });
    return least.get();
  }

  // The copy's share of the next tile.
  void prefetch_later_row(Coords vars) {
    vars[row_vars_.back()] = vars[row_vars_.back()] + rows_;
    Point point = emitter_.point(std::move(vars));
    emitter_.prefetch(point, blocking_.streamed.value().id, 2);
  }

  void copy_step(const Step& panel, const Expr& step, const Pointer& to, const LeastExponent& least) {
    Coords vars = vars_;
    const Expr missing = move_to_step(vars, step);
    if (blocking_.transposes_panels) {
      return emitter_.loop(ceil_div(panel.count(), kPairLanes), [&](const Expr& strip) {
        const auto pairs = [&](int column) {
          Coords at = vars;
          const Expr own = panel.start + strip * kPairLanes + column;
          const Expr& columns = kernel_.extents[kernel_.parallel - 1];
          at[kernel_.parallel - 1] = mod(columns, kPairLanes) == 0 ? own : min(own, columns - 1);
          at.back() = at.back() + lane(kPairStep);
          Point point = emitter_.point(std::move(at), kPairStep, kPairStep, missing);
          return multiplier_.pairs_along(point, narrow(1));
        };
        multiplier_.store_columns(to + emitter_.scalar(strip * multiplier_.strip_length()), step, pairs, least);
      });
    }
    with_fitted_width(emitter_, panel, kPairLanes, [&](const Step& fitted) {
      const std::vector<Step> strips = vectors_of(fitted, kPairLanes);
      const auto bits = [&](int64_t strip, const Expr& k) {
        Coords at = vars;
        at.back() = at.back() + k;
        Point point = vector_point(emitter_, std::move(at), kPairLanes, strips[strip]);
        return multiplier_.bits_of(point, narrow(1));
      };
      multiplier_.store_strips(to, std::ssize(strips), step, kPairStep - missing, bits, least);
    });
  }

  // The next tile or panel is `count` streams, each of which advances by a cache line in a step. Copying the current
  // one, and each product with it, is a `turn` that fetches a share of them, so that memory is never idle.
  Prefetch prefetch_share(int64_t count, const Expr& turn, const std::function<Pointer(const Expr&)>& start_of) {
    const Expr share = share_of(count);
    const auto start = [=](const Expr& k) { return start_of(min(turn * share + k, count - 1)); };
    return [=, this](const Expr& step) {
      const auto fetch = [&](const Expr& k) { function_.prefetch(start(k) + emitter_.scalar(step * kPairStep), 2); };
      if (!share.is_constant()) return emitter_.loop(share, fetch);
      for (int64_t k = 0; k < share.value(); ++k) fetch(k);
    };
  }

  Expr share_of(int64_t streams) const { return ceil_div(streams, task_kept() + 1); }

  Pointer start_of_run(Coords vars, const loops::Access& access) {
    move_to_step(vars, 0);
    Point point = emitter_.point(std::move(vars));
    return emitter_.pointer_to(point, access.id);
  }

  Prefetch prefetch_next_tile(const Tile& tile, const Expr& turn) {
    if (!blocking_.streamed) return [](const Expr&) {};
    const Pointer top =
        start_of_run(at_row(min(tile.top + rows_, element_count(rows_shape_) - 1)), *blocking_.streamed);
    const Expr stride = stride_of(*blocking_.streamed, row_vars_.back());
    return prefetch_share(rows_, turn, [=, this](const Expr& row) { return top + emitter_.scalar(row * stride); });
  }

  // Its streams are its columns, or equal parts of a packed panel, or of each of a file's narrower ones.
  Prefetch prefetch_next_panel(const Step& panel, const Expr& turn) {
    const loops::Access& access = blocking_.cold.value();
    const int lane_var = kernel_.parallel - 1;
    const auto start_at = [&](int64_t column) {
      Coords vars = vars_;
      vars[lane_var] = min(floor_div(panel.start, width_) + 1, blocking_.panels.steps() - 1) * width_ + column;
      return start_of_run(std::move(vars), access);
    };
    const Pointer first = start_at(0);
    const Expr stride = blocking_.transposes_panels ? stride_of(access, lane_var) : steps_ * kPairStep;
    if (access.strides.back() != kPairLanes || width_ <= kPairLanes)
      return prefetch_share(width_, turn, [=, this](const Expr& k) { return first + emitter_.scalar(k * stride); });
    const auto strip = [&](const Pointer& start) {
      return prefetch_share(kPairLanes, turn, [=, this](const Expr& k) { return start + emitter_.scalar(k * stride); });
    };
    return [left = strip(first), right = strip(start_at(kPairLanes))](const Expr& step) {
      left(step);
      right(step);
    };
  }

  // Zero if it is not constant along the variable.
  static Expr stride_of(const loops::Access& access, int var) {
    const Expr stride = slope(access.index, VarKind::Loop, var).value_or(0);
    return stride.uses(VarKind::Loop) || stride.uses(VarKind::Value) ? 0 : stride;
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
  Pointer first_;
  Pointer exponents_;  // The least of each tile that is kept, or of all panels.
  Pointer second_;
  Pointer sums_;

  // Where the code that is being emitted stands.
  Coords vars_;
  Span tiles_;
  Span panels_;
  Expr run_;
  Expr steps_;  // In this run.
};

}  // namespace

Expr emit_pairs(Emitter& emitter, const Blocking& blocking) { return PairEmitter(emitter, blocking).run(); }

}  // namespace spotweld::cpu
