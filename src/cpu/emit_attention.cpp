// Attention for one panel of queries at a time, a block of keys after another, so that scores never leave the
// first-level cache. Lanes are queries, which makes the online softmax plain vector arithmetic: each block rescales
// what the blocks before it have summed.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "cpu/arith.h"
#include "cpu/pair_attention.h"
#include "cpu/register_tile.h"
#include "cpu/schedule.h"
#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

using loops::Instr;
namespace ins = loops::ins;

constexpr int kWidenedVectors = 8;  // In one iteration: a head of the usual size.
constexpr int64_t kMinBlock = 32;   // Keys, over which the rescaling of earlier sums is spread.
constexpr int64_t kAmxBlock = 256;  // Keys. On Emerald Rapids fewer are slower, and more no faster.

Vec exp_of(const Vec& x) { return emit_arith(Arith::Exp, std::array{x}, x.dtype)[0]; }

class AttentionEmitter {
 public:
  AttentionEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        schedule_(schedule),
        feature_var_(kernel_.parallel - 2),
        key_var_(kernel_.parallel),
        product_(loops::find<ins::Product>(kernel_)),
        attend_(loops::find<ins::Attend>(kernel_).value()),
        dtype_(kernel_.body[attend_].dtype),
        keys_(kernel_.extents[key_var_]),
        rows_(std::min<int64_t>(kernel_.tile.value().rows, keys_.range().hi)),
        width_(kernel_.tile.value().lanes) {
    const Expr& features = kernel_.extents[feature_var_];
    const bool widens_values = is_widened(kernel_.body[attend_].operands[1], feature_var_);
    int64_t key_bytes = (width_ + (widens_values ? likely_extent(features) : 0)) * byte_size(dtype_);
    const std::vector<Id> crossing = crossing_loads();
    for (const Id id : crossing) key_bytes += width_ * byte_size(kernel_.body[id].dtype);
    const bool in_pairs = PairAttention::suits(kernel_, function_.target());
    const int64_t fitting = in_pairs && function_.target().amx
                                ? kAmxBlock
                                : std::max(function_.target().l1_bytes / 2 / key_bytes, kMinBlock);
    block_ = ceil_div(keys_.is_constant() ? ceil_div(keys_, ceil_div(keys_, fitting)) : fitting, rows_).value() * rows_;
    if (in_pairs) {
      block_ = ceil_div(block_, kPairStep).value() * kPairStep;
      pairs_.emplace(emitter, block_);
    }
    // A last tile that steps back to stay whole may begin before its block.
    scores_ = emitter.allocate_scratch(dtype_, (rows_ + block_) * width_) + rows_ * width_;
    mixed_ = emitter.allocate_scratch(dtype_, kernel_.extents[feature_var_] * width_);
    if (product_ && is_widened(kernel_.body[*product_].operands[0], kernel_.rank() - 1))
      wide_keys_ = emitter.allocate_scratch(dtype_, rows_ * padded(kernel_.extents.back()));
    for (const Id id : crossing)
      turned_[id] = emitter.allocate_scratch(kernel_.body[id].dtype, padded(block_) * width_);
    if (widens_values) wide_values_ = emitter.allocate_scratch(dtype_, block_ * padded(features));
  }

  Expr run() {
    std::vector<Axis> axes;
    for (int var = 0; var < feature_var_; ++var) axes.push_back(uniform_axis(kernel_.extents[var]));
    axes.push_back(ragged_axis(kernel_.extents[schedule_.lane_var], width_));
    const Expr tasks = for_each_step_in_tasks(emitter_, axes, schedule_.cycles, [&](const std::vector<Step>& at) {
      vars_.assign(kernel_.rank(), 0);
      for (int var = 0; var < feature_var_; ++var) vars_[var] = at[var].start;
      with_fitted_width(emitter_, at.back(), schedule_.lanes, [&](const Step& panel) { emit_panel(panel); });
    });
    if (pairs_) pairs_->release();
    return tasks;
  }

 private:
  // The softmax so far, for one vector of queries.
  struct Running {
    Variable largest;
    Variable total;
  };

  // The loads of a mask or a bias that is contiguous along the keys, where the lanes run along the queries.
  std::vector<Id> crossing_loads() const {
    std::vector<Id> loads;
    for (Id id = 0; id < attend_; ++id) {
      const Instr& load = kernel_.body[id];
      if (!load.is<ins::Load>() || load.mask != loops::kNoMask || load.index.uses(VarKind::Value)) continue;
      const int64_t stride = coefficient(load.index, VarKind::Loop, schedule_.lane_var).value_or(2);
      if (coefficient(load.index, VarKind::Loop, key_var_) == 1 && std::abs(stride) > 1) loads.push_back(id);
    }
    return loads;
  }

  // The Bool without which a score is minus infinity, if keys may be skipped and it needs no product.
  std::optional<Id> find_visibility() const {
    const Instr& attend = kernel_.body[attend_];
    const Instr& score = kernel_.body[attend.operands[0]];
    if (attend.operands.size() == 2 || !attend.as<ins::Attend>()->zero_if_masked ||
        score.kind != ins::Kind(ins::Apply{Arith::Select}) ||
        kernel_.body[score.operands[2]].kind != ins::Kind(ins::Constant{Scalar::lowest(dtype_)})) {
      return std::nullopt;
    }
    std::vector<bool> needs_product(attend_);
    for (Id id = 0; id < attend_; ++id) {
      bool needs = id == product_;
      kernel_.body[id].for_each_input([&](Id input) { needs = needs || needs_product[input]; });
      needs_product[id] = needs;
    }
    return needs_product[score.operands[0]] ? std::nullopt : std::optional(score.operands[0]);
  }

  // Whether `id` widens a half type that is contiguous along `var`.
  bool is_widened(Id id, int var) const {
    const Instr& cast = kernel_.body[id];
    if (cast.kind != ins::Kind(ins::Apply{Arith::Cast})) return false;
    const Instr& load = kernel_.body[cast.operands[0]];
    return load.is<ins::Load>() && coefficient(load.index, VarKind::Loop, var) == 1;
  }

  Expr padded(const Expr& extent) const { return ceil_div(extent, schedule_.lanes) * schedule_.lanes; }

  // Copies the values of `id` along `var`. That is far cheaper than widening each as it is broadcast.
  void widen(Id id, int var, Coords vars, const Pointer& to) {
    const int lanes = schedule_.lanes;
    const Axis axis = uniform_axis(kernel_.extents[var], int64_t{kWidenedVectors} * lanes, lanes);
    for_each_step(emitter_, axis, 0, axis.steps(), [&](const Step& step) {
      for (const Step& vector : vectors_of(step, lanes)) {
        vars[var] = vector.start + lane(static_cast<int>(vector.width));
        Point at = emitter_.point(vars, lanes, static_cast<int>(vector.width), vector.missing);
        function_.store(to + emitter_.scalar(vector.start), broadcast(emitter_.value(at, id), lanes));
      }
    });
  }

  Vec element(const Pointer& rows, const Expr& offset) const {
    return function_.load(rows + emitter_.scalar(offset - offset.offset()) + offset.offset(), 1);
  }

  Pointer slot(const Pointer& rows, const Expr& row, int64_t vector) const {
    return rows + emitter_.scalar((row - row.offset()) * width_) + (row.offset() * width_ + vector * schedule_.lanes);
  }
  Vec load(const Pointer& from) const { return function_.load(from, schedule_.lanes); }
  Vec splat(Scalar value) const { return function_.constant(value, schedule_.lanes); }
  Vec zero() const { return splat(Scalar::of_int(dtype_, 0)); }
  Point point(size_t vector) const { return vector_point(emitter_, vars_, schedule_.lanes, vectors_[vector]); }

  // For the current key.
  Point score_point(size_t vector) const {
    Point at = point(vector);
    for (const auto& [id, rows] : turned_)
      at.values[id] = load(slot(rows, vars_[key_var_] - block_start_, static_cast<int64_t>(vector)));
    return at;
  }

  void for_each_feature(const std::function<void(const Pointer&, size_t)>& body) {
    emitter_.loop(kernel_.extents[feature_var_], [&](const Expr& feature) {
      vars_[feature_var_] = feature;
      for (size_t k = 0; k < vectors_.size(); ++k) body(slot(mixed_, feature, static_cast<int64_t>(k)), k);
    });
  }

  // Runs `body` for each key in [first, end), with its row in the scores.
  void for_each_key(const Expr& first, const Expr& end, const std::function<void(const Expr&)>& body) {
    emitter_.loop(first, end, {0, keys_.range().hi - 1}, [&](const Expr& key) {
      vars_[key_var_] = key;
      body(key - first);
    });
  }

  void emit_panel(const Step& panel) {
    vectors_ = vectors_of(panel, schedule_.lanes);
    std::vector<Running> softmax;
    for (size_t k = 0; k < vectors_.size(); ++k) {
      softmax.push_back({function_.variable(splat(Scalar::lowest(dtype_))), function_.variable(zero())});
    }
    for_each_feature([&](const Pointer& sum, size_t) { function_.store(sum, zero()); });
    if (pairs_) pairs_->start_panel(vars_, vectors_);
    const auto [first_key, end_key] = span_of(panel);
    emitter_.loop(ceil_div(end_key - first_key, block_), [&](const Expr& block) {
      const Expr first = first_key == 0 ? block * block_
                                        : emitter_.name(emitter_.scalar(first_key + block * block_), first_key.range());
      const Expr end = emitter_.name(min(first + block_, end_key));
      block_start_ = first;
      for (const auto& [id, rows] : turned_) turn(id, rows, emitter_.name(max(end - first, 1)));
      const std::optional<Id> visible = find_visibility();
      if (!visible) return emit_block(first, end, end_key, softmax);
      const std::pair<Expr, Expr> seen = visible_keys(*visible, first, end);
      emitter_.when_positive(seen.second - seen.first, [&] { emit_block(seen.first, seen.second, end_key, softmax); });
    });
    std::vector<Vec> scales;
    for (const Running& running : softmax) {
      // With no keys at all, nothing is mixed, and the result is zero.
      const Vec total = keys_.range().lo > 0 ? running.total.get()
                                             : running.total.get() + cast(emitter_.scalar(max(1 - keys_, 0)), dtype_);
      const bool guarded = kernel_.body[attend_].as<ins::Attend>()->zero_if_masked;
      scales.push_back(1 / (guarded ? select(total == 0, like(total, 1), total) : total));
    }
    const std::vector<Id> effects = outer_effects(kernel_);
    for_each_feature([&](const Pointer& sum, size_t k) {
      Point at = point(k);
      emitter_.supply(at, attend_, std::array{load(sum) * scales[k], softmax[k].largest.get(), softmax[k].total.get()});
      emitter_.run(at, effects);
    });
  }

  void emit_block(const Expr& first, const Expr& end, const Expr& end_key, const std::vector<Running>& softmax) {
    if (pairs_) {
      pairs_->multiply_keys(first, end, scores_);
      return pairs_->mix_values(first, end, scores_, weigh(first, end, softmax), mixed_);
    }
    emitter_.when_positive(keys_ - rows_ + 1, [&] { multiply_keys(first, end, end_key, rows_); });
    emitter_.when_positive(rows_ - keys_, [&] { multiply_keys(first, end, end_key, 1); });
    mix_values(first, end, weigh(first, end, softmax));
  }

  // Transposes what a load reads for the block's `count` keys into `rows`, and prefetches the next block's part.
  void turn(Id id, const Pointer& rows, const Expr& count) {
    const int lanes = schedule_.lanes;
    const Axis squares = ragged_axis(count, lanes);
    for (int64_t k = 0; k < std::ssize(vectors_); ++k) {
      for_each_step(emitter_, squares, 0, squares.steps(), [&](const Step& square) {
        const auto active = static_cast<int>(square.width);
        std::vector<Vec> lines;
        for (int query = 0; query < lanes; ++query) {
          Coords vars = vars_;
          vars[schedule_.lane_var] = vectors_[k].start + min(query, vectors_[k].count() - 1);
          vars[key_var_] = block_start_ + square.start + lane(active);
          Point at = emitter_.point(std::move(vars), lanes, active, square.missing);
          emitter_.prefetch(at, id, 2, block_);
          lines.push_back(broadcast(emitter_.value(at, id), lanes));
        }
        lines = transpose(lines);
        for (int key = 0; key < lanes; ++key) function_.store(slot(rows, square.start + key, k), lines[key]);
      });
    }
  }

  // The part of a block that any of the panel's queries sees, so that holes in a span cost only their mask. A block
  // whose first key is seen is taken whole, without a search.
  std::pair<Expr, Expr> visible_keys(Id visible, const Expr& first, const Expr& end) {
    const auto is_seen = [&] {
      Vec seen;
      for (size_t k = 0; k < vectors_.size(); ++k) {
        Point at = score_point(k);
        const Vec own = broadcast(emitter_.value(at, visible), schedule_.lanes);
        seen = seen ? seen | own : own;
      }
      return any(seen);
    };
    const Variable from = function_.variable(emitter_.scalar(first));
    const Variable to = function_.variable(emitter_.scalar(end));
    vars_[key_var_] = emitter_.name(emitter_.scalar(first), {0, keys_.range().hi - 1});
    function_.when(~is_seen(), [&] {
      from.set(emitter_.scalar(end));
      to.set(emitter_.scalar(first));
      for_each_key(first, end, [&](const Expr&) {
        const Vec seen = is_seen();
        const Vec key = emitter_.scalar(vars_[key_var_]);
        from.set(select(seen, min(from.get(), key), from.get()));
        to.set(select(seen, key + 1, to.get()));
      });
    });
    const Range range{0, keys_.range().hi};
    return {emitter_.name(from.get(), range), emitter_.name(to.get(), range)};
  }

  // From the first key that any of the panel's queries sees, to the end of the last.
  std::pair<Expr, Expr> span_of(const Step& panel) {
    const std::vector<Id>& operands = kernel_.body[attend_].operands;
    if (operands.size() == 2) return {0, keys_};
    const Variable first = function_.variable(emitter_.scalar(keys_));
    const Variable end = function_.variable(function_.index(0));
    emitter_.loop(panel.count(), [&](const Expr& query) {
      Coords vars = vars_;
      vars[schedule_.lane_var] = panel.start + query;
      first.set(min(first.get(), element_at(emitter_, vars, operands[2], schedule_.lane_var, 0)));
      end.set(max(end.get(), element_at(emitter_, vars, operands[3], schedule_.lane_var, 0)));
    });
    const Range range{0, keys_.range().hi};
    return {emitter_.name(max(first.get(), function_.index(0)), range),
            emitter_.name(min(end.get(), emitter_.scalar(keys_)), range)};
  }

  // In tiles of `rows` keys, of which there are at least so many.
  void multiply_keys(const Expr& first, const Expr& end, const Expr& end_key, int64_t rows) {
    if (!product_) return;  // The scores turned out not to depend on it.
    const std::vector<Id>& operands = kernel_.body[*product_].operands;
    const Axis depth =
        uniform_axis(kernel_.extents.back(), rows < rows_ ? 1 : depth_unroll(rows, std::ssize(vectors_)));
    emitter_.loop(0, ceil_div(end - first, rows), {0, block_ / rows - 1}, [&](const Expr& number) {
      vars_[key_var_] = emitter_.name(min(first + number * rows, max(end_key - rows, 0)));
      const Expr stride = padded(kernel_.extents.back());
      for (int64_t row = 0; wide_keys_ && row < rows; ++row) {
        Coords vars = vars_;
        vars[key_var_] = vars[key_var_] + row;
        widen(operands[0], kernel_.rank() - 1, std::move(vars), *wide_keys_ + emitter_.scalar(row * stride));
      }
      const auto key = [&](int64_t row) {
        return wide_keys_ ? element(*wide_keys_, row * stride + vars_.back())
                          : element_at(emitter_, vars_, operands[0], key_var_, row);
      };
      RegisterTile tile(function_, dtype_, rows, std::ssize(vectors_), schedule_.lanes);
      for_each_step(emitter_, depth, 0, depth.steps(), [&](const Step& step) {
        for (int64_t k = 0; k < step.width; ++k) {
          vars_.back() = step.start + k;
          tile.add_products(key, vectors_at(emitter_, vars_, operands[1], schedule_.lanes, vectors_));
        }
      });
      tile.for_each([&](int64_t row, int64_t vector, const Variable& sum) {
        function_.store(slot(scores_, vars_[key_var_] - first + row, vector), sum.get());
      });
    });
  }

  // Turns the block's products into weights, and returns the factors by which earlier sums shrink.
  std::vector<Vec> weigh(const Expr& first, const Expr& end, const std::vector<Running>& softmax) {
    std::vector<Vec> before;
    before.reserve(softmax.size());
    for (const Running& running : softmax) before.push_back(running.largest.get());
    for_each_key(first, end, [&](const Expr& row) {
      for (size_t k = 0; k < vectors_.size(); ++k) {
        const Pointer place = slot(scores_, row, static_cast<int64_t>(k));
        Point at = score_point(k);
        if (product_) at.values[*product_] = load(place);
        const Vec score = broadcast(emitter_.value(at, kernel_.body[attend_].operands[0]), schedule_.lanes);
        function_.store(place, score);
        // This maximum passes over NaN, which reaches the total through its own weight.
        softmax[k].largest.set(max(score, softmax[k].largest.get()));
      }
    });
    std::vector<Vec> shifts;
    std::vector<Variable> sums;
    for (const Running& running : softmax) {
      const Vec largest = running.largest.get();
      shifts.push_back(select(largest == splat(Scalar::lowest(dtype_)), zero(), largest));
      sums.push_back(function_.variable(zero()));
    }
    for_each_key(first, end, [&](const Expr& row) {
      for (size_t k = 0; k < vectors_.size(); ++k) {
        const Pointer place = slot(scores_, row, static_cast<int64_t>(k));
        const Vec weight = exp_of(load(place) - shifts[k]);
        function_.store(place, weight);
        sums[k].set(sums[k].get() + weight);
      }
    });
    std::vector<Vec> factors;
    for (size_t k = 0; k < vectors_.size(); ++k) {
      factors.push_back(exp_of(before[k] - shifts[k]));
      softmax[k].total.set(fma(softmax[k].total.get(), factors[k], sums[k].get()));
    }
    return factors;
  }

  void mix_values(const Expr& first, const Expr& end, const std::vector<Vec>& factors) {
    const Axis features = uniform_axis(kernel_.extents[feature_var_], kernel_.tile.value().rows);
    const Id value = kernel_.body[attend_].operands[1];
    const Expr stride = padded(kernel_.extents[feature_var_]);
    if (wide_values_) {
      for_each_key(first, end, [&](const Expr& row) {
        widen(value, feature_var_, vars_, *wide_values_ + emitter_.scalar(row * stride));
      });
    }
    for_each_step(emitter_, features, 0, features.steps(), [&](const Step& step) {
      vars_[feature_var_] = step.start;
      RegisterTile tile(function_, dtype_, step.width, std::ssize(vectors_), schedule_.lanes);
      for_each_key(first, end, [&](const Expr& row) {
        std::vector<Vec> weights;
        weights.reserve(vectors_.size());
        for (int64_t k = 0; k < std::ssize(vectors_); ++k) weights.push_back(load(slot(scores_, row, k)));
        const auto feature = [&](int64_t k) {
          return wide_values_ ? element(*wide_values_, row * stride + step.start + k)
                              : element_at(emitter_, vars_, value, feature_var_, k);
        };
        tile.add_products(feature, weights);
      });
      tile.for_each([&](int64_t row, int64_t vector, const Variable& sum) {
        const Pointer place = slot(mixed_, step.start + row, vector);
        function_.store(place, fma(load(place), factors[vector], sum.get()));
      });
    });
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const Schedule& schedule_;
  int feature_var_;  // Of the values.
  int key_var_;
  std::optional<Id> product_;
  Id attend_;
  DType dtype_;
  Expr keys_;
  int64_t rows_;
  int64_t width_;
  int64_t block_ = 1;                   // Keys.
  Pointer scores_;                      // [key in block][query in panel]
  Pointer mixed_;                       // [feature][query in panel]
  std::optional<Pointer> wide_keys_;    // [key in tile][depth]
  std::optional<Pointer> wide_values_;  // [key in block][feature]
  std::map<Id, Pointer> turned_;        // For each crossing load, [key in block][query in panel]
  std::optional<PairAttention> pairs_;

  Coords vars_;  // Where the loops being emitted stand.
  Expr block_start_ = 0;
  std::vector<Step> vectors_;  // Of the panel being emitted.
};

}  // namespace

Expr emit_attention(Emitter& emitter, const Schedule& schedule) {
  return schedule.decoding ? emit_decoding(emitter, schedule) : AttentionEmitter(emitter, schedule).run();
}

}  // namespace spotweld::cpu
