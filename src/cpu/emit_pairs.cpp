// Contractions of BF16 operands, by instructions that multiply a pair of neighbours along K in each 32-bit lane.
//
// A task copies a run of its panels to scratch memory, in pairs, and then each tile's rows. So the operands may lie in
// any layout, and K may have any length. Those instructions take denormals for zero. The copies therefore note the
// smallest magnitudes, and a tile in which a denormal could arise is summed with ordinary multiply-adds.
#include "cpu/emit_pairs.h"

#include <numeric>

#include "cpu/amx.h"
#include "cpu/bytes.h"
#include "cpu/register_tile.h"

namespace spotweld::cpu {
namespace {

constexpr int kWords = kPairStep / 2;  // The pairs in a step of one row. Also the columns of a strip.
// A BF16 with the biased exponent e is a multiple of 2^(e - 134). If two exponents add up to this, the products and all
// their sums are multiples of 2^-126, the least normal number.
constexpr int kLeastExponentSum = 142;

// Finds the least biased exponent of BF16s that are not zero.
class LeastExponent {
 public:
  explicit LeastExponent(Function& function)
      : least_(function.variable(function.constant(Scalar::of_int(DType::I16, 0x7fff), kPairStep))) {}

  // Subtracting one makes a zero the largest magnitude.
  void note(const Vec& values) const { least_.set(min(least_.get(), (reinterpret(values, DType::I16) - 1) & 0x7fff)); }

  Vec get() const {
    Vec least = least_.get();
    while (least.lanes > 1) {
      std::vector<int> picks(least.lanes);
      std::iota(picks.begin(), picks.end(), 0);
      const std::span<const int> all = picks;
      least = min(shuffle(least, least, all.first(all.size() / 2)), shuffle(least, least, all.last(all.size() / 2)));
    }
    return (cast(least, DType::I32) + 1) >> 7;
  }

 private:
  Variable least_;
};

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
        row_vars_(blocking.shared_vars) {
    row_vars_.push_back(kernel_.parallel - 2);
    for (const int var : row_vars_) rows_shape_.push_back(kernel_.extents[var]);
  }

  Expr run() {
    const Expr kept = blocking_.runs != 1 ? blocking_.task_tiles * blocking_.task_panels : 1;
    sums_ = emitter_.allocate_scratch(DType::F32, kept * (rows_ * width_));
    first_ = emitter_.allocate_scratch(DType::I32, blocking_.run_steps * rows_ * kWords);
    second_ = emitter_.allocate_scratch(DType::I32, blocking_.task_panels * (width_ / kWords * strip_length()));
    if (blocking_.pairs == Pairs::Amx) {
      amx_.emplace(emitter_, amx::kRowBytes);
      run_sums_ = emitter_.allocate_scratch(DType::F32, rows_ * width_);
    }
    Shape counts = blocking_.batch_shape;
    counts.push_back(ceil_div(blocking_.panels.steps(), blocking_.task_panels));
    counts.push_back(ceil_div(blocking_.tiles_shape[0], blocking_.task_tiles));
    const Expr tasks = max(element_count(counts), 0);
    emitter_.for_each_task(tasks, [&](const Expr& task) {
      Coords at = delinearize(task, counts);
      for (Expr& coordinate : at) coordinate = emitter_.name(coordinate);
      vars_.assign(kernel_.rank(), 0);
      for (size_t k = 0; k < blocking_.batch_vars.size(); ++k) vars_[blocking_.batch_vars[k]] = at[k];
      first_panel_ = at.end()[-2] * blocking_.task_panels;
      emitter_.loop(blocking_.runs, [&](const Expr& run) { sum_run(run, at.back() * blocking_.task_tiles); });
    });
    if (amx_) amx_->release();
    return tasks;
  }

 private:
  // The rows of a tile are consecutive in all of the row variables together.
  struct Tile {
    Expr top;
    Expr height;
  };

  void sum_run(const Expr& run, const Expr& first_tile) {
    run_ = run;
    steps_ =
        emitter_.name(clamp(element_count(blocking_.depth_shape) - run * blocking_.run_steps, 0, blocking_.run_steps));
    const Vec second_exponent = copy_panels();
    const Expr& tiles = blocking_.tiles_shape[0];
    const Expr end_tile = min(first_tile + blocking_.task_tiles, tiles);
    emitter_.loop(first_tile, end_tile, {0, tiles.range().hi - 1}, [&](const Expr& number) {
      const Expr all = element_count(rows_shape_);
      const Tile tile{number * rows_,
                      mod(all, rows_) == 0 ? rows_ : emitter_.name(clamp(all - number * rows_, 1, rows_))};
      const Vec first_exponent = copy_rows(tile);
      const Vec is_normal =
          (min(first_exponent, second_exponent) > 0) & (first_exponent + second_exponent >= kLeastExponentSum);
      for_each_panel([&](const Step& panel, const Expr& place) {
        const Expr slot = blocking_.runs != 1 ? (number - first_tile) * blocking_.task_panels + place : 0;
        const Pointer sums = sums_ + emitter_.scalar(slot * (rows_ * width_));
        const Pointer strips = strips_at(place);
        const int64_t count = ceil_div(panel.width, kWords).value();
        function_.when(is_normal, [&] {
          amx_ ? multiply_tiles(tile, strips, count, sums) : multiply_vectors(0, rows_, strips, count, sums, true);
        });
        function_.when(~is_normal, [&] { multiply_exactly(tile, strips, count, sums); }, /*rare=*/true);
        emitter_.when_positive(run + 2 - blocking_.runs, [&] {
          emitter_.loop(tile.height, [&](const Expr& row) {
            finish_row(emitter_, at_row(tile.top + row), dot_, panel, kWords, sums + emitter_.scalar(row * width_));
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

  // An odd number of cache lines, so that a panel's strips fall in different sets.
  int64_t strip_length() const { return (blocking_.run_steps * kWords + 1) * kWords; }
  Pointer strips_at(const Expr& place) { return second_ + emitter_.scalar(place * (width_ / kWords * strip_length())); }
  // The BF16 value that an operand widens.
  Id narrow(int operand) const { return kernel_.body[kernel_.body[dot_].operands[operand]].operands[0]; }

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

  // As [step, row, pair]. Returns the least exponent.
  Vec copy_rows(const Tile& tile) {
    const LeastExponent least(function_);
    emitter_.loop(tile.height, [&](const Expr& row) {
      Coords vars = at_row(tile.top + row);
      emitter_.loop(steps_, [&](const Expr& step) {
        const Expr missing = move_to_step(vars, step);
        prefetch_later_row(vars);
        vars.back() = vars.back() + lane(kPairStep);
        Point point = emitter_.point(vars, kPairStep, kPairStep, missing);
        Vec values = bitcast(broadcast(emitter_.value(point, narrow(0)), kPairStep), DType::I16);
        if (const Vec active = emitter_.active_lanes(point)) values = select(active, values, like(values, 0));
        least.note(values);
        function_.store(first_ + emitter_.scalar((step * rows_ + row) * kWords), reinterpret(values, DType::I32));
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

  // As [strip, pair along K, column]. Returns the least exponent.
  Vec copy_panels() {
    const LeastExponent least(function_);
    for_each_panel([&](const Step& panel, const Expr& place) {
      with_fitted_width(emitter_, panel, kWords, [&](const Step& fitted) {
        emitter_.loop(steps_, [&](const Expr& step) {
          Coords vars = vars_;
          const Expr count = kPairStep - move_to_step(vars, step);
          emitter_.loop(kWords, [&](const Expr& pair) {
            Pointer to = strips_at(place) + emitter_.scalar((step * kWords + pair) * kWords);
            for (const Step& strip : vectors_of(fitted, kWords)) {
              const Vec words =
                  column_bits(vars, strip, 2 * pair, count) | column_bits(vars, strip, 2 * pair + 1, count) << 16;
              least.note(words);
              function_.store(std::exchange(to, to + strip_length()), words);
            }
          });
        });
      });
    });
    return least.get();
  }

  // Element `k` of a step that has `count`, for each column of the strip, in the lower half of an I32.
  Vec column_bits(Coords vars, const Step& strip, const Expr& k, const Expr& count) {
    vars.back() = vars.back() + min(k, count - 1);
    Point point = vector_point(emitter_, std::move(vars), kWords, strip);
    const Vec bits =
        cast(bitcast(broadcast(emitter_.value(point, narrow(1)), kWords), DType::I16), DType::I32) & 0xffff;
    return count == kPairStep ? bits : select(emitter_.scalar(count - k) > 0, bits, like(bits, 0));
  }

  void multiply_tiles(const Tile& tile, const Pointer& strips, int64_t count, const Pointer& sums) {
    const Amx::Extent extent{tile.height, static_cast<int>(count)};
    amx_->clear(extent);
    emitter_.loop(steps_, [&](const Expr& step) {
      const Pointer rows = first_ + emitter_.scalar(step * (rows_ * kWords));
      const Pointer columns = strips + emitter_.scalar(step * (kWords * kWords));
      amx_->multiply(extent, {&function_, rows.ir, DType::BF16}, std::array{columns, columns + strip_length()});
    });
    emitter_.when_positive(1 - run_, [&] { amx_->store(extent, sums, width_); });
    emitter_.when_positive(run_, [&] {
      amx_->store(extent, run_sums_, width_);
      emitter_.loop(tile.height, [&](const Expr& row) {
        for (int64_t strip = 0; strip < count; ++strip) {
          const Vec at = emitter_.scalar(row * width_ + strip * kWords);
          function_.store(sums + at, function_.load(sums + at, kWords) + function_.load(run_sums_ + at, kWords));
        }
      });
    });
  }

  // Widened operands take twice the registers, so it sums fewer rows at a time.
  void multiply_exactly(const Tile& tile, const Pointer& strips, int64_t count, const Pointer& sums) {
    const int64_t height = rows_ % 4 == 0 ? 4 : 3;
    emitter_.loop(ceil_div(tile.height, height),
                  [&](const Expr& part) { multiply_vectors(part * height, height, strips, count, sums, false); });
  }

  // Rows and columns past the end hold whatever the scratch memory did, and nothing reads their sums.
  void multiply_vectors(const Expr& top, int64_t height, const Pointer& strips, int64_t count, const Pointer& sums,
                        bool in_pairs) {
    RegisterTile tile(function_, DType::F32, height, count, kWords);
    const int64_t unroll = in_pairs ? 4 : 1;
    emitter_.loop(steps_, [&](const Expr& step) {
      emitter_.loop(kWords / unroll, [&](const Expr& part) {
        const Pointer rows = first_ + emitter_.scalar((step * rows_ + top) * kWords + part * unroll);
        const Pointer columns = strips + emitter_.scalar((step * kWords + part * unroll) * kWords);
        for (int64_t k = 0; k < unroll; ++k) {
          tile.for_each([&](int64_t row, int64_t strip, const Variable& sum) {
            const Vec pair = function_.load(rows + (row * kWords + k), 1);
            const Vec pairs = function_.load(columns + (strip * strip_length() + k * kWords), kWords);
            if (in_pairs) return sum.set(pair_product(sum.get(), pairs, pair));
            for (const int which : {0, 1})
              sum.set(fma(widen_from_pair(pair, which), widen_from_pair(pairs, which), sum.get()));
          });
        }
      });
    });
    const Pointer own = sums + emitter_.scalar(top * width_);
    tile.deposit(emitter_, run_, [&](int64_t row, int64_t strip) { return own + (row * width_ + strip * kWords); });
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
  std::optional<Amx> amx_;
  Pointer first_;  // The copies of the operands.
  Pointer second_;
  Pointer sums_;
  Pointer run_sums_;

  // Where the code that is being emitted stands.
  Coords vars_;
  Expr first_panel_;
  Expr run_;
  Expr steps_;  // In this run.
};

}  // namespace

Expr emit_pairs(Emitter& emitter, const Blocking& blocking) { return PairEmitter(emitter, blocking).run(); }

}  // namespace spotweld::cpu
