// Winograd's F(2x2, 3x3), with every transform inside the task that needs it, so that none leaves the second-level
// cache and no transformed weight is stored.
//
// The transforms add terms to a result and take them out again, which leaves their rounding errors in it. Three tests
// at run time fall back on the direct sum where that would show:
//
// - A filter with a weight of zero, or nearly, beside others would let in the pixel that the weight excludes. Its
//   channel is left out of the sixteen products, and added directly.
// - In the weights' gradient, a filter's nine sums get each other's terms. One that is far smaller than the largest is
//   summed again, so one that has only terms of zero is zero.
// - Differences make NaN of an infinity, so results that are not finite are summed again.
#include <limits>

#include "cpu/instructions.h"
#include "cpu/nest.h"
#include "cpu/register_tile.h"
#include "cpu/schedule.h"
#include "cpu/vec.h"
#include "cpu/winograd.h"
#include "cpu/winograd_transforms.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace winograd {
namespace {

constexpr int kProducts = 16;
constexpr int kDirectProducts = 36;
// The least share of a filter's largest sum that the others must have in the weights' gradient: each of them, and one
// tap's in a whole band, which no accident makes small together. Among random sums, about one vector in 2,000 fails.
constexpr double kMinSumShare = 0x1p-16;
constexpr double kMinBandShare = 0x1p-6;

// A stack of matrices in scratch memory.
class Matrices {
 public:
  // A spare cache line after each, so that the same place in all of them falls in different sets.
  Matrices(Emitter& emitter, DType dtype, int64_t count, int64_t rows, int64_t width)
      : emitter_(emitter),
        width_(width),
        stride_(rows * width + kBufferAlignment / byte_size(dtype)),
        start_(emitter.allocate_scratch(dtype, count * stride_)) {}

  Pointer at(const Expr& matrix, const Expr& row, const Expr& column) const {
    const Expr offset = matrix * stride_ + row * width_ + column;
    return start_ + emitter_.scalar(offset - offset.offset()) + offset.offset();
  }
  void store(const Line& values, const Expr& row, const Expr& column) const {
    for (int k = 0; k < std::ssize(values); ++k) emitter_.function().store(at(k, row, column), values[k]);
  }

 private:
  Emitter& emitter_;
  int64_t width_;
  int64_t stride_;
  Pointer start_;
};

class WinogradEmitter {
 public:
  WinogradEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        plan_(plan_winograd(kernel_, function_.target()).value()),
        lanes_(schedule.lanes),
        lane_var_(kernel_.parallel - 1),
        dot_(loops::find<loops::ins::Reduce>(kernel_).value()),
        dtype_(kernel_.body[dot_].dtype),
        side_(plan_.sums_pixels ? 3 : 2),
        squares_{element_count(plan_.squares), plan_.square_block},
        channels_{plan_.channels, plan_.channel_block},
        kept_(plan_.sums_pixels ? channels_ : squares_),
        summed_(plan_.sums_pixels ? squares_ : channels_),
        // A last tile may run past the end of a block, into rows that nothing reads.
        patches_(emitter, dtype_, kProducts, plan_.square_block + 1, plan_.channel_block),
        others_(emitter, dtype_, kProducts, summed_.block, plan_.column_block),
        sums_(emitter, dtype_, kProducts, kept_.block + plan_.tile.rows - 1, plan_.column_block),
        results_(emitter, dtype_, int64_t{side_} * side_, 1, plan_.column_block),
        largest_(emitter, dtype_, 1, 1, plan_.column_block),
        direct_channels_(emitter.allocate_scratch(DType::I64, channels_.blocks() * (plan_.channel_block + 1))) {}

  Expr run() {
    const Axis columns = uniform_axis(kernel_.extents[lane_var_], plan_.column_block);
    Shape counts;
    for (const int var : plan_.group_vars) counts.push_back(kernel_.extents[var]);
    counts.insert(counts.end(), {columns.steps(), kept_.blocks()});
    // A task is one tile of a block's squares, or one vector of its channels.
    const int64_t unit = plan_.sums_pixels ? lanes_ : plan_.tile.rows;
    const Expr grain = ceil_div(kept_.block, unit);
    return emitter_.for_each_grain(counts, grain, [&](const Coords& at, const Expr& first, const Expr& end) {
      Coords vars(kernel_.rank());
      for (size_t k = 0; k < plan_.group_vars.size(); ++k) vars[plan_.group_vars[k]] = at[k];
      const Span block = span_of(kept_, at.back());
      const Expr skipped = first * unit;
      const Span kept{block.first + skipped,
                      emitter_.name(clamp(min(end * unit, block.count) - skipped, 0, kept_.block))};
      // A band's blocks are consecutive grains, so its filters need testing only in the first that this call runs.
      const Expr earlier_tasks = linearize(at, counts) * grain - emitter_.first_task();
      const Vec is_new_band = (emitter_.scalar(earlier_tasks) <= 0) | (emitter_.scalar(at.back()) == 0);
      for_each_step(emitter_, columns, at.end()[-2], at.end()[-2] + 1,
                    [&](const Step& band) { emit_block(vars, kept, band, is_new_band); });
    });
  }

 private:
  struct Blocked {
    Expr extent;
    int64_t block = 1;
    Expr blocks() const { return max(ceil_div(extent, block), 1); }
  };
  struct Span {
    Expr first;
    Expr count;
  };

  Span span_of(const Blocked& axis, const Expr& number) {
    const Expr first = number * axis.block;
    const bool even = mod(axis.extent, axis.block) == 0 && axis.extent.is_constant();
    return {first, even ? axis.block : emitter_.name(clamp(axis.extent - first, 0, axis.block))};
  }

  void emit_block(const Coords& vars, const Span& kept, const Step& band, const Vec& is_new_band) {
    emitter_.loop(summed_.blocks(), [&](const Expr& run) {
      const Span summed = span_of(summed_, run);
      transform_patches(vars, plan_.sums_pixels ? summed : kept, plan_.sums_pixels ? kept : summed);
      if (plan_.sums_pixels) {
        transform_squares(vars, summed, band);
        multiply_all(vars, kept, summed, band, run);
        return;
      }
      // With one run, the block before has left the same filters.
      function_.when(is_new_band | (emitter_.scalar(summed_.blocks()) > 1),
                     [&] { transform_filters(vars, summed, band); });
      function_.when(is_new_band, [&] { list_uneven_channels(vars, summed, band, run); });
      const Expr direct = emitter_.name(function_.load(list_of(run), 1), {0, plan_.channel_block});
      emitter_.loop(direct,
                    [&](const Expr& entry) { clear(others_, listed_channel(run, entry) - summed.first, band); });
      emitter_.when_positive(summed.count - direct, [&] { multiply_all(vars, kept, summed, band, run); });
      emitter_.when_positive(direct, [&] {
        emitter_.loop(kept.count, [&](const Expr& row) {
          emitter_.when_positive(min(direct + 1 - summed.count, 1 - run), [&] { clear(sums_, row, band); });
          add_directly(at_square(vars, kept.first + row), row, band, run, direct);
        });
      });
    });
    emitter_.loop(kept.count, [&](const Expr& row) { finish(vars, kept.first + row, row, band); });
  }

  void multiply_all(const Coords& group, const Span& kept, const Span& summed, const Step& band, const Expr& run) {
    const Expr tiles = emitter_.name(ceil_div(kept.count, plan_.tile.rows));
    emitter_.loop(kProducts, [&](const Expr& product) {
      const Axis panels = uniform_axis(band.width, plan_.tile.lanes);
      for_each_step(emitter_, panels, 0, panels.steps(), [&](const Step& panel) {
        emitter_.loop(tiles, [&](const Expr& tile) {
          emitter_.when_positive(
              1 - panel.start, [&] { prefetch_weights(group, run, band, product * tiles + tile, tiles * kProducts); });
          multiply(product, tile * plan_.tile.rows, panel, summed.count, run);
        });
      });
    });
  }

  // At the top left pixel of a square.
  Coords at_square(Coords vars, const Expr& square) {
    const Coords place = delinearize(square, plan_.squares);
    for (size_t k = 0; k < place.size(); ++k) {
      vars[plan_.pixel_vars[k]] = emitter_.name(place[k]) * (k + 2 < place.size() ? 1 : 2);
    }
    return vars;
  }

  Coords at_tap(Coords vars, const Expr& down, const Expr& across, const Expr& channel) const {
    vars[plan_.tap_var] = down;
    vars[plan_.tap_var + 1] = plan_.merged_channels ? across * plan_.channels + channel : across;
    if (!plan_.merged_channels) vars[plan_.tap_var + 2] = channel;
    return vars;
  }

  // Moves within a square, but not past the edge of an image with an odd side. Returns whether it got there, as 1 or 0.
  Expr move(Coords& vars, const Expr& down, const Expr& across) const {
    Expr inside = 1;
    for (const auto& [var, step] : {std::pair(plan_.pixel_vars.end()[-2], down), {plan_.pixel_vars.back(), across}}) {
      const Expr& extent = kernel_.extents[var];
      const bool fits = step == 0 || mod(extent, 2) == 0;
      if (!fits) inside = min(inside, extent - vars[var] - step);
      vars[var] = fits ? vars[var] + step : min(vars[var] + step, extent - 1);
    }
    return inside;
  }

  Point columns_at(Coords vars, const Expr& column) const {
    return vector_point(emitter_, std::move(vars), lanes_, {column, lanes_});
  }
  Vec operand(int number, Point point) { return emitter_.value(point, kernel_.body[dot_].operands[number]); }
  Vec zeros() const { return function_.constant(Scalar::of_int(dtype_, 0), lanes_); }

  void for_each_vector(const Expr& width, const std::function<void(const Expr&)>& body) {
    emitter_.loop(floor_div(width, lanes_), [&](const Expr& vector) { body(vector * lanes_); });
  }

  void transform_patches(const Coords& group, const Span& squares, const Span& channels) {
    emitter_.loop(squares.count, [&](const Expr& square) {
      const Coords corner = at_square(group, squares.first + square);
      for_each_vector(channels.count, [&](const Expr& channel) {
        const auto pixel = [&](int i, int j) {
          Coords vars = at_tap(corner, std::min(i, 2), std::min(j, 2), channels.first + channel + lane(lanes_));
          move(vars, i / 3, j / 3);
          return operand(0, emitter_.point(std::move(vars), lanes_, lanes_));
        };
        patches_.store(both_ways(from_patch, 4, pixel), square, channel);
      });
    });
  }

  void transform_squares(const Coords& group, const Span& squares, const Step& band) {
    emitter_.loop(squares.count, [&](const Expr& row) {
      const Coords corner = at_square(group, squares.first + row);
      for_each_vector(band.width, [&](const Expr& column) {
        const auto pixel = [&](int i, int j) {
          Coords vars = corner;
          const Expr inside = move(vars, i, j);
          const Vec value = broadcast(operand(1, columns_at(std::move(vars), band.start + column)), lanes_);
          return inside == 1 ? value : select(emitter_.scalar(inside) > 0, value, zeros());
        };
        others_.store(both_ways(from_square, 2, pixel), row, column);
      });
    });
  }

  Line filter_at(const Coords& group, const Expr& channel, const Expr& column) {
    Line weights;
    for (int tap = 0; tap < 9; ++tap) {
      weights.push_back(broadcast(operand(1, columns_at(at_tap(group, tap / 3, tap % 3, channel), column)), lanes_));
    }
    return weights;
  }

  void transform_filters(const Coords& group, const Span& channels, const Step& band) {
    emitter_.loop(channels.count, [&](const Expr& row) {
      for_each_vector(band.width, [&](const Expr& column) {
        const Line weights = filter_at(group, channels.first + row, band.start + column);
        others_.store(both_ways(from_filter, 3, [&](int i, int j) { return weights[3 * i + j]; }), row, column);
      });
    });
  }

  // The place of a run's list of channels for the direct sum. It starts with their number.
  Pointer list_of(const Expr& run) { return direct_channels_ + emitter_.scalar(run * (plan_.channel_block + 1)); }
  Expr listed_channel(const Expr& run, const Expr& entry) {
    return emitter_.name(function_.load(list_of(run) + emitter_.scalar(entry + 1), 1), {0, plan_.channels - 1});
  }

  void list_uneven_channels(const Coords& group, const Span& channels, const Step& band, const Expr& run) {
    const Variable count = function_.variable(function_.index(0));
    emitter_.loop(channels.count, [&](const Expr& row) {
      const Variable uneven = function_.variable(zeros() != 0);
      for_each_vector(band.width, [&](const Expr& column) {
        uneven.set(uneven.get() | is_uneven(filter_at(group, channels.first + row, band.start + column)));
      });
      const auto append = [&] {
        count.set(count.get() + 1);
        function_.store(list_of(run) + count.get(), emitter_.scalar(channels.first + row));
      };
      function_.when(any(uneven.get()), append, true);
    });
    function_.store(list_of(run), count.get());
  }

  void clear(const Matrices& matrices, const Expr& row, const Step& band) {
    for_each_vector(band.width, [&](const Expr& column) { matrices.store(Line(kProducts, zeros()), row, column); });
  }

  // Adds the listed channels to a square. Each corner of the sixteen sums reaches one pixel alone, so it takes that
  // pixel's direct sum.
  void add_directly(const Coords& square, const Expr& row, const Step& band, const Expr& run, const Expr& count) {
    std::vector<Coords> pixels(4, square);
    for (int k = 0; k < 4; ++k) {
      move(pixels[k], k / 2, k % 2);
      for (Expr& coordinate : pixels[k]) coordinate = emitter_.name(coordinate);
    }
    const Axis panels = uniform_axis(band.width, int64_t{function_.target().vector_registers() / 8} * lanes_);
    for_each_step(emitter_, panels, 0, panels.steps(), [&](const Step& panel) {
      RegisterTile tile(function_, dtype_, 4, panel.width / lanes_, lanes_);
      emitter_.loop(3, [&](const Expr& down) {
        emitter_.loop(count, [&](const Expr& entry) {
          const Expr channel = listed_channel(run, entry);
          for (int across = 0; across < 3; ++across) {
            Line weights;
            for (const Step& vector : vectors_of(panel, lanes_)) {
              const Point point = columns_at(at_tap(square, down, across, channel), band.start + vector.start);
              weights.push_back(broadcast(operand(1, point), lanes_));
            }
            tile.add_products(
                [&](int64_t k) { return operand(0, emitter_.point(at_tap(pixels[k], down, across, channel))); },
                weights);
          }
        });
      });
      tile.for_each([&](int64_t k, int64_t vector, const Variable& sum) {
        const Pointer corner = sums_.at(k / 2 * 12 + k % 2 * 3, row, panel.start + vector * lanes_);
        const Vec before = function_.load(corner, lanes_);
        function_.store(corner, k / 2 == k % 2 ? before + sum.get() : before - sum.get());
      });
    });
  }

  // A transform has no work to hide the wait for memory behind. So each of the `turns` of a run's products fetches its
  // share of the next run's weights.
  void prefetch_weights(const Coords& group, const Expr& run, const Step& band, const Expr& turn, const Expr& turns) {
    if (plan_.sums_pixels || channels_.blocks() == 1) return;
    const auto border = [&](const Expr& k) { return emitter_.name(floor_div(k * channels_.block, max(turns, 1))); };
    const Expr begin = border(turn);
    const Expr first = emitter_.name(mod(run + 1, channels_.blocks()) * channels_.block + begin);
    emitter_.loop(border(turn + 1) - begin, [&](const Expr& channel) {
      for (int tap = 0; tap < 9; ++tap) {
        for (const Step& line : vectors_of(band, static_cast<int>(kBufferAlignment / byte_size(dtype_)))) {
          Point point = columns_at(at_tap(group, tap / 3, tap % 3, first + channel), line.start);
          emitter_.prefetch(point, plan_.other_load, 2);
        }
      }
    });
  }

  double products() const {
    return static_cast<double>(likely_extent(element_count(kernel_.extents))) * kProducts / kDirectProducts;
  }

  // One register tile of one of the sixteen matrix products, for one run of its depth.
  void multiply(const Expr& product, const Expr& top, const Step& panel, const Expr& depth, const Expr& run) {
    const int64_t vectors = panel.width / lanes_;
    RegisterTile tile(function_, dtype_, plan_.tile.rows, vectors, lanes_);
    const Axis steps = uniform_axis(depth, depth_unroll(plan_.tile.rows, vectors));
    for_each_step(emitter_, steps, 0, steps.steps(), [&](const Step& step) {
      emitter_.prefetch_streams(static_cast<double>(plan_.tile.rows * panel.width * step.width) / products());
      for (int64_t k = 0; k < step.width; ++k) {
        const Expr deep = step.start + k;
        Line columns;
        for (const Step& vector : vectors_of(panel, lanes_)) {
          columns.push_back(function_.load(others_.at(product, deep, vector.start), lanes_));
        }
        const auto element = [&](int64_t row) {
          return function_.load(
              plan_.sums_pixels ? patches_.at(product, deep, top + row) : patches_.at(product, top + row, deep), 1);
        };
        tile.add_products(element, columns);
      }
    });
    tile.deposit(emitter_, run, [&](int64_t row, int64_t vector) {
      return sums_.at(product, top + row, panel.start + vector * lanes_);
    });
  }

  // One square or, where pixels are summed, one channel's filters.
  void finish(const Coords& group, const Expr& item, const Expr& row, const Step& band) {
    const Variable poison = function_.variable(zeros());
    for_each_vector(band.width, [&](const Expr& column) {
      const Line values = both_ways(plan_.sums_pixels ? to_filter : to_square, 4, [&](int i, int j) {
        return function_.load(sums_.at(i * 4 + j, row, column), lanes_);
      });
      Vec total = values[0];
      for (const Vec& value : std::span(values).subspan(1)) total = total + value;
      poison.set(fma(total, zeros(), poison.get()));
      results_.store(values, 0, column);
    });
    const Vec is_poisoned = any(poison.get() != 0);
    const Vec needs_repair = plan_.sums_pixels ? is_poisoned | spoil_small_sums(band) : is_poisoned;

    const Coords corner = plan_.sums_pixels ? group : at_square(group, item);
    const auto for_each_result = [&](const std::function<void(const Coords&, const Expr&, const Pointer&)>& body) {
      emitter_.loop(side_, [&](const Expr& i) {
        emitter_.loop(side_, [&](const Expr& j) {
          Coords vars = plan_.sums_pixels ? at_tap(corner, i, j, item) : corner;
          emitter_.when_positive(plan_.sums_pixels ? 1 : move(vars, i, j), [&] {
            for_each_vector(band.width, [&](const Expr& column) {
              body(vars, band.start + column, results_.at(i * side_ + j, 0, column));
            });
          });
        });
      });
    };
    const auto repair = [&](const Coords& vars, const Expr& column, const Pointer& result) {
      function_.when(is_poisoned | any(is_nan(function_.load(result, lanes_))),
                     [&] { function_.store(result, plain_sum(vars, column, kernel_.parallel)); });
    };
    function_.when(needs_repair, [&] { for_each_result(repair); }, true);
    for_each_result([&](const Coords& vars, const Expr& column, const Pointer& result) {
      Point point = columns_at(vars, column);
      point.values[dot_] = function_.load(result, lanes_);
      emitter_.run(point, outer_effects(kernel_));
    });
  }

  // Replaces those of a channel's sums that are small beside the others of their filter with NaN, which has them summed
  // again. Returns whether there was one.
  Vec spoil_small_sums(const Step& band) {
    const Vec nan = function_.constant(Scalar::of_float(dtype_, std::numeric_limits<double>::quiet_NaN()), lanes_);
    const auto size = [&](const Expr& tap, const Expr& column) {
      return abs(function_.load(results_.at(tap, 0, column), lanes_));
    };
    for_each_vector(band.width, [&](const Expr& column) {
      Line sizes;
      for (int tap = 0; tap < 9; ++tap) sizes.push_back(size(tap, column));
      function_.store(largest_.at(0, 0, column), extreme(max, sizes));
    });
    const auto largest = [&](const Expr& column) { return function_.load(largest_.at(0, 0, column), lanes_); };
    const Variable spoiled = function_.variable(zeros());
    emitter_.loop(9, [&](const Expr& tap) {
      const Variable surplus = function_.variable(zeros());
      for_each_vector(band.width, [&](const Expr& column) {
        surplus.set(max(size(tap, column) - largest(column) * kMinBandShare, surplus.get()));
      });
      const Vec share = select(any(surplus.get() > 0), function_.constant(Scalar::of_float(dtype_, kMinSumShare)),
                               function_.constant(Scalar::of_float(dtype_, kMinBandShare)));
      for_each_vector(band.width, [&](const Expr& column) {
        const Pointer result = results_.at(tap, 0, column);
        const Vec is_small = size(tap, column) < largest(column) * share;
        function_.store(result, select(is_small, nan, function_.load(result, lanes_)));
        spoiled.set(select(is_small, nan, spoiled.get()));
      });
    });
    return any(is_nan(spoiled.get()));
  }

  // Over the row's variables from `var` on. Each has a sum of its own, which keeps the chains short.
  Vec plain_sum(Coords vars, const Expr& column, int var) {
    const Variable sum = function_.variable(zeros());
    emitter_.loop(kernel_.extents[var], [&](const Expr& step) {
      vars[var] = step;
      const Point point = columns_at(vars, column);
      sum.set(var + 1 < kernel_.rank() ? sum.get() + plain_sum(vars, column, var + 1)
                                       : fma(operand(0, point), operand(1, point), sum.get()));
    });
    return sum.get();
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  Winograd plan_;
  int lanes_;
  int lane_var_;
  Id dot_;
  DType dtype_;
  int side_;  // Of a block of results: a square or a filter.
  Blocked squares_;
  Blocked channels_;
  Blocked kept_;    // Those of the two that the products' rows follow...
  Blocked summed_;  // ...and their depth.

  Matrices patches_;  // Squares by channels.
  Matrices others_;   // Depth by columns.
  Matrices sums_;     // Rows by columns.
  Matrices results_;
  Matrices largest_;         // The greatest magnitude in each filter of results.
  Pointer direct_channels_;  // For each run of the current band, those that are left out of the products.
};

}  // namespace
}  // namespace winograd

Expr emit_winograd(Emitter& emitter, const Schedule& schedule) {
  return winograd::WinogradEmitter(emitter, schedule).run();
}

}  // namespace spotweld::cpu
