// Attention and its gradients. Tensors are [batch, head, position, feature].
#include <array>
#include <cmath>

#include "aten/formulas.h"
#include "aten/rules.h"
#include "aten/selection.h"
#include "aten/while_loop.h"

namespace spotweld::aten {
namespace {

// Queries and keys of one tile of the backward pass. A few heads' scores then stay in the cache.
constexpr int64_t kTileSide = 256;
constexpr int64_t kMaxUntiledScores = 2 * kTileSide * kTileSide;  // Of one head.

// Several of the query's heads may share one of the keys and values.
Tensor for_each_head(const Tensor& shared, const Tensor& query) {
  const Expr group = floor_div(query.size(1), shared.size(1));
  return shared.remap(1, query.size(1), [&](const Expr& head) { return floor_div(head, group); });
}

Tensor attention_scale(const Arguments& args) {
  if (args.has("scale")) return args.parameter("scale");
  const Tensor query = args.tensor("query");
  const DType dtype = arithmetic_type(query.dtype());
  const Tensor features = iota(args.builder(), {}, query.size(-1)).to(DType::F64);
  const std::optional<Scalar> known = features.constant();
  return known ? full(args.builder(), Scalar::of_float(dtype, 1 / std::sqrt(known->as_float())))
               : (1 / sqrt(features)).to(dtype);
}

// What the scores are made of, for all queries and keys or for a tile of them.
struct Scoring {
  Tensor query;
  Tensor key;
  Tensor scale;
  std::optional<Tensor> mask;
  std::optional<Tensor> visible;

  Tensor scores() const {
    Tensor scores = matmul(query, for_each_head(key, query).transpose(-1, -2)) * scale;
    if (visible) scores = where(*visible, scores, -kInfinity);
    return mask ? scores + mask->to(scores.dtype()) : scores;
  }
};

Scoring scoring_of(const Arguments& args) {
  if (args.real("dropout_p") != 0) fail(ErrorKind::Unsupported, "eager has no dropout in this kernel");
  Scoring scoring{args.tensor("query"), args.tensor("key"), attention_scale(args), std::nullopt, std::nullopt};
  require_float(scoring.query);
  if (args.flag("is_causal"))
    scoring.visible = positions(scoring.key, 2).transpose(2, 3) <= positions(scoring.query, 2);
  if (args.has("attn_mask")) require_float(scoring.mask.emplace(args.tensor("attn_mask")));
  return scoring;
}

Results attention(const Arguments& args) {
  // Dividing after the second product saves a pass over the scores, and rounds half types where eager does.
  const Tensor query = args.tensor("query");
  const MaskedWeights row = masked_weights(scoring_of(args).scores(), 3);
  const Tensor mixed = matmul(row.weights.to(query.dtype()), for_each_head(args.tensor("value"), query));
  return {mixed * (1 / row.total), row.shift + log(row.total)};
}

// What flex_attention does with the results of its score and mask functions.
Results attend_to_visible(const Arguments& args) {
  const Tensor values = args.tensor("value");
  require_float(values);
  const MaskedWeights row = masked_weights(where(args.tensor("visible"), args.tensor("scores"), -kInfinity), 3);
  const Tensor mixed = matmul(row.weights.to(values.dtype()), values);
  return {mixed * (1 / row.total), row.largest + log(row.total), row.largest};
}

using Gradients = std::array<Tensor, 3>;  // Of the query and the key, both still to be scaled, and of the value.

// The weights are found again from the scores and each row's logarithm of their total.
struct Backward {
  Scoring scoring;
  Tensor value;
  Tensor gradient;
  Tensor logsumexp;
  Tensor expected;  // For each query, its result times its gradient.

  Gradients gradients() const {
    const Tensor& query = scoring.query;
    const Tensor weights = exp(scoring.scores() - logsumexp);
    const Tensor surplus = matmul(gradient, for_each_head(value, query).transpose(-1, -2)) - expected;
    const Tensor scores = (weights * surplus).to(query.dtype());
    // The heads of a group are one longer run of queries.
    const auto over_queries = [&](const Tensor& left, const Tensor& right) {
      const Expr queries = floor_div(query.size(1), value.size(1)) * query.size(2);
      const auto grouped = [&](const Tensor& x) { return x.reshape({x.size(0), value.size(1), queries, x.size(3)}); };
      return matmul(grouped(left).transpose(-1, -2), grouped(right));
    };
    return {matmul(scores, for_each_head(scoring.key, query)), over_queries(scores, query),
            over_queries(weights.to(query.dtype()), gradient)};
  }
};

// All heads of one item of the batch, at some positions and for a mask at some keys. Indices past the end are clamped.
Selection tile_of(const Tensor& x, const Tensor& item, const Tensor& rows, const std::optional<Tensor>& keys = {}) {
  const Shape shape{1, x.size(1), rows.size(2), keys ? keys->size(3) : x.size(3)};
  const Coords dims = dims_of(shape);
  Selection tile{{{std::nullopt, dims[1], std::nullopt, dims[3]}}, {item.expand(shape), rows.expand(shape)}};
  if (keys) {
    tile.addressing.map[3] = std::nullopt;
    tile.indices.push_back(keys->expand(shape));
  }
  return tile;
}

// A loop over the tiles that are not hidden by `is_causal`, so that memory does not grow with the square of the length.
// Its state is the three gradients, the item, the first query and the first key.
Gradients gradients_in_tiles(const Backward& whole, bool is_causal) {
  const Scoring& scoring = whole.scoring;
  const Shape shape{scoring.query.size(0), scoring.query.size(1), scoring.query.size(2), scoring.key.size(2)};
  const Expr height = min(shape[2], kTileSide);
  const Expr width = min(shape[3], kTileSide);
  std::vector<Tensor> fixed = {scoring.query,   scoring.key,    whole.value,  whole.gradient,
                               whole.logsumexp, whole.expected, scoring.scale};
  if (scoring.mask) fixed.push_back(scoring.mask->expand(shape));
  const auto add_tile = [&](const std::vector<Tensor>& state, const std::vector<Tensor>& given) {
    const Tensor& item = state[3];
    const auto size = [&](const Expr& extent) { return size_like(item, extent); };
    const Tensor rows = state[4] + arange(item.builder(), height).along(2, 4);
    const Tensor keys = state[5] + arange(item.builder(), width).along(2, 4);
    const auto part = [&](size_t k, const Tensor& at) { return gather(given[k], tile_of(given[k], item, at)); };
    const Tensor across = keys.transpose(2, 3);
    Scoring own{part(0, rows), part(1, keys), given[6], std::nullopt, std::nullopt};
    if (given.size() > 7) own.mask = gather(given[7], tile_of(given[7], item, rows, across));
    const auto show_only = [&](const Tensor& shown) { own.visible = own.visible ? *own.visible & shown : shown; };
    if (is_causal) show_only(across <= rows);
    if (mod(shape[2], max(height, 1)) != 0) show_only(rows < size(shape[2]));
    if (mod(shape[3], max(width, 1)) != 0) show_only(across < size(shape[3]));
    const Gradients terms = Backward{own, part(2, keys), part(3, rows), part(4, rows), part(5, rows)}.gradients();

    std::vector<Tensor> next;
    for (size_t k = 0; k < terms.size(); ++k)
      next.push_back(scatter(state[k], tile_of(state[k], item, k == 0 ? rows : keys), terms[k], Arith::Add));
    const Tensor next_row = state[4] + size(height);
    const Tensor next_key = state[5] + size(width);
    const Tensor ends_row = next_key >= (is_causal ? minimum(size(shape[3]), next_row) : size(shape[3]));
    const Tensor ends_item = ends_row & (next_row >= size(shape[2]));
    next.insert(next.end(), {item + ends_item.to(DType::I64), where(ends_item, 0, where(ends_row, next_row, state[4])),
                             where(ends_row, 0, next_key)});
    return NextIteration{next[3] < size(shape[0]), next};
  };
  const Tensor start = full(whole.value.builder(), Scalar::of_int(DType::I64, 0));
  const auto zeros = [&](const Tensor& x) { return literal(whole.expected, 0).expand(x.shape()); };
  const std::vector<Tensor> last = repeat_while(
      size_like(start, min(min(shape[0], shape[2]), shape[3])) > 0,
      {zeros(scoring.query), zeros(scoring.key), zeros(whole.value), start, start, start}, fixed, add_tile);
  return {last[0], last[1], last[2]};
}

Results attention_backward(const Arguments& args) {
  const Tensor gradient = args.tensor("grad_out");
  const Backward whole{scoring_of(args), args.tensor("value"), gradient, args.tensor("logsumexp").unsqueeze(3),
                       sum(gradient.widened() * args.tensor("out").widened(), {3})};
  const bool is_long = (gradient.size(2) * whole.value.size(2)).range().hi > kMaxUntiledScores && !gradient.empty();
  const auto [query, key, value] = is_long ? gradients_in_tiles(whole, args.flag("is_causal")) : whole.gradients();
  return {query * whole.scoring.scale, key * whole.scoring.scale, value};
}

}  // namespace

void add_attention_rules(Rules& rules) {
  rules.add("spotweld.attend.default", attend_to_visible);
  rules.add("_scaled_dot_product_flash_attention_for_cpu", attention);
  rules.add("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward);
}

}  // namespace spotweld::aten
