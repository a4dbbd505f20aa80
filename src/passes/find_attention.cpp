// Attention is recognised by its arithmetic, so the library's operator and the same steps written by hand become one
// op. Matching follows single elements through views, which makes it blind to reshapes and broadcasts.
#include <algorithm>
#include <map>
#include <set>

#include "graph/rewrite.h"
#include "passes/key_spans.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

// With fewer queries than this and fewer keys than that, the scores are too few to be worth a schedule of their own.
constexpr int64_t kMinQueries = 8;
constexpr int64_t kMinKeys = 64;
constexpr int kMaxScoreOps = 32;
constexpr int kMaxMaskOperands = 24;  // Enough for a causal mask with a window and padding.

std::vector<Value> renamed_operands(const Op& op, const std::vector<Value>& renamed) {
  std::vector<Value> operands = op.operands;
  for (Value& operand : operands) operand = renamed[operand.id];
  return operands;
}

class Match {
 public:
  explicit Match(const Graph& graph) : graph_(graph), region_builder_(region_) {}

  // `last` is the second product, or the multiplication that normalises it.
  bool find(const Op& last) {
    const Shape& shape = graph_.type(last.results[0]).shape;
    if (shape.size() < 2) return false;
    inside_.insert(&last);
    const Coords out = dims_of(shape);
    const Site result{last.results[0], out};
    const Site product = last.is<op::Matmul>() ? result : operand(result, 0);
    const Op* second = graph_.producer(product.value);
    if (second == nullptr || !second->is<op::Matmul>() || product.coords != out) return false;
    inside_.insert(second);
    values_ = second->operands[1];
    scores_shape_ = graph_.type(second->operands[0]).shape;
    dims_ = dims_of(scores_shape_);
    if (scores_shape_.back() == 1 || shape.back() == 1) return false;
    Site weights = resolve(second->operands[0], dims_);
    std::optional<Site> scale;
    if (second != &last) {
      scale = operand(result, 1);
      if (uses_key(scale->coords)) return false;
      if (is(weights, Arith::Cast)) weights = operand(weights, 0);  // Eager's own kernel rounds here, unseen.
    } else {
      // Rounding the weights to a half type needs them all first, and so would cost a cache's whole capacity.
      if (is(weights, Arith::Cast) && is_half(graph_.type(values_).dtype) && is_cache(graph_, values_, scores_shape_))
        weights = operand(weights, 0);
      if (!is(weights, Arith::Mul)) return false;
      scale = operand(weights, 1);
      weights = operand(weights, 0);
    }
    if (!scale || !softmax(weights, *scale) || (second != &last && !zero_if_masked_)) return false;
    const Expr& depth = graph_.type(graph_.producer(first_.value().value)->operands[0]).shape.back();
    return query_count() >= kMinQueries ||
           (scores_shape_.back().range().hi >= kMinKeys && depth.is_constant() && shape.back().is_constant());
  }

  // Whether all that depends on the first product is used only on the way to `last`. A library's softmax may also give
  // away its largest score and its total, as for a log-sum-exp.
  bool is_private(const Op& last, const std::vector<int>& uses) {
    std::map<Value, int> seen = {{first_.value().value, 0}};
    std::set<Value> for_each_key = {first_.value().value};
    for (const Op* op : inside_) {  // In the graph's order.
      bool depends = false;
      bool has_keys = false;
      for (const Value value : op->operands) {
        if (const auto entry = seen.find(value); entry != seen.end()) depends = ++entry->second > 0;
        has_keys |= for_each_key.contains(value);
      }
      if (depends && op != &last) seen.emplace(op->results[0], 0);
      if (has_keys && !op->is<op::Reduce>()) for_each_key.insert(op->results[0]);
    }
    for (const auto& [value, count] : seen) {
      if (count == uses[value.id]) continue;
      if (for_each_key.contains(value) || !can_give_statistics()) return false;
      gives_statistics_ = true;
    }
    return true;
  }

  // Also renames the statistics, and what is computed from them on the way to the result.
  Value build(Builder& builder, std::vector<Value>& renamed) {
    const Site& first = first_.value();
    const Op& product = *graph_.producer(first.value);
    const auto factor = [&](int side) {
      Shape shape = scores_shape_;
      shape.end()[-2] = scores_shape_.end()[side - 2];
      shape.back() = graph_.type(product.operands[0]).shape.back();
      const Coords dims = dims_of(shape);
      Coords map(first.coords.begin(), first.coords.end() - 2);
      map.insert(map.end(), {dims.end()[side - 2], dims.end()[-1 - side]});
      const Site site = site_at(graph_, product.operands[side], std::move(map));
      // Queries of a half type tell the kernel that it may round the weights to that type, as eager has.
      return std::pair(shape, side == 0 && !is_half(graph_.type(values_).dtype) ? site : before_widening(site));
    };
    const auto [query_shape, queries] = factor(0);
    const auto [key_shape, keys] = factor(1);
    const Shape& value_shape = graph_.type(values_).shape;
    const Site values = before_widening(site_at(graph_, values_, dims_of(value_shape)));
    const auto view = [&](const Site& site, const Shape& shape) {
      return builder.view(renamed[site.value.id], shape, site.coords);
    };
    std::vector<Value> operands = {view(queries, query_shape), view(keys, key_shape), view(values, value_shape)};
    for (const Site& side : sides_) operands.push_back(view(side, scores_shape_));
    const auto has_product = [&](const Site& site) {
      budget_ = 4 * kMaxScoreOps;
      return leads_to_product(site);
    };
    const std::vector<Value> spans = find_key_spans(
        graph_, {scores_shape_, score_, has_product, keys.value, values.value, zero_if_masked_}, builder, renamed);
    operands.insert(operands.end(), spans.begin(), spans.end());
    const op::Attention attention{
        .zero_if_masked = zero_if_masked_, .spans = !spans.empty(), .statistics = gives_statistics_};
    const std::vector<Value> results = builder.attention(std::move(operands), attention, std::move(region_));
    if (gives_statistics_) rename_statistics(builder, results[1], results[2], renamed);
    const Value transposed = results[0];
    Shape shape = builder.shape(transposed);
    std::swap(shape.end()[-2], shape.back());
    Coords map = dims_of(shape);
    std::swap(map.end()[-2], map.back());
    return builder.view(transposed, shape, std::move(map));
  }

 private:
  int rank() const { return static_cast<int>(dims_.size()); }
  int64_t query_count() const { return estimate(scores_shape_.end()[-2]); }

  bool can_give_statistics() const {
    const Coords queries(dims_.begin(), dims_.end() - 1);
    const Shape shape(scores_shape_.begin(), scores_shape_.end() - 1);
    return zero_if_masked_ && std::ranges::all_of(statistics_, [&](const Site& site) {
             return site.coords == queries && graph_.type(site.value).shape == shape;
           });
  }

  void rename_statistics(Builder& builder, Value largest, Value total, std::vector<Value>& renamed) const {
    // The kernel's maximum passes over a NaN, which shows in the total. So does an infinite score.
    const Value infinity = builder.constant(Scalar::highest(builder.dtype(largest)), builder.shape(largest));
    const Value is_right = builder.apply(
        Arith::Or, {builder.apply(Arith::Eq, {total, total}), builder.apply(Arith::Eq, {largest, infinity})});
    renamed[statistics_[0].value.id] = builder.apply(Arith::Select, {is_right, largest, total});
    renamed[statistics_[1].value.id] = total;
    std::set<Value> changed = {statistics_[0].value, statistics_[1].value};
    for (const Op* op : inside_) {
      if (op->is<op::Reduce>() || std::ranges::none_of(op->operands, [&](Value v) { return changed.contains(v); }))
        continue;
      changed.insert(op->results[0]);
      renamed[op->results[0].id] = copy_op(builder, graph_, *op, renamed_operands(*op, renamed))[0];
    }
  }

  // The kernel widens half types as it reads them, so a cache needs no wide copy.
  Site before_widening(const Site& site) const {
    if (!is(site, Arith::Cast)) return site;
    const Site source = operand_of(graph_, site, 0);
    return arithmetic_type(graph_.type(source.value).dtype) == graph_.type(site.value).dtype ? source : site;
  }

  Site resolve(Value value, Coords coords) {
    for (const Op* op = graph_.producer(value); op != nullptr && op->is<op::View>(); op = graph_.producer(value)) {
      inside_.insert(op);
      coords = substitute(op->as<op::View>()->map, VarKind::Dim, coords);
      value = op->operands[0];
    }
    return {value, std::move(coords)};
  }
  Site operand(const Site& site, size_t k) {
    const Op* op = graph_.producer(site.value);
    inside_.insert(op);
    return resolve(op->operands[k], site.coords);
  }
  template <class Kind>
  const Kind* kind(const Site& site) const {
    return kind_of<Kind>(graph_, site);
  }
  bool is(const Site& site, Arith arith) const { return applies(graph_, site, arith); }
  bool is(const Site& site, double value) const {
    const auto* constant = kind<op::Constant>(site);
    return constant != nullptr && constant->value.as_float() == value;
  }

  // Looks through select(x == special, replacement, x), and says whether it did.
  bool unguard(Site& site, double special, double replacement) {
    if (!is(site, Arith::Select) || !is(operand(site, 0), Arith::Eq) || !is(operand(site, 1), replacement))
      return false;
    const Site test = operand(site, 0);
    if (operand(test, 0) != operand(site, 2) || !is(operand(test, 1), special)) return false;
    site = operand(site, 2);
    return true;
  }

  // Whether `site` reduces `element` over all the keys.
  bool reduces(const Site& site, op::Reduction reduction, const Site& element) {
    const auto* reduce = kind<op::Reduce>(site);
    if (reduce == nullptr || reduce->kind != reduction || reduce->axes.size() != 1) return false;
    const Op* op = graph_.producer(site.value);
    inside_.insert(op);
    Coords coords = site.coords;
    if (graph_.type(op->operands[0]).shape[reduce->axes[0]] != scores_shape_.back() || uses_key(coords)) return false;
    coords.insert(coords.begin() + reduce->axes[0], dims_.back());
    return resolve(op->operands[0], std::move(coords)) == element;
  }
  bool uses_key(std::span<const Expr> coords) const {
    return std::ranges::any_of(coords, [&](const Expr& e) { return e.uses(VarKind::Dim, rank() - 1); });
  }

  // weights = exp(score - max(score)), and scale = 1 / sum(weights).
  bool softmax(const Site& weights, const Site& scale) {
    if (!is(weights, Arith::Exp) || !is(scale, Arith::Div) || !is(operand(scale, 0), 1.0)) return false;
    const Site shifted = operand(weights, 0);
    if (!is(shifted, Arith::Sub)) return false;
    const Site score = operand(shifted, 0);
    Site largest = operand(shifted, 1);
    Site total = operand(scale, 1);
    zero_if_masked_ = unguard(total, 0, 1);
    if (unguard(largest, Scalar::lowest(DType::F64).as_float(), 0) != zero_if_masked_ ||
        !reduces(largest, op::Reduction::Max, score) || !reduces(total, op::Reduction::Sum, weights)) {
      return false;
    }
    statistics_ = {largest, total};
    const DType dtype = graph_.type(score.value).dtype;
    product_ = region_.add_input("product", {dtype});
    if (!leads_to_product(score) || dtype != arithmetic_type(graph_.type(values_).dtype)) return false;
    score_ = score;
    region_.set_outputs({copy(score)});
    return graph_.type(first_.value().value).dtype == dtype && region_.ops().size() <= kMaxScoreOps + kMaxMaskOperands;
  }

  bool is_elementwise(const Site& site) const {
    return kind<op::Elementwise>(site) != nullptr && !is(site, Arith::Frexp);
  }

  bool leads_to_product(const Site& site) {
    if (kind<op::Matmul>(site) != nullptr && !first_) {
      const std::span batch = std::span(site.coords).first(site.coords.size() - 2);
      const bool fits = std::equal(dims_.end() - 2, dims_.end(), site.coords.end() - 2) && !uses_key(batch) &&
                        std::ranges::none_of(batch, [&](const Expr& e) { return e.uses(VarKind::Dim, rank() - 2); }) &&
                        graph_.type(graph_.producer(site.value)->operands[0]).shape.back() != 1;
      if (fits) first_ = site;
    }
    if (site == first_) return true;
    return is_elementwise(site) && any_operand(site, [&](const Site& next) { return leads_to_product(next); });
  }

  // Whether it is computed from positions alone, as a causal mask is.
  bool is_generated(const Site& site) {
    if (kind<op::Iota>(site) != nullptr || kind<op::Constant>(site) != nullptr) return true;
    return is_elementwise(site) && budget_ > 0 &&
           !any_operand(site, [&](const Site& next) { return !is_generated(next); }) && budget_ > 0;
  }

  // Whether it would take as much memory as the scores of one head.
  bool is_matrix(const Site& site) const {
    return changes_along(graph_, site, rank() - 1) &&
           (changes_along(graph_, site, rank() - 2) || scores_shape_.end()[-2] == 1);
  }

  // Whether a few operations compute it from vectors along the queries or the keys, as with a cache's mask.
  bool is_made_of_vectors(const Site& site) {
    if (!is_matrix(site) || kind<op::Iota>(site) != nullptr) return true;
    if (!is_elementwise(site)) return scores_shape_.end()[-2] == 1;
    return info(kind<op::Elementwise>(site)->arith).cost <= info(Arith::Max).cost &&
           !any_operand(site, [&](const Site& next) { return !is_made_of_vectors(next); }) && budget_ > 0;
  }

  bool belongs_in_region(const Site& site) {
    if (!is_elementwise(site) || copied_.size() > kMaxScoreOps) return false;
    budget_ = 4 * kMaxScoreOps;
    if (leads_to_product(site) || is_generated(site)) return true;
    budget_ = kMaxMaskOperands;
    return is_matrix(site) && is_made_of_vectors(site);
  }

  // The search stops, with a no, when its budget is spent.
  template <class Test>
  bool any_operand(const Site& site, const Test& test) {
    for (const Value value : graph_.producer(site.value)->operands) {
      if (--budget_ > 0 && test(resolve(value, site.coords))) return true;
    }
    return false;
  }

  // The site's value in the region.
  Value copy(const Site& site) {
    if (site == first_) return product_;
    if (const auto* constant = kind<op::Constant>(site)) return region_builder_.constant(constant->value);
    const auto known = std::ranges::find(copied_, site, &std::pair<Site, Value>::first);
    if (known != copied_.end()) return known->second;
    const DType dtype = graph_.type(site.value).dtype;
    Value value;
    if (belongs_in_region(site)) {
      const Op& op = *graph_.producer(site.value);
      std::vector<Value> operands;
      for (size_t k = 0; k < op.operands.size(); ++k) operands.push_back(copy(operand(site, k)));
      value = region_.add_op(op.kind, std::move(operands), {{dtype}}, op.location).results[0];
    } else {
      sides_.push_back(site);
      value = region_.add_input("side", {dtype});
    }
    return copied_.emplace_back(site, value).second;
  }

  const Graph& graph_;
  std::set<const Op*> inside_;
  Shape scores_shape_;
  Coords dims_;
  Value values_;
  std::optional<Site> first_;  // The product of queries and keys.
  Site score_;
  std::vector<Site> statistics_;  // The largest score and the total.
  bool gives_statistics_ = false;
  bool zero_if_masked_ = false;
  int budget_ = 4 * kMaxScoreOps;

  Graph region_;
  Builder region_builder_;
  Value product_;
  std::vector<Site> sides_;
  std::vector<std::pair<Site, Value>> copied_;
};

}  // namespace

Graph find_attention(const Graph& graph) {
  std::vector<int> uses(graph.value_count());
  for (const Op& op : graph.ops()) {
    for (const Value value : op.operands) ++uses[value.id];
  }
  for (const Value value : graph.outputs()) ++uses[value.id];
  std::vector<Value> renamed(graph.value_count());
  for (size_t k = 0; k < graph.inputs().size(); ++k) renamed[graph.inputs()[k].value.id] = {static_cast<int>(k)};
  return rewrite(graph, [&](Builder& builder, const Op& op, const std::vector<Value>& /*operands*/) {
    Match match(graph);
    const bool found = (op.is<op::Matmul>() || op.kind == op::Kind(op::Elementwise{Arith::Mul})) && match.find(op) &&
                       match.is_private(op, uses);
    std::vector<Value> results =
        found ? std::vector{match.build(builder, renamed)} : copy_op(builder, graph, op, renamed_operands(op, renamed));
    for (size_t k = 0; k < results.size(); ++k) renamed[op.results[k].id] = results[k];
    return std::optional(std::move(results));
  });
}

}  // namespace spotweld
