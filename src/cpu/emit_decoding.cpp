// Partial attention for the few queries that share one piece of the keys, a block of keys after another. Lanes run
// along the features, as keys and values lie in a cache, so each is loaded and widened once for a tile of queries.
// Multiplying a block's keys prefetches its values, and mixing those prefetches the next block's keys.
#include <algorithm>
#include <array>

#include "cpu/arith.h"
#include "cpu/register_tile.h"
#include "cpu/schedule.h"
#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

// Keys. This is also how far ahead memory is fetched. On Zen 3, 32 reads at the memory's speed, and 64 is slower.
constexpr int64_t kDecodedBlock = 32;
constexpr int64_t kUnrolledVectors = 8;  // Of a key: a head of the usual size.

// Swaps the lanes whose numbers differ in `bit`.
Vec swap_lanes(const Vec& a, int bit) {
  std::vector<int> picks(a.lanes);
  for (int lane = 0; lane < a.lanes; ++lane) picks[lane] = lane ^ bit;
  return shuffle(a, a, picks);
}

// Combines all lanes, and leaves the result in each.
template <class Combine>
Vec across_lanes(Vec a, const Combine& combine) {
  for (int bit = 1; bit < a.lanes; bit *= 2) a = combine(a, swap_lanes(a, bit));
  return a;
}

// Lane k of the result is the sum of the lanes of vectors[k].
Vec sum_each(std::vector<Vec> vectors) {
  const int lanes = vectors[0].lanes;
  for (int bit = 1; bit < lanes; bit *= 2) {
    std::vector<int> own(lanes);
    std::vector<int> other(lanes);
    for (int lane = 0; lane < lanes; ++lane) {
      own[lane] = lane + ((lane & bit) != 0 ? lanes : 0);
      other[lane] = own[lane] ^ bit;
    }
    for (size_t k = 0; 2 * k < vectors.size(); ++k) {
      vectors[k] =
          shuffle(vectors[2 * k], vectors[2 * k + 1], own) + shuffle(vectors[2 * k], vectors[2 * k + 1], other);
    }
    vectors.resize(vectors.size() / 2);
  }
  return vectors[0];
}

class DecodingEmitter {
 public:
  DecodingEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter),
        function_(emitter.function()),
        kernel_(emitter.kernel()),
        schedule_(schedule),
        lanes_(schedule.lanes),
        tile_(kernel_.tile.value()),
        feature_var_(kernel_.parallel - 1),
        query_var_(tile_.rows > 1 ? feature_var_ - 1 : -1),
        key_var_(kernel_.parallel),
        depth_var_(key_var_ + 1),
        product_(loops::find<loops::ins::Product>(kernel_)),
        attend_(loops::find<loops::ins::Attend>(kernel_).value()),
        value_(kernel_.body[attend_].operands[1]),
        dtype_(kernel_.body[attend_].dtype),
        query_count_(query_var_ >= 0 ? kernel_.extents[query_var_].value() : 1),
        queries_(emitter.allocate_scratch(dtype_, query_count_ * padded(depth_var_))),
        products_(emitter.allocate_scratch(dtype_, tile_.rows * kDecodedBlock * lanes_)),
        scores_(emitter.allocate_scratch(dtype_, tile_.rows * kDecodedBlock)),
        largest_(emitter.allocate_scratch(dtype_, query_count_ * lanes_)),
        totals_(emitter.allocate_scratch(dtype_, query_count_ * lanes_)),
        factors_(emitter.allocate_scratch(dtype_, tile_.rows * lanes_)),
        mixed_(emitter.allocate_scratch(dtype_, query_count_ * padded(feature_var_))) {}

  Expr run() {
    std::vector<Axis> axes;
    double cycles = schedule_.cycles;
    for (int var = 0; var < (query_var_ >= 0 ? query_var_ : feature_var_); ++var) {
      axes.push_back(uniform_axis(kernel_.extents[var]));
      cycles /= static_cast<double>(likely_extent(kernel_.extents[var]));
    }
    return for_each_step_in_tasks(emitter_, axes, cycles, [&](const std::vector<Step>& at) {
      vars_.assign(kernel_.rank(), 0);
      for (size_t var = 0; var < at.size(); ++var) vars_[var] = at[var].start;
      emit_piece();
    });
  }

 private:
  struct Block {
    Expr first;
    Expr count;
  };

  int64_t padded(int var) const { return ceil_div(kernel_.extents[var], lanes_).value() * lanes_; }
  Pointer at(const Pointer& base, const Expr& offset) const {
    return base + emitter_.scalar(offset - offset.offset()) + offset.offset();
  }
  Vec load(const Pointer& base, const Expr& offset) const { return function_.load(at(base, offset), lanes_); }
  void store(const Pointer& base, const Expr& offset, const Vec& value) const {
    function_.store(at(base, offset), broadcast(value, lanes_));
  }
  Vec zero() const { return function_.constant(Scalar::of_int(dtype_, 0), lanes_); }
  Vec minus_infinity() const { return function_.constant(Scalar::lowest(dtype_), lanes_); }
  Vec exp(const Vec& x) const { return emit_arith(Arith::Exp, std::array{x}, dtype_)[0]; }

  // A vector along `var`, from where the other variables stand.
  Point along(int var, const Step& vector, const Expr& offset = 0) const {
    Coords vars = vars_;
    vars[var] = offset + vector.start + lane(static_cast<int>(vector.width));
    return emitter_.point(std::move(vars), lanes_, static_cast<int>(vector.width), vector.missing);
  }
  Vec value_or(Point& point, Id id, const Vec& inactive) {
    const Vec value = broadcast(emitter_.value(point, id), lanes_);
    const Vec active = emitter_.active_lanes(point);
    return active ? select(active, value, inactive) : value;
  }
  Vec vector_of(Id id, int var, const Step& vector, const Expr& offset = 0) {
    Point point = along(var, vector, offset);
    return value_or(point, id, zero());
  }

  void for_each(const Axis& axis, const std::function<void(const Step&)>& body) {
    for_each_step(emitter_, axis, 0, axis.steps(), body);
  }
  void for_each_vector(const Expr& extent, const std::function<void(const Step&)>& body) {
    for_each(uniform_axis(extent, lanes_, lanes_), body);
  }
  // Gives the body each query's place among `queries`.
  void for_each_query(const Step& queries, const std::function<void(const Expr&)>& body) {
    emitter_.loop(queries.width, [&](const Expr& row) {
      if (query_var_ >= 0) vars_[query_var_] = queries.start + row;
      body(row);
    });
  }

  // The Load that `id` is, or widens.
  const loops::Instr* load_behind(Id id) const {
    const loops::Instr* instr = &kernel_.body[id];
    if (instr->kind == loops::ins::Kind(loops::ins::Apply{Arith::Cast})) instr = &kernel_.body[instr->operands[0]];
    return instr->is<loops::ins::Load>() ? instr : nullptr;
  }
  bool is_contiguous(Id id, int var) const {
    const loops::Instr* load = load_behind(id);
    return load != nullptr && coefficient(load->index, VarKind::Loop, var) == 1;
  }
  Id key() const { return kernel_.body[product_.value()].operands[0]; }
  bool has_transposed_keys() const { return !is_contiguous(key(), depth_var_) && is_contiguous(key(), key_var_); }

  // The elements `part` along `var`, of the key or value at `position`.
  void prefetch(Id id, int var, const Expr& position, const Step& part) {
    if (!is_contiguous(id, var)) return;
    const loops::Instr* load = load_behind(id);
    Point point = emitter_.point(vars_);
    point.vars[key_var_] = position;
    point.vars[var] = part.start;
    for (int64_t done = 0; done < part.width; done += kBufferAlignment / byte_size(load->dtype))
      emitter_.prefetch(point, static_cast<Id>(load - kernel_.body.data()), 1, done);
  }

  void emit_piece() {
    const Step all{0, query_count_};
    for_each_query(all, [&](const Expr& query) { start(query); });
    const std::vector<Id>& operands = kernel_.body[attend_].operands;
    const Expr& keys = kernel_.extents[key_var_];
    Point piece = emitter_.point(vars_);
    const Vec first = max(emitter_.value(piece, operands[2]), function_.index(0));
    const Vec end = min(emitter_.value(piece, operands[3]), emitter_.scalar(keys));
    function_.when(first < end, [&] {
      function_.loop(function_.index(0), (end - first + (kDecodedBlock - 1)) / kDecodedBlock, [&](const Vec& number) {
        const Vec start = first + number * kDecodedBlock;
        const Block block{emitter_.name(start, {0, keys.range().hi - 1}),
                          emitter_.name(min(end - start, function_.index(kDecodedBlock)), {1, kDecodedBlock})};
        for_each(uniform_axis(query_count_, tile_.rows), [&](const Step& queries) {
          if (product_) has_transposed_keys() ? multiply_along_keys(block, queries) : multiply(block, queries);
          for_each_query(queries, [&](const Expr& row) { weigh(block, queries.start + row, row); });
          mix(block, queries);
        });
      });
    });
    for_each_query(all, [&](const Expr& query) { finish(query); });
  }

  void start(const Expr& query) {
    store(largest_, query * lanes_, minus_infinity());
    store(totals_, query * lanes_, zero());
    for_each_vector(padded(feature_var_),
                    [&](const Step& vector) { store(mixed_, query * padded(feature_var_) + vector.start, zero()); });
    if (!product_) return;  // The scores turned out not to depend on it.
    for_each_vector(kernel_.extents[depth_var_], [&](const Step& vector) {
      store(queries_, query * padded(depth_var_) + vector.start,
            vector_of(kernel_.body[*product_].operands[1], depth_var_, vector));
    });
  }

  // For one vector of the depth.
  void add_products(RegisterTile& tile, const Expr& first_key, const Step& queries, const Step& vector) {
    function_.forget_loads();
    std::vector<Vec> rows;
    rows.reserve(queries.width);
    for (int64_t row = 0; row < queries.width; ++row)
      rows.push_back(load(queries_, (queries.start + row) * padded(depth_var_) + vector.start));
    const auto key_at = [&](int64_t k) {
      vars_[key_var_] = first_key + k;
      return vector_of(key(), depth_var_, vector);
    };
    tile.add_products(key_at, rows);
  }

  // Leaves a vector for each query and key, whose lanes add up to their product.
  void multiply(const Block& block, const Step& queries) {
    for_each(uniform_axis(block.count, tile_.lanes / lanes_), [&](const Step& keys) {
      const Expr first = emitter_.name(block.first + keys.start);
      for (int64_t k = 0; k < keys.width; ++k)
        prefetch(value_, feature_var_, first + k, {0, kernel_.extents[feature_var_].value()});
      RegisterTile tile(function_, dtype_, keys.width, queries.width, lanes_);
      for_each(uniform_axis(kernel_.extents[depth_var_], kUnrolledVectors * lanes_), [&](const Step& step) {
        for (const Step& vector : vectors_of(step, lanes_)) add_products(tile, first, queries, vector);
      });
      tile.for_each([&](int64_t k, int64_t row, const Variable& sum) {
        store(products_, (row * kDecodedBlock + keys.start + k) * lanes_, sum.get());
      });
    });
  }

  // Leaves the products themselves, in the scores.
  void multiply_along_keys(const Block& block, const Step& queries) {
    for_each(uniform_axis(block.count, std::min<int64_t>(tile_.lanes, kDecodedBlock), lanes_), [&](const Step& keys) {
      const std::vector<Step> vectors = vectors_of(keys, lanes_);
      RegisterTile tile(function_, dtype_, std::ssize(vectors), queries.width, lanes_);
      emitter_.loop(kernel_.extents[depth_var_], [&](const Expr& depth) {
        vars_[depth_var_] = depth;
        tile.add_products([&](int64_t k) { return vector_of(key(), key_var_, vectors[k], block.first); },
                          column(queries_, queries, padded(depth_var_), depth));
      });
      tile.for_each([&](int64_t k, int64_t row, const Variable& sum) {
        store(scores_, row * kDecodedBlock + vectors[k].start, sum.get());
      });
    });
  }

  // One element of each of `rows`, in all lanes.
  std::vector<Vec> column(const Pointer& matrix, const Step& rows, int64_t stride, const Expr& position) const {
    std::vector<Vec> elements;
    elements.reserve(rows.width);
    for (int64_t row = 0; row < rows.width; ++row)
      elements.push_back(broadcast(function_.load(at(matrix, (rows.start + row) * stride + position), 1), lanes_));
    return elements;
  }

  Vec products_of(const Expr& slot) const {
    if (has_transposed_keys()) return load(scores_, slot);
    std::vector<Vec> vectors;
    vectors.reserve(lanes_);
    for (int k = 0; k < lanes_; ++k) vectors.push_back(load(products_, (slot + k) * lanes_));
    return sum_each(std::move(vectors));
  }

  // Turns one query's products into weights, and leaves the factor by which its earlier sums shrink.
  void weigh(const Block& block, const Expr& query, const Expr& row) {
    const Vec before = load(largest_, query * lanes_);
    const Variable running = function_.variable(before);
    for_each_vector(block.count, [&](const Step& keys) {
      const Expr slot = row * kDecodedBlock + keys.start;
      Point point = along(key_var_, keys, block.first);
      if (product_) point.values[*product_] = products_of(slot);
      const Vec score = value_or(point, kernel_.body[attend_].operands[0], minus_infinity());
      store(scores_, slot, score);
      running.set(max(score, running.get()));  // It passes over NaN, which reaches the total through its own weight.
    });
    const Vec largest = across_lanes(running.get(), [](const Vec& a, const Vec& b) { return max(a, b); });
    const Vec shift = select(largest == minus_infinity(), zero(), largest);
    const Vec factor = exp(before - shift);
    const Variable total = function_.variable(load(totals_, query * lanes_) * factor);
    emitter_.loop(ceil_div(block.count, lanes_), [&](const Expr& vector) {
      const Expr slot = row * kDecodedBlock + vector * lanes_;
      const Vec weights = exp(load(scores_, slot) - shift);
      store(scores_, slot, weights);
      total.set(total.get() + weights);
    });
    store(largest_, query * lanes_, largest);
    store(totals_, query * lanes_, total.get());
    store(factors_, row * lanes_, factor);
  }

  // Step k of the pass over `features` takes its share of the next block, which the passes cover in order.
  void prefetch_keys(const Block& block, const Step& features, const Expr& k) {
    const int64_t depth = kernel_.extents[depth_var_].value();
    const int64_t all = kernel_.extents[feature_var_].value();
    const Expr offset = floor_div((features.start * kDecodedBlock + k * features.width) * depth, all);
    prefetch(key(), depth_var_, block.first + kDecodedBlock + floor_div(offset, depth),
             {mod(offset, depth), ceil_div(features.width * depth, all).value()});
  }

  void mix(const Block& block, const Step& queries) {
    for_each(uniform_axis(kernel_.extents[feature_var_], tile_.lanes), [&](const Step& features) {
      const std::vector<Step> vectors = vectors_of(features, lanes_);
      RegisterTile tile(function_, dtype_, std::ssize(vectors), queries.width, lanes_);
      emitter_.loop(block.count, [&](const Expr& k) {
        vars_[key_var_] = block.first + k;
        if (product_) prefetch_keys(block, features, k);
        tile.add_products([&](int64_t vector) { return vector_of(value_, feature_var_, vectors[vector]); },
                          column(scores_, {0, queries.width}, kDecodedBlock, k));
      });
      tile.for_each([&](int64_t vector, int64_t row, const Variable& sum) {
        const Expr slot = (queries.start + row) * padded(feature_var_) + vectors[vector].start;
        store(mixed_, slot, fma(load(mixed_, slot), load(factors_, row * lanes_), sum.get()));
      });
    });
  }

  void finish(const Expr& query) {
    const Vec largest = extract(load(largest_, query * lanes_), 0);
    const Vec total =
        extract(across_lanes(load(totals_, query * lanes_), [](const Vec& a, const Vec& b) { return a + b; }), 0);
    const std::vector<Id> effects = outer_effects(kernel_);
    for_each_vector(kernel_.extents[feature_var_], [&](const Step& vector) {
      Point point = along(feature_var_, vector);
      emitter_.supply(point, attend_,
                      std::array{load(mixed_, query * padded(feature_var_) + vector.start), largest, total});
      emitter_.run(point, effects);
    });
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const Schedule& schedule_;
  int lanes_;
  op::Tile tile_;    // Queries by features.
  int feature_var_;  // Of the values.
  int query_var_;    // None for a lone query.
  int key_var_;
  int depth_var_;
  std::optional<Id> product_;
  Id attend_;
  Id value_;
  DType dtype_;
  int64_t query_count_;

  Pointer queries_;   // [query][depth]
  Pointer products_;  // [query in tile][key in block][lane]
  Pointer scores_;    // [query in tile][key in block]
  Pointer largest_;   // [query][lane], the same in all lanes.
  Pointer totals_;    // [query][lane], to be added up.
  Pointer factors_;   // [query in tile][lane], the same in all lanes.
  Pointer mixed_;     // [query][feature]

  Coords vars_;  // Where the loops being emitted stand.
};

}  // namespace

Expr emit_decoding(Emitter& emitter, const Schedule& schedule) { return DecodingEmitter(emitter, schedule).run(); }

}  // namespace spotweld::cpu
