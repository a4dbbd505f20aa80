// Attention with few queries waits for memory, so the heads that share keys become the rows of one tile. The keys that
// a query sees are cut into pieces for threads to share, whose number depends on sizes alone.
#include "cpu/plan_decoding.h"

#include <algorithm>

#include "graph/repeats.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kMaxGroupHeads = 128;
constexpr int64_t kMaxTileHeads = 4;
constexpr int64_t kMaxTileVectors = 8;  // Enough independent sums to hide a multiply-add's latency.
// Tasks to aim for. Each piece adds as much to the join as a few keys take, and the join runs on one thread.
constexpr int64_t kWantedPieces = 32;
constexpr int64_t kMinPieceKeys = 128;
constexpr int64_t kPieceKeysMultiple = 16;  // Whole vectors on every target.

// Runs of `heads` along a batch dimension that have the same keys and values.
struct HeadGroup {
  int dim = -1;
  int64_t heads = 1;
};

bool is_shared(const Builder& builder, Value matrices, const HeadGroup& group) {
  const Op* op = builder.graph().producer(matrices);
  if (op == nullptr || !op->is<op::View>()) return false;
  const Shape shape = builder.shape(matrices);
  const int member = static_cast<int>(shape.size());
  Coords at = dims_of(shape);
  at[group.dim] = Expr::counter(VarKind::Dim, group.dim, floor_div(shape[group.dim], group.heads)) * group.heads +
                  Expr::counter(VarKind::Dim, member, group.heads);
  return std::ranges::none_of(substitute(op->as<op::View>()->map, VarKind::Dim, at),
                              [&](const Expr& e) { return e.uses(VarKind::Dim, member); });
}

HeadGroup find_group(const Builder& builder, Value keys, Value values) {
  const Shape shape = builder.shape(keys);
  for (int dim = static_cast<int>(shape.size()) - 3; dim >= 0; --dim) {
    for (int64_t heads = std::min(kMaxGroupHeads, shape[dim].range().hi); heads > 1; --heads) {
      const HeadGroup group{dim, heads};
      if (mod(shape[dim], heads) == 0 && is_shared(builder, keys, group) && is_shared(builder, values, group))
        return group;
    }
  }
  return {};
}

op::Tile tile_for_heads(int64_t heads, DType dtype, const Target& target) {
  const int64_t rows = ceil_div(heads, ceil_div(heads, kMaxTileHeads)).value();
  // Each row also needs a register for its operand. With fewer than two to spare, LLVM spills a sum.
  int64_t vectors = std::min((target.vector_registers() - rows - 2) / rows, kMaxTileVectors);
  if (vectors > 4) vectors -= vectors % 4;  // Heads have a multiple of four vectors.
  return {static_cast<int>(rows), static_cast<int>(vectors * target.vector_bytes() / byte_size(dtype))};
}

// The partial attention has the batch [groups..., piece, query], and a group's heads as its queries.
class DecodingPlanner {
 public:
  DecodingPlanner(Builder& builder, const std::vector<Value>& operands)
      : builder_(builder),
        group_(find_group(builder, operands[1], operands[2])),
        keys_(builder.shape(operands[1]).end()[-2]),
        queries_(builder.shape(operands[0])),
        piece_dim_(static_cast<int>(queries_.size()) - 2),
        batch_(queries_.begin(), queries_.end() - 2) {
    queries_.pop_back();
    if (group_.dim >= 0) batch_[group_.dim] = floor_div(batch_[group_.dim], group_.heads);
    int64_t known = 1;
    for (const Expr& size : batch_) known *= size.is_constant() ? size.value() : 1;
    batch_.push_back(clamp(ceil_div(keys_, kMinPieceKeys), 1, ceil_div(kWantedPieces, known)));
    batch_.push_back(queries_.back());
  }

  std::vector<Value> plan(const Op& op, const std::vector<Value>& operands, const Target& target) {
    const op::Attention& whole = *op.as<op::Attention>();
    const size_t first_span = operands.size() - (whole.spans ? 2 : 0);
    std::vector<Value> parts;
    for (size_t k = 0; k < first_span; ++k)
      parts.push_back(k == 1 || k == 2 ? for_each_key(operands[k]) : for_each_head(operands[k]));
    const auto [first, end] = whole.spans ? cut(for_group(operands[first_span], op::Reduction::Min),
                                                for_group(operands.back(), op::Reduction::Max))
                                          : cut(number(0), number(keys_));
    parts.insert(parts.end(), {first, end});
    const op::Tile tile = tile_for_heads(group_.heads, arithmetic_type(builder_.dtype(operands[0])), target);
    const std::vector<Value> partial =
        builder_.attention(std::move(parts), {.spans = true, .partial = true, .tile = tile}, op.regions[0]);
    std::vector<Value> results = join(partial, whole.zero_if_masked);
    results.resize(op.results.size());
    for (Value& result : results) result = ungroup(result);
    return results;
  }

 private:
  const Expr& pieces() const { return batch_[piece_dim_]; }
  Shape batch_and(const Shape& inner) const {
    Shape shape = batch_;
    shape.insert(shape.end(), inner.begin(), inner.end());
    return shape;
  }

  // The op's own batch coordinates.
  Coords original(const Coords& at, const Expr& head) const {
    Coords map(at.begin(), at.begin() + piece_dim_);
    if (group_.dim >= 0) map[group_.dim] = map[group_.dim] * group_.heads + head;
    return map;
  }

  // From [batch..., query, rest...].
  Value for_each_head(Value value) {
    const Shape own = builder_.shape(value);
    Shape shape = batch_and({group_.heads});
    shape.insert(shape.end(), own.begin() + piece_dim_ + 1, own.end());
    const Coords at = dims_of(shape);
    Coords map = original(at, at[batch_.size()]);
    map.push_back(at[piece_dim_ + 1]);
    map.insert(map.end(), at.begin() + std::ssize(batch_) + 1, at.end());
    return builder_.view(value, shape, std::move(map));
  }

  Value for_each_key(Value value) {
    const Shape shape = batch_and({keys_, builder_.shape(value).back()});
    const Coords at = dims_of(shape);
    Coords map = original(at, 0);
    map.insert(map.end(), at.end() - 2, at.end());
    return builder_.view(value, shape, std::move(map));
  }

  // A bound that covers all heads of a group.
  Value for_group(Value bound, op::Reduction kind) {
    const int heads = static_cast<int>(batch_.size());
    const Value distinct = without_repeats(builder_, for_each_head(bound), heads, heads + 1);
    return builder_.reduce(kind, distinct, {heads});
  }

  Value number(const Expr& value) { return builder_.iota(batch_, value); }

  // Equal pieces of what the query sees, so that threads have equal work however full a cache is.
  std::pair<Value, Value> cut(Value first, Value end) {
    if (pieces() == 1) return {first, end};
    const auto apply = [&](Arith arith, Value a, Value b) { return builder_.apply(arith, {a, b}); };
    const Expr round = pieces() * kPieceKeysMultiple;
    const Value rounds =
        apply(Arith::TruncDiv, apply(Arith::Add, apply(Arith::Sub, end, first), number(round - 1)), number(round));
    const auto start_of = [&](const Expr& piece) {
      return apply(Arith::Min, apply(Arith::Add, first, apply(Arith::Mul, rounds, number(piece * kPieceKeysMultiple))),
                   end);
    };
    const Expr piece = dims_of(batch_)[piece_dim_];
    return {start_of(piece), start_of(piece + 1)};
  }

  // Rescales the pieces to their common largest score. Gives the mixed values, that score and the total, with no
  // piece dimension.
  std::vector<Value> join(const std::vector<Value>& partial, bool zero_if_masked) {
    const Shape shape = builder_.shape(partial[1]);
    const DType dtype = builder_.dtype(partial[1]);
    const auto for_each_piece = [&](Value value) {
      Coords map = dims_of(shape);
      map.erase(map.begin() + piece_dim_);
      return builder_.view(value, shape, std::move(map));
    };
    const auto replace = [&](Value value, const Scalar& special, int64_t replacement) {
      const Value found = builder_.apply(Arith::Eq, {value, builder_.constant(special, shape)});
      return builder_.apply(Arith::Select,
                            {found, builder_.constant(Scalar::of_int(dtype, replacement), shape), value});
    };
    const Value largest = builder_.reduce(op::Reduction::Max, partial[1], {piece_dim_});
    const Value shift = replace(for_each_piece(largest), Scalar::lowest(dtype), 0);
    const Value factors = builder_.apply(Arith::Exp, {builder_.apply(Arith::Sub, {partial[1], shift})});
    const Value sum =
        builder_.reduce(op::Reduction::Sum, builder_.apply(Arith::Mul, {factors, partial[2]}), {piece_dim_});
    Value total = for_each_piece(sum);
    if (zero_if_masked) {
      total = replace(total, Scalar::of_int(dtype, 0), 1);
    } else if (keys_.range().lo <= 0) {  // With no keys at all, the result is zero.
      total = builder_.apply(Arith::Add, {total, builder_.cast(builder_.iota(shape, max(1 - keys_, 0)), dtype)});
    }
    const Shape mixed = builder_.shape(partial[0]);
    const Value weights = builder_.view(builder_.apply(Arith::Div, {factors, total}), mixed, dims_of(shape));
    return {builder_.dot(partial[0], weights, {piece_dim_}), largest, sum};
  }

  // From [groups..., query, head, feature] to the op's own [batch..., feature, query]. Statistics have no features.
  Value ungroup(Value mixed) {
    Shape shape = queries_;
    const bool has_features = builder_.shape(mixed).size() > batch_.size();
    if (has_features) shape.insert(shape.end() - 1, builder_.shape(mixed).back());
    const Coords at = dims_of(shape);
    Coords map(at.begin(), at.begin() + piece_dim_);
    if (group_.dim >= 0) map[group_.dim] = floor_div(map[group_.dim], group_.heads);
    map.insert(map.end(), {at.back(), group_.dim >= 0 ? mod(at[group_.dim], group_.heads) : 0});
    if (has_features) map.push_back(at.end()[-2]);
    return builder_.view(mixed, shape, std::move(map));
  }

  Builder& builder_;
  HeadGroup group_;
  Expr keys_;
  Shape queries_;  // The op's own [batch..., query].
  int piece_dim_;
  Shape batch_;
};

}  // namespace

std::vector<Value> plan_decoding(Builder& builder, LayoutGuesser& layouts, const Op& op, std::vector<Value> operands,
                                 const Target& target) {
  // Values that are computed here may as well lie as the kernel reads them. A cache is never copied.
  const int rank = builder.graph().type(operands[2]).rank();
  const LayoutGuess values = layouts.guess(builder.graph(), operands[2]);
  if (!values.exact && values.stride(rank - 1) != 1 && !op.as<op::Attention>()->spans) {
    const Value packed = pack_dense(builder, without_repeats(builder, operands[2]), sequence(0, rank));
    operands[2] = builder.broadcast(packed, builder.shape(operands[2]));
  }
  return DecodingPlanner(builder, operands).plan(op, operands, target);
}

}  // namespace spotweld::cpu
