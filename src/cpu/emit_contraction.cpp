// Matmul and convolution. A tile of sums stays in registers: each step broadcasts one element of the first operand for
// each of the tile's rows, and multiplies it by a few vectors of the second. A panel is a tile's width of the second
// operand; a block of panels stays in the second-level cache while rows stream past it.
#include <algorithm>
#include <bit>

#include "cpu/emit_pairs.h"
#include "cpu/nest.h"
#include "cpu/register_tile.h"
#include "cpu/schedule.h"
#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

using loops::Kernel;
namespace ins = loops::ins;

constexpr int64_t kIndependentSums = 8;    // Two multiply-adds issue in a cycle, and each takes four.
constexpr int64_t kManyTiles = 4;          // From here on, a prefetch or two in each iteration cover a tile's share.
constexpr int64_t kMaxStreams = 8;         // Of a tile's prefetches. Memory serves several faster than one.
constexpr int64_t kMaxShortDepth = 64;     // Of a sum that is finished in registers, which repeats the epilogue's code.
constexpr int64_t kMaxCheapEpilogue = 16;  // Vector instructions.

class ContractionEmitter {
 public:
  ContractionEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        lanes_(schedule.lanes),
        lane_var_(kernel_.parallel - 1),
        row_var_(kernel_.parallel - 2),
        dot_(loops::find<ins::Reduce>(kernel_).value()),
        dtype_(kernel_.body[dot_].dtype),
        blocking_(schedule.blocking.value()),
        rows_(blocking_.rows),
        width_(blocking_.width),
        finishes_in_registers_(has_cheap_finish()),
        is_interleaved_((dependences(kernel_)[kernel_.body[dot_].operands[0]] & loops::var_bit(lane_var_)) != 0) {}

  Expr run() {
    const Expr tiles = element_count(blocking_.tiles_shape);
    const Expr kept = blocking_.runs != 1 ? blocking_.task_tiles * blocking_.task_panels : 1;
    sums_ = emitter_.allocate_scratch(dtype_, finishes_in_registers_ ? 0 : rows_ * width_ * kept);
    if (blocking_.row_copy == RowCopy::Widen) widened_ = emitter_.allocate_scratch(dtype_, rows_ * widened_stride());
    if (blocking_.row_copy == RowCopy::Gather)
      gathered_ = emitter_.allocate_scratch(dtype_, blocking_.run_depth * gathered_stride());
    if (blocking_.widens_panels)
      wide_panels_ = emitter_.allocate_scratch(dtype_, blocking_.task_panels * (blocking_.run_depth * width_));
    Shape counts = blocking_.batch_shape;
    counts.push_back(ceil_div(blocking_.panels.steps(), blocking_.task_panels));
    counts.push_back(ceil_div(tiles, blocking_.task_tiles));
    const Expr grain = blocking_.is_divisible() ? blocking_.task_tiles : 1;
    return emitter_.for_each_grain(counts, grain, [&](const Coords& at, const Expr& first, const Expr& end) {
      Coords vars(kernel_.rank());
      for (size_t k = 0; k < blocking_.batch_vars.size(); ++k) vars[blocking_.batch_vars[k]] = at[k];
      first_panel_ = at[at.size() - 2] * blocking_.task_panels;
      const Expr base = at.back() * blocking_.task_tiles;
      const Expr first_tile = base + first;
      const Expr end_tile = min(base + (blocking_.is_divisible() ? end : blocking_.task_tiles), tiles);
      // The last grain may have tasks to spare.
      emitter_.when_positive(first == 0 ? 1 : end_tile - first_tile, [&] {
        emitter_.loop(blocking_.runs, [&](const Expr& run) {
          if (wide_panels_) widen_panels(vars, run);
          emitter_.loop(first_tile, end_tile, {0, tiles.range().hi - 1},
                        [&](const Expr& tile) { sum_tile(vars, run, tile, tile - base); });
        });
      });
    });
  }

 private:
  // A tile sums its rows [0, end) from `top` on, and finishes those from `first`.
  struct Rows {
    Expr top;
    Expr first;
    Expr end;
  };

  // A tile's place among those that read one run of a panel, of which there are `least` or more.
  struct Turn {
    Expr number;
    int64_t least = 1;
  };

  // One run of a tile's rows, for all of the task's panels. `place` counts among the task's tiles.
  void sum_tile(Coords vars, const Expr& run, const Expr& tile, const Expr& place) {
    const Coords at = delinearize(tile, blocking_.tiles_shape);
    for (size_t k = 0; k < blocking_.shared_vars.size(); ++k) vars[blocking_.shared_vars[k]] = emitter_.name(at[k]);
    const Rows rows = rows_from(emitter_.name(at.back()) * rows_);
    vars[row_var_] = rows.top;
    if (widened_) widen_rows(vars, rows.end, run);
    if (gathered_) gather_rows(vars, run);
    const Expr end_panel = min(first_panel_ + blocking_.task_panels, blocking_.panels.steps());
    for_each_step(emitter_, blocking_.panels, first_panel_, end_panel, [&](const Step& panel) {
      const Expr slot = place * blocking_.task_panels + floor_div(panel.start, width_) - first_panel_;
      const Pointer sums = sums_ + emitter_.scalar(blocking_.runs != 1 ? slot * (rows_ * width_) : 0);
      prefetch_epilogue(vars, panel);
      const Axis heights = halving_axis(rows.end, rows_);
      for_each_step(emitter_, heights, 0, heights.steps(), [&](const Step& part) {
        with_fitted_width(emitter_, panel, lanes_, [&](const Step& fitted) {
          with_least_sharers(part, [&](int64_t sharers) {
            multiply(vars, part, fitted, run, {blocking_.runs != 1 ? place : tile, sharers}, sums);
          });
        });
      });
      if (finishes_in_registers_) return;
      emitter_.when_positive(run + 2 - blocking_.runs, [&] { epilogue(vars, panel, rows, sums); });
    });
  }

  Expr sharers() const {
    return blocking_.runs != 1 ? blocking_.task_tiles : max(element_count(blocking_.tiles_shape), 1);
  }

  // With dynamic shapes, a panel that few tiles share has code of its own, in which each tile prefetches more.
  void with_least_sharers(const Step& part, const std::function<void(int64_t)>& body) {
    if (!blocking_.cold || sharers().is_constant() || part.width < rows_) return body(1);
    emitter_.when_positive(kManyTiles - sharers(), [&] { body(1); });
    emitter_.when_positive(sharers() - kManyTiles + 1, [&] { body(kManyTiles); });
  }

  const Expr& extent(int var) const { return kernel_.extents[var]; }

  // The last tile steps back to stay whole, and its epilogue skips the rows that the one before has done. With dynamic
  // shapes there may be no tile before it, so it has fewer rows instead.
  Rows rows_from(const Expr& own_row) {
    const Expr& all = extent(row_var_);
    const bool even = mod(all, rows_) == 0;
    if (!all.is_constant()) return {own_row, 0, even ? rows_ : emitter_.name(clamp(all - own_row, 1, rows_))};
    const Expr top = emitter_.name(min(own_row, all - rows_));
    return {top, even ? 0 : own_row - top, rows_};
  }

  // Sets the row's variables from a place in blocking_.depth_shape.
  void move_to(Coords& vars, const Coords& place) const {
    const auto joined =
        std::span(kernel_.extents).subspan(kernel_.parallel).first(vars.size() - kernel_.parallel - place.size() + 1);
    const auto rest = std::ranges::copy(delinearize(place[0], joined), vars.begin() + kernel_.parallel).out;
    std::copy(place.begin() + 1, place.end(), rest);
  }

  // An odd number of cache lines, so that the rows fall in different sets.
  int64_t widened_stride() const {
    return (ceil_div(blocking_.run_depth, kBufferAlignment / 4).value() | 1) * (kBufferAlignment / 4);
  }

  // Widening a tile's rows a vector at a time is far cheaper than widening each element as it is broadcast.
  void widen_rows(Coords vars, const Expr& count, const Expr& run) {
    const Expr top = vars[row_var_];
    const Axis depth = uniform_axis(kernel_.extents.back(), lanes_);
    const Expr first = run * (blocking_.run_depth / lanes_);
    const Expr end = blocking_.runs == 1 ? depth.steps() : min(first + blocking_.run_depth / lanes_, depth.steps());
    emitter_.loop(count, [&](const Expr& row) {
      vars[row_var_] = top + row;
      for_each_step(emitter_, depth, first, end, [&](const Step& step) {
        vars.back() = step.start + lane(static_cast<int>(step.width));
        Point point = emitter_.point(vars, lanes_, static_cast<int>(step.width));
        function_.store(
            widened_.value() + emitter_.scalar(row * widened_stride() + step.start - run * blocking_.run_depth),
            broadcast(emitter_.value(point, kernel_.body[dot_].operands[0]), lanes_));
      });
    });
  }

  // Runs `body` for each unrolled step of a run, with its place in blocking_.depth_shape.
  void for_each_depth_step(const Expr& run, const std::function<void(const Coords& place, const Step& last)>& body) {
    const Expr first = run * blocking_.run_steps;
    const Expr end = min(first + blocking_.run_steps, blocking_.depth[0].steps());
    for_each_step(emitter_, blocking_.depth[0], first, end, [&](const Step& outer) {
      for_each_step(emitter_, std::span(blocking_.depth).subspan(1), [&](std::vector<Step> at) {
        at.insert(at.begin(), outer);
        Coords place;
        for (const Step& step : at) place.push_back(step.start);
        body(place, at.back());
      });
    });
  }

  // Along the first axis of blocking_.depth_shape.
  Expr start_of(const Expr& run) const { return run * blocking_.run_steps * blocking_.depth[0].stretches[0].width; }

  // The row of a widened panel for a place in the run.
  Pointer wide_row(const Step& panel, const Expr& run, Coords place) {
    place[0] = place[0] - start_of(run);
    const Expr slot = floor_div(panel.start, width_) - first_panel_;
    return wide_panels_.value() +
           emitter_.scalar((slot * blocking_.run_depth + linearize(place, blocking_.depth_shape)) * width_);
  }

  void widen_panels(Coords vars, const Expr& run) {
    const Expr end = min(first_panel_ + blocking_.task_panels, blocking_.panels.steps());
    for_each_step(emitter_, blocking_.panels, first_panel_, end, [&](const Step& panel) {
      with_fitted_width(emitter_, panel, lanes_, [&](const Step& fitted) {
        for_each_depth_step(run, [&](const Coords& place, const Step& last) {
          move_to(vars, place);
          Pointer to = wide_row(panel, run, place);
          for (int64_t k = 0; k < last.width; ++k, to = to + width_) {
            vars.back() = last.start + k;
            const Id operand = kernel_.body[dot_].operands[1];
            for (int64_t at = 0;
                 const Vec& vector : vectors_at(emitter_, vars, operand, lanes_, vectors_of(fitted, lanes_)))
              function_.store(to + lanes_ * at++, broadcast(vector, lanes_));
          }
        });
      });
    });
  }

  int gathered_stride() const { return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(rows_))); }

  // Each step of a strided operand is another cache line, in few sets. A dense copy serves all of the block's panels.
  void gather_rows(Coords vars, const Expr& run) {
    const Expr& depth = kernel_.extents.back();
    const Expr first = run * blocking_.run_depth;
    vars[row_var_] = vars[row_var_] + lane(static_cast<int>(rows_));
    emitter_.loop(first, min(first + blocking_.run_depth, depth), {0, depth.value() - 1}, [&](const Expr& step) {
      vars.back() = step;
      Point point = emitter_.point(vars, gathered_stride(), static_cast<int>(rows_));
      const loops::Access& rows = blocking_.streamed.value();
      emitter_.prefetch(point, rows.id, 2, 2 * kBufferAlignment / byte_size(kernel_.body[rows.id].dtype));
      function_.store(gathered_.value() + emitter_.scalar((step - first) * gathered_stride()),
                      broadcast(emitter_.value(point, kernel_.body[dot_].operands[0]), gathered_stride()));
    });
  }

  // Sums one run of the depth from zero, for a `part` of the tile's rows, and adds it to the tile's `sums`.
  void multiply(Coords vars, const Step& part, const Step& panel, const Expr& run, const Turn& turn,
                const Pointer& sums) {
    const std::vector<Step> vectors = vectors_of(panel, lanes_);
    // The last tile of a dynamic shape may have too few sums to hide a multiply-add's latency, so several alternate.
    const bool sized = !extent(row_var_).is_constant() || !extent(lane_var_).is_constant();
    const int64_t sums_each = part.width * std::ssize(vectors);
    const int64_t turns =
        sized && sums_each < kIndependentSums ? std::min<int64_t>(rows_ * width_ / lanes_ / sums_each, 4) : 1;
    std::vector<RegisterTile> tiles;
    tiles.reserve(turns);
    while (std::ssize(tiles) < turns) tiles.emplace_back(function_, dtype_, part.width, std::ssize(vectors), lanes_);
    RegisterTile& tile = tiles[0];
    vars[row_var_] = vars[row_var_] + part.start;
    const std::vector<Id>& operands = kernel_.body[dot_].operands;
    for_each_depth_step(run, [&](const Coords& place, const Step& last) {
      move_to(vars, place);
      emitter_.prefetch_streams(static_cast<double>(part.width * panel.width * last.width) /
                                static_cast<double>(likely_extent(element_count(kernel_.extents))));
      for (const Stream& stream : streams_of(panel, run))
        prefetch_panel(vars, place, part, stream, start_of(run), turn, last.width);
      for (int64_t k = 0; k < last.width; ++k) {
        vars.back() = last.start + k;
        if (blocking_.overlaps) function_.forget_loads();
        if (part.width == rows_) prefetch_rows(vars, k, last.width);
        if (blocking_.unpacked) prefetch_next_run(vars, panel);
        const auto element = [&](int64_t row) {
          if (gathered_) {
            const Expr step = last.start - run * blocking_.run_depth;
            return function_.load(
                *gathered_ + emitter_.scalar(step * gathered_stride() + part.start) + (k * gathered_stride() + row), 1);
          }
          if (is_interleaved_) {
            Coords at = vars;
            at[row_var_] = at[row_var_] + row;
            return vectors_at(emitter_, at, operands[0], lanes_, {vectors[0]})[0];
          }
          if (!widened_) return element_at(emitter_, vars, operands[0], row_var_, row);
          return function_.load(
              *widened_ + emitter_.scalar(part.start * widened_stride() + last.start - run * blocking_.run_depth) +
                  (row * widened_stride() + k),
              1);
        };
        std::vector<Vec> second =
            wide_panels_ ? std::vector<Vec>{} : vectors_at(emitter_, vars, operands[1], lanes_, vectors);
        while (second.size() < vectors.size())
          second.push_back(
              function_.load(wide_row(panel, run, place) + (k * width_ + std::ssize(second) * lanes_), lanes_));
        tiles[k % turns].add_products(element, second);
      }
    });
    for (const RegisterTile& other : std::span(tiles).subspan(1)) tile.add(other);
    if (finishes_in_registers_) return finish(vars, tile, vectors);
    const Pointer own = part.start == 0 ? sums : sums + emitter_.scalar(part.start * width_);
    tile.deposit(emitter_, run, [&](int64_t row, int64_t vector) { return own + (row * width_ + vector * lanes_); });
  }

  // After a short sum, the trip through scratch memory would cost about as much as a cheap epilogue itself.
  bool has_cheap_finish() const {
    return blocking_.runs == 1 && blocking_.run_depth <= kMaxShortDepth && cost_of(kernel_.body) <= kMaxCheapEpilogue &&
           std::ranges::all_of(kernel_.extents, &Expr::is_constant) && mod(extent(row_var_), rows_) == 0;
  }

  void finish(const Coords& top, const RegisterTile& tile, const std::vector<Step>& vectors) {
    const std::vector<Id> effects = outer_effects(kernel_);
    tile.for_each([&](int64_t row, int64_t vector, const Variable& sum) {
      Coords vars = top;
      vars[row_var_] = vars[row_var_] + row;
      Point point = vector_point(emitter_, std::move(vars), lanes_, vectors[vector]);
      point.values[dot_] = sum.get();
      emitter_.run(point, effects);
    });
  }

  // Fetches the rows of a later tile while this one computes, a few at each of the `count` steps of an unrolled loop.
  void prefetch_rows(Coords vars, int64_t step, int64_t count) {
    if (!blocking_.streamed || blocking_.row_copy == RowCopy::Gather) return;
    const Expr row = vars[row_var_];
    const int64_t element = byte_size(kernel_.body[blocking_.streamed->id].dtype);
    const int64_t line = kBufferAlignment / element;
    const auto fetch = [&](int64_t ahead, int64_t further) {
      vars[row_var_] = row + ahead;
      Point point = emitter_.point(vars);
      emitter_.prefetch(point, blocking_.streamed->id, 2, further);
    };
    if (blocking_.streamed->strides[row_var_] == 1) return fetch(2 * line, 0);
    // Where all rows share a set of the first-level cache, the later tile's would push out this one's.
    const bool share_sets = blocking_.streamed->strides[row_var_] * element % (kPageBytes / 2) == 0;
    const int64_t lines = is_interleaved_ ? ceil_div(count * blocking_.streamed->strides.back(), line).value() : 1;
    for (int64_t k = step; k < rows_; k += count) {
      for (int64_t next = 0; next < lines; ++next) fetch(rows_ + k, ((share_sets ? 2 + k : 0) + next) * line);
    }
  }

  void prefetch_next_run(Coords vars, const Step& panel) {
    const Id load = blocking_.unpacked.value().id;
    vars.back() = vars.back() + blocking_.run_depth;
    for (const Step& line :
         vectors_of(panel, static_cast<int>(kBufferAlignment / byte_size(kernel_.body[load].dtype)))) {
      Point point = vector_point(emitter_, vars, lanes_, {line.start, 1});
      emitter_.prefetch(point, load, 2);
    }
  }

  // Columns that lie side by side in memory, and how many elements ahead the next run starts that will be read in their
  // place.
  struct Stream {
    Expr column;
    int64_t width = 1;
    Expr distance;
  };

  // Packed panels follow each other in memory. A tile that spans several of a file's narrow panels reads a run of each.
  std::vector<Stream> streams_of(const Step& panel, const Expr& run) const {
    if (!blocking_.cold) return {};
    if (blocking_.runs == 1) return {{panel.start, width_, blocking_.run_depth * width_}};
    const int64_t stored = blocking_.cold->strides.back();
    const Expr skipped =
        max(run + 2 - blocking_.runs, 0) * (width_ - stored) * kernel_.row_length();  // After the last run.
    std::vector<Stream> streams;
    for (int64_t column = 0; column < std::min(width_, panel.width); column += stored) {
      streams.push_back({panel.start + column, stored, blocking_.run_depth * stored + skipped});
    }
    return streams;
  }

  // Each tile that reads one run of a panel fetches its share of the next run.
  void prefetch_panel(Coords vars, Coords place, const Step& part, const Stream& stream, const Expr& run_start,
                      const Turn& turn, int64_t steps) {
    const Expr step = linearize(place, blocking_.depth_shape) -
                      run_start * element_count(std::span(blocking_.depth_shape).subspan(1));
    std::ranges::fill(place, 0);
    place[0] = run_start;
    move_to(vars, place);
    vars[lane_var_] = stream.column;
    const Expr tiles = sharers();
    Point point = emitter_.point(std::move(vars));
    const int64_t line = kBufferAlignment / byte_size(kernel_.body[blocking_.cold->id].dtype);
    const auto fetch = [&](const Expr& ahead) {
      emitter_.prefetch(point, blocking_.cold->id, 2, stream.distance + ahead);
    };
    if (tiles.is_constant() && extent(row_var_).is_constant()) {
      const int64_t share = ceil_div(stream.width, tiles).value();
      const int64_t parts = std::min(ceil_div(steps * share, line).value(), kMaxStreams);
      const int64_t each = ceil_div(share, parts).value();
      for (int64_t k = 0; k < parts; ++k) {
        for (int64_t done = 0; done < steps * each; done += line)
          fetch(((turn.number * parts + k) * blocking_.run_depth + step) * each + done);
      }
      return;
    }
    // Tiles differ in height, so each row has a share, in 256ths of an element.
    const Expr rows = blocking_.tiles_shape.size() == 1 ? min(tiles * rows_, extent(row_var_)) : tiles * rows_;
    const Expr share = ceil_div(256 * stream.width, max(rows, 1));
    const Expr first = emitter_.name(
        floor_div(((turn.number * rows_ + part.start) * blocking_.run_depth + step * part.width) * share, 256));
    // Unrolled code must suit the largest share. For a lone tile it would repeat many lines, which slows Intel's cores.
    if (turn.least == 1) {
      const Expr lines = emitter_.name(max(ceil_div(steps * part.width * share, 256 * line), 1));
      return emitter_.loop(lines, [&](const Expr& k) { fetch(first + k * line); });
    }
    const int64_t pieces = ceil_div(steps * stream.width, line * turn.least).value();
    const Expr piece = floor_div(steps * part.width * share, 256 * pieces);
    for (int64_t k = 0; k < pieces; ++k) fetch(first + piece * k);
  }

  // What the epilogue reads and writes arrives while the tile is summed.
  void prefetch_epilogue(Coords vars, const Step& panel) {
    if (blocking_.runs != 1) return;
    const Expr top = vars[row_var_];
    const std::vector<loops::VarSet> depends = dependences(kernel_);
    for (const loops::Access& access : accesses(kernel_)) {
      if ((depends[access.id] & row_vars(kernel_)) != 0 || access.bytes <= function_.target().l2_bytes / 2 ||
          access.index.uses(VarKind::Value)) {
        continue;
      }
      emitter_.loop(rows_, [&](const Expr& row) {
        vars[row_var_] = top + row;
        for (const Step& vector : vectors_of(panel, static_cast<int>(kBufferAlignment / byte_size(dtype_)))) {
          Point point = vector_point(emitter_, vars, lanes_, {vector.start, 1});
          emitter_.prefetch(point, access.id, 2);
        }
      });
    }
  }

  void epilogue(Coords vars, const Step& panel, const Rows& rows, const Pointer& sums) {
    emitter_.loop(rows.first, rows.end, {0, rows_ - 1}, [&](const Expr& row) {
      vars[row_var_] = rows.top + row;
      finish_row(emitter_, vars, dot_, panel, lanes_, sums + emitter_.scalar(row * width_));
    });
  }

  Emitter& emitter_;
  Function& function_;
  const Kernel& kernel_;
  int lanes_;
  int lane_var_;
  int row_var_;
  Id dot_;
  DType dtype_;
  const Blocking& blocking_;
  int64_t rows_;   // Of a tile.
  int64_t width_;  // Of a tile, and a panel.
  bool finishes_in_registers_;
  bool is_interleaved_;  // The first operand repeats a few elements along the lanes, alike in every vector.
  std::optional<Pointer> widened_;
  std::optional<Pointer> gathered_;
  std::optional<Pointer> wide_panels_;
  Pointer sums_;
  Expr first_panel_;  // Of the task that is being emitted.
};

}  // namespace

Expr emit_contraction(Emitter& emitter, const Schedule& schedule) {
  if (schedule.blocking.value().pairs != Pairs::None) return emit_pairs(emitter, *schedule.blocking);
  return ContractionEmitter(emitter, schedule).run();
}

}  // namespace spotweld::cpu
