// Attention runs with its lanes along the queries, so they are packed into panels. So is a mask or a bias that changes
// with both query and key, unless the kernel can compute it or read it in place. Keys and values are read where they
// lie.
#include <algorithm>
#include <cstdlib>

#include "cpu/amx.h"
#include "cpu/blocking.h"
#include "cpu/packing.h"
#include "cpu/plan_decoding.h"
#include "cpu/tile.h"
#include "graph/repeats.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kMinPanelQueries = 8;  // Fewer would fill too little of a vector.
// Decoding keeps partial results for each query, so it does not suit a size that may grow past this.
constexpr int64_t kMaxDecodedQueries = 32;
constexpr int64_t kMaxAmxQueries = 128;  // Of a panel. Their running softmax takes half of the vector registers.
constexpr int kMaxComputedSideOps = 64;
constexpr int64_t kMaxCachedSide = 1 << 20;  // Elements of one head's scores. Beyond, memory matters more than time.

bool has_few_queries(const Expr& queries) {
  return estimate(queries) < kMinPanelQueries && queries.range().hi <= kMaxDecodedQueries;
}

// Whether the kernel multiplies the operands as pairs of BF16, so that none may be widened.
bool attends_in_pairs(const Builder& builder, std::span<const Value> operands, const Target& target) {
  const Shape keys = builder.shape(operands[1]);
  const Expr features = builder.shape(operands[2]).back();
  return std::ranges::all_of(operands.first(3), [&](Value v) { return builder.dtype(v) == DType::BF16; }) &&
         keys.back().is_constant() && features.is_constant() &&
         choose_pairs(DType::BF16, ample_extent(keys.end()[-2]), features.value(), keys.back().value(), target) !=
             Pairs::None;
}

// Keys and values are copied for each panel, which takes longer than AMX's products unless the panel is wide.
// With dynamic shapes, each vector of its width is another copy of the code.
op::Tile tile_for_amx(const Expr& queries) {
  const int64_t blocks = ceil_div(ample_extent(queries), Amx::kSide).value();
  const int64_t panels = ceil_div(blocks, kMaxAmxQueries / Amx::kSide / (queries.is_constant() ? 1 : 2)).value();
  return {1, static_cast<int>(ceil_div(blocks, panels).value() * Amx::kSide)};
}

// Whether few enough ops compute a side from positions, from vectors along the queries or the keys, and by looking up
// tables with those. `coords` are in the scores' Dim variables, of which `key_dim` is the last.
bool needs_no_matrix(const Graph& graph, Value value, const Coords& coords, int key_dim, int& budget) {
  const auto changes_along = [&](int dim) {
    return std::ranges::any_of(coords, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); });
  };
  if (!changes_along(key_dim) || !changes_along(key_dim - 1)) return true;
  const Op* op = graph.producer(value);
  if (op == nullptr || --budget < 0) return false;
  if (const auto* view = op->as<op::View>())
    return needs_no_matrix(graph, op->operands[0], substitute(view->map, VarKind::Dim, coords), key_dim, budget);
  if (op->is<op::Iota>() || op->is<op::Constant>()) return true;
  if (!op->is<op::Elementwise>() && !op->is<op::Check>() && !op->is<op::Gather>()) return false;
  return std::ranges::all_of(std::span(op->operands).subspan(op->is<op::Gather>() ? 1 : 0),
                             [&](Value operand) { return needs_no_matrix(graph, operand, coords, key_dim, budget); });
}

// For a side that changes with both query and key. A copy has to cover the keys that spans skip, and pays only if
// several heads read it.
bool is_worth_packing(Builder& builder, Value side, const LayoutGuess& guess, bool has_spans) {
  const Shape shape = builder.shape(side);
  const int key_dim = static_cast<int>(shape.size()) - 1;
  const bool is_repeated = builder.shape(without_repeats(builder, side)) != shape;
  if (guess.exact && guess.stride(key_dim) == 1 && (has_spans || !is_repeated)) return false;
  // A table of relative positions.
  const auto is_unit = [&](int dim) { return std::abs(guess.stride(dim).value_or(0)) == 1; };
  const Op* producer = builder.graph().producer(side);
  if (producer != nullptr && producer->is<op::View>() && is_unit(key_dim) && is_unit(key_dim - 1)) return false;
  int budget = kMaxComputedSideOps;
  return (is_repeated && !has_spans && estimate(shape[key_dim] * shape[key_dim - 1]) <= kMaxCachedSide) ||
         !needs_no_matrix(builder.graph(), side, dims_of(shape), key_dim, budget);
}

}  // namespace

std::vector<Value> plan_attention(Builder& builder, LayoutGuesser& layouts, const Op& op, std::vector<Value> operands,
                                  const Target& target) {
  if (has_few_queries(builder.shape(operands[0]).end()[-2]) && builder.shape(operands[0]).back().is_constant() &&
      builder.shape(operands[2]).back().is_constant()) {
    return plan_decoding(builder, layouts, op, std::move(operands), target);
  }
  const Shape keys = builder.shape(operands[1]);
  const int rank = static_cast<int>(keys.size());
  op::Attention attention = *op.as<op::Attention>();
  const Expr queries = builder.shape(operands[0])[rank - 2];
  const bool in_pairs = attends_in_pairs(builder, operands, target);
  const op::Tile tile = in_pairs && target.amx ? tile_for_amx(queries)
                                               : choose_tile(ample_extent(keys[rank - 2]), ample_extent(queries),
                                                             arithmetic_type(builder.dtype(operands[0])), 0, target)
                                                     .tile;
  attention.tile = tile;
  const auto as_read = [&](Value operand) { return in_pairs ? operand : widen(builder, operand); };
  for (size_t k = 0; k < operands.size() - (attention.spans ? 2 : 0); ++k) {
    const Shape shape = builder.shape(operands[k]);
    const LayoutGuess guess = layouts.guess(builder.graph(), operands[k]);
    const Op* producer = builder.graph().producer(operands[k]);
    const bool generated = producer != nullptr && producer->operands.empty();
    const bool side_of_both = k > 2 && !generated && guess.stride(rank - 1) != 0 && guess.stride(rank - 2) != 0;
    // Widening beforehand would read all the keys, so with spans the kernel widens those that it reads.
    const bool widens =
        is_half(builder.dtype(operands[k])) && !((attention.spans || in_pairs) && guess.stride(rank - 1) == 1);
    if (k == 0 || (side_of_both && is_worth_packing(builder, operands[k], guess, attention.spans))) {
      const Value distinct = without_repeats(builder, operands[k]);
      const Value columns = swap_last(builder, k == 0 ? as_read(distinct) : distinct);
      operands[k] = builder.broadcast(swap_last(builder, pack_panels(builder, columns, rank - 2, tile.lanes)), shape);
    } else if (k <= 2 && (!guess.is_regular(rank) || widens)) {
      const Value distinct = as_read(without_repeats(builder, operands[k]));
      operands[k] = builder.broadcast(pack_dense(builder, distinct, sequence(0, rank)), shape);
    }
  }
  std::vector<Value> results = builder.attention(std::move(operands), attention, op.regions[0]);
  const Shape shape = builder.shape(results[0]);
  if (rank < 3 || shape[0] == 1 || shape.back().is_constant()) return results;
  // The next matmul runs along all the batch's queries. They lie in one line, so that it need not divide by a size.
  std::vector<int> order = sequence(1, rank);
  order.insert(order.end() - 1, 0);
  results[0] = pack_dense(builder, results[0], order);
  return results;
}

}  // namespace spotweld::cpu
