// A mask is taken apart into conditions that a visible key meets. One that compares the key's position with something
// is solved for the position. Any other is searched for its first and last key, once for all layers that share it.
#include "passes/key_spans.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace spotweld {
namespace {

// A key that a mask puts this far below another has no weight. It is about the lowest float16, which masks are made of.
constexpr double kHidingGap = 6e4;
// Keys that the graph does not update count as a cache if they are so many, in all and for each query.
constexpr int64_t kMinReadOnlyCache = 128;
constexpr int64_t kMinKeysPerQuery = 8;
constexpr int64_t kMaxPosition = int64_t{1} << 48;  // Data is clamped to this, so that sums of it cannot overflow.
constexpr int kMaxMaskSites = 64;                   // The most that taking a mask apart may visit.

// A Bool that equals `holds` for every visible key.
struct Condition {
  Site site;
  bool holds = true;
};

// What lies between the product and the softmax.
struct Mask {
  std::vector<Condition> conditions;
  bool is_infinite = true;  // Where a condition fails, the score is minus infinity, and not just low.
  bool has_bias = false;    // Something else is added, which may hide keys too.
  bool has_more = false;    // So may something that could not be told apart from the product.
};

// An integer: `index`, plus or minus values that are the same for all keys.
struct Linear {
  Expr index;
  std::vector<std::pair<Site, bool>> data = {};  // True for those that are subtracted.
};

Linear operator-(Linear a) {
  a.index = -a.index;
  for (auto& [site, subtracted] : a.data) subtracted = !subtracted;
  return a;
}

Linear operator+(Linear a, const Linear& b) {
  a.index = a.index + b.index;
  a.data.insert(a.data.end(), b.data.begin(), b.data.end());
  return a;
}

// The first key and the end of the keys: the tightest of some formulas, and of some tensors.
struct Bounds {
  Expr first;
  Expr end;
  std::vector<Value> firsts = {};
  std::vector<Value> ends = {};
};

// Its values have the rank of the scores, and a size of 1 wherever they do not change.
class SpanFinder {
 public:
  SpanFinder(const Graph& graph, const Scores& scores, Builder& builder, const std::vector<Value>& renamed)
      : graph_(graph),
        scores_(scores),
        builder_(builder),
        renamed_(renamed),
        key_dim_(static_cast<int>(scores.shape.size()) - 1),
        keys_(scores.shape.back()) {}

  std::vector<Value> run() {
    if (has_own_mask()) {
      add_select(scores_.score, 1);
    } else if (keys_.range().lo > 0 && is_cache(graph_, scores_.keys, scores_.shape) &&
               is_cache(graph_, scores_.values, scores_.shape)) {
      take_score_apart(scores_.score);
    }
    if (mask_.conditions.empty() && !mask_.has_bias) return {};
    Bounds bounds{0, keys_};
    std::vector<Condition> unsolved;
    for (const Condition& condition : mask_.conditions) {
      if (!solve(condition, bounds)) unsolved.push_back(condition);
    }
    if (scores_.zero_if_masked && mask_.is_infinite && !mask_.conditions.empty()) {
      for (const auto& [site, holds] : unsolved) {
        if (changes_along(graph_, site, key_dim_)) search(holds ? view(site) : apply(Arith::Not, {view(site)}), bounds);
      }
      return finish(bounds, 1);
    }
    if (mask_.has_more) return {};
    // Now a query that sees no key mixes all of them, so it must be certain whether it sees any.
    if (unsolved.empty() && !mask_.has_bias) return finish(bounds, keys_);
    bounds = {0, keys_};
    search(has_weight(bias_of(scores_.score)), bounds);
    return finish(bounds, 1);
  }

 private:
  Site operand(const Site& site, size_t position) const { return operand_of(graph_, site, position); }
  bool is(const Site& site, Arith arith) const { return applies(graph_, site, arith); }
  std::optional<double> number(const Site& site) const {
    const auto* constant = kind_of<op::Constant>(graph_, site);
    return constant != nullptr ? std::optional(constant->value.as_float()) : std::nullopt;
  }

  // Whether the last step is the mask of `is_causal` or of flex_attention.
  bool has_own_mask() const {
    const Site& score = scores_.score;
    return scores_.zero_if_masked && kept_operand(score) == size_t{1} && std::isinf(fill_of(score, 2).value());
  }

  // The constant with which a Select's operand hides keys.
  std::optional<double> fill_of(const Site& select, size_t position) const {
    const std::optional<double> fill = number(operand(select, position));
    return fill && *fill <= -kHidingGap ? fill : std::nullopt;
  }

  // For a Select that hides keys, the position of its other operand.
  std::optional<size_t> kept_operand(const Site& site) const {
    if (!is(site, Arith::Select) || scores_.has_product(operand(site, 0))) return std::nullopt;
    if (fill_of(site, 2)) return 1;
    return fill_of(site, 1) ? std::optional<size_t>(2) : std::nullopt;
  }

  // For a score plus something else, the position of the score.
  std::optional<size_t> score_operand(const Site& site) const {
    if (!is(site, Arith::Add)) return std::nullopt;
    const bool first = scores_.has_product(operand(site, 0));
    return first != scores_.has_product(operand(site, 1)) ? std::optional<size_t>(first ? 0 : 1) : std::nullopt;
  }

  bool converts_float(const Site& site) const {
    return is(site, Arith::Cast) && is_float(graph_.type(operand(site, 0).value).dtype);
  }

  void add_select(const Site& select, size_t kept) {
    mask_.is_infinite &= std::isinf(fill_of(select, 3 - kept).value());
    add_condition({operand(select, 0), kept == 1});
  }

  void take_score_apart(const Site& site) {
    if (converts_float(site)) {
      take_score_apart(operand(site, 0));
    } else if (const std::optional<size_t> kept = kept_operand(site)) {
      add_select(site, *kept);
      take_score_apart(operand(site, *kept));
    } else if (const std::optional<size_t> score = score_operand(site)) {
      take_addend_apart(operand(site, 1 - *score));
      take_score_apart(operand(site, *score));
    } else {
      mask_.has_more = !is_plain_product(site);
    }
  }

  // Whether nothing but the product makes it differ from key to key.
  bool is_plain_product(const Site& site) {
    if (!scores_.has_product(site)) return !changes_along(graph_, site, key_dim_);
    if (kind_of<op::Elementwise>(graph_, site) == nullptr) return true;
    for (size_t k = 0; k < graph_.producer(site.value)->operands.size(); ++k) {
      if (--visits_left_ <= 0 || !is_plain_product(operand(site, k))) return false;
    }
    return true;
  }

  void take_addend_apart(const Site& site) {
    if (number(site) == 0) return;
    const bool may_visit = --visits_left_ > 0;
    if (may_visit && converts_float(site)) {
      take_addend_apart(operand(site, 0));
    } else if (may_visit && is(site, Arith::Add)) {
      for (const size_t position : {0, 1}) take_addend_apart(operand(site, position));
    } else if (const std::optional<size_t> kept = may_visit ? kept_operand(site) : std::nullopt) {
      add_select(site, *kept);
      take_addend_apart(operand(site, *kept));
    } else {
      mask_.has_bias = true;
    }
  }

  void add_condition(const Condition& condition) {
    const auto& [site, holds] = condition;
    if (number(site) == (holds ? 1 : 0)) return;
    const bool may_visit = --visits_left_ > 0;
    if (may_visit && is(site, Arith::Not)) {
      add_condition({operand(site, 0), !holds});
    } else if (may_visit && is(site, holds ? Arith::And : Arith::Or)) {
      for (const size_t position : {0, 1}) add_condition({operand(site, position), holds});
    } else {
      mask_.conditions.push_back(condition);
    }
  }

  std::optional<Linear> linear(const Site& site) {
    const DType dtype = graph_.type(site.value).dtype;
    if ((dtype != DType::I64 && dtype != DType::I32) || --visits_left_ <= 0) return std::nullopt;
    if (const auto* iota = kind_of<op::Iota>(graph_, site))
      return Linear{substitute(iota->value, VarKind::Dim, site.coords)};
    if (const auto* constant = kind_of<op::Constant>(graph_, site))
      return Linear{std::clamp(constant->value.as_int(), -kMaxPosition, kMaxPosition)};
    if (!changes_along(graph_, site, key_dim_)) return Linear{0, {{site, false}}};
    if (is(site, Arith::Cast)) {
      const std::optional<Linear> source = linear(operand(site, 0));
      return source && source->data.empty() && source->index.range().within(INT32_MIN, INT32_MAX) ? source
                                                                                                  : std::nullopt;
    }
    // 32 bits might wrap, where the formula does not.
    if (dtype != DType::I64 || (!is(site, Arith::Add) && !is(site, Arith::Sub))) return std::nullopt;
    const std::optional<Linear> a = linear(operand(site, 0));
    const std::optional<Linear> b = linear(operand(site, 1));
    if (!a || !b) return std::nullopt;
    return *a + (is(site, Arith::Add) ? *b : -*b);
  }

  // For a comparison of integers, what is not negative where the condition is met.
  std::optional<Linear> margin_of(const Condition& condition) {
    const Site& site = condition.site;
    if (!is(site, Arith::Le) && !is(site, Arith::Lt)) return std::nullopt;
    const std::optional<Linear> low = linear(operand(site, 0));
    const std::optional<Linear> high = linear(operand(site, 1));
    if (!low || !high) return std::nullopt;
    const Linear margin = *high + -*low + Linear{is(site, Arith::Lt) ? -1 : 0};
    return condition.holds ? margin : -margin + Linear{-1};
  }

  // Tightens the bounds, if the condition says no more than that the key lies before or after some position.
  bool solve(const Condition& condition, Bounds& bounds) {
    const std::optional<Linear> margin = margin_of(condition);
    const int64_t slope = margin ? coefficient(margin->index, VarKind::Dim, key_dim_).value_or(0) : 0;
    if (!margin || std::abs(slope) != 1) return false;
    const Linear rest = *margin + Linear{-slope * dims_of(scores_.shape).back()};
    const Linear bound = slope > 0 ? -rest : rest + Linear{1};
    if (!bound.data.empty()) {
      (slope > 0 ? bounds.firsts : bounds.ends).push_back(value_of(bound));
    } else if (slope > 0) {
      bounds.first = max(bounds.first, bound.index);
    } else {
      bounds.end = min(bounds.end, bound.index);
    }
    return true;
  }

  // Tightens the bounds to the first and the last key for which a Bool is true.
  void search(Value visible, Bounds& bounds) {
    const Expr key = dims_of(scores_.shape).back();
    const DType narrow = keys_.range().hi <= INT32_MAX ? DType::I32 : DType::I64;
    const auto extreme = [&](op::Reduction kind, const Expr& own, const Expr& otherwise) {
      const Value positions =
          apply(Arith::Select, {visible, builder_.cast(iota(own), narrow), builder_.cast(iota(otherwise), narrow)});
      return builder_.cast(over_keys(kind, positions), DType::I64);
    };
    bounds.firsts.push_back(extreme(op::Reduction::Min, key, keys_));
    bounds.ends.push_back(extreme(op::Reduction::Max, key + 1, 0));
  }

  // The score, were the product zero.
  Value bias_of(const Site& site) {
    const DType dtype = graph_.type(scores_.score.value).dtype;
    const auto widened = [&](size_t position) { return builder_.cast(view(operand(site, position)), dtype); };
    if (converts_float(site)) return bias_of(operand(site, 0));
    if (const std::optional<size_t> kept = kept_operand(site)) {
      std::vector<Value> operands = {view(operand(site, 0)), bias_of(operand(site, *kept)), widened(3 - *kept)};
      if (*kept == 2) std::swap(operands[1], operands[2]);
      return apply(Arith::Select, std::move(operands));
    }
    const std::optional<size_t> score = score_operand(site);
    if (score) return apply(Arith::Add, {bias_of(operand(site, *score)), widened(1 - *score)});
    return real(0);
  }

  // A NaN counts as having weight.
  Value has_weight(Value bias) {
    const Value least = apply(Arith::Sub, {over_keys(op::Reduction::Max, bias), real(kHidingGap)});
    Value hidden = apply(Arith::Lt, {bias, least});
    if (scores_.zero_if_masked) hidden = apply(Arith::Or, {hidden, apply(Arith::Eq, {bias, real(-HUGE_VAL)})});
    return apply(Arith::Not, {hidden});
  }

  // A query that sees no key gets the first `otherwise` keys. It takes one to pass on a NaN in the query itself.
  std::vector<Value> finish(const Bounds& bounds, const Expr& otherwise) {
    Value first = iota(bounds.first);
    Value end = iota(bounds.end);
    if (!bounds.firsts.empty() || !bounds.ends.empty() || !always_at_most(min(bounds.first + 1, keys_), bounds.end) ||
        bounds.first != 0) {
      for (const Value other : bounds.firsts) first = apply(Arith::Max, {first, other});
      for (const Value other : bounds.ends) end = apply(Arith::Min, {end, other});
      const Value sees_any = apply(Arith::Lt, {first, end});
      first = apply(Arith::Select, {sees_any, first, iota(0)});
      end = apply(Arith::Select, {sees_any, end, iota(min(otherwise, keys_))});
    }
    Shape each_query = scores_.shape;
    each_query.back() = 1;
    const auto spread = [&](Value bound) {
      return builder_.reshape(builder_.broadcast(bound, each_query), {each_query.begin(), each_query.end() - 1});
    };
    return {spread(first), spread(end)};
  }

  Shape shape_for(std::span<const Expr> coords) const {
    Shape shape = scores_.shape;
    for (int dim = 0; dim <= key_dim_; ++dim) {
      if (std::ranges::none_of(coords, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); })) shape[dim] = 1;
    }
    return shape;
  }
  Value iota(const Expr& index) { return builder_.iota(shape_for({&index, 1}), index); }
  Value real(double value) {
    return builder_.constant(Scalar::of_float(graph_.type(scores_.score.value).dtype, value), shape_for({}));
  }
  Value view(const Site& site) {
    if (const auto* constant = kind_of<op::Constant>(graph_, site))
      return builder_.constant(constant->value, shape_for({}));
    return builder_.view(renamed_[site.value.id], shape_for(site.coords), site.coords);
  }

  Value apply(Arith arith, std::vector<Value> operands) {
    Shape shape = shape_for({});
    for (const Value value : operands) {
      for (int dim = 0; dim <= key_dim_; ++dim) {
        if (builder_.shape(value)[dim] != 1) shape[dim] = scores_.shape[dim];
      }
    }
    for (Value& value : operands) value = builder_.broadcast(value, shape);
    return builder_.apply(arith, std::move(operands));
  }

  Value over_keys(op::Reduction kind, Value value) {
    Shape shape = builder_.shape(value);
    shape.back() = 1;
    return builder_.reshape(builder_.reduce(kind, value, {key_dim_}), shape);
  }

  Value value_of(const Linear& bound) {
    Value sum = iota(bound.index);
    for (const auto& [site, subtracted] : bound.data) {
      const Value wide = builder_.cast(view(site), DType::I64);
      const Value clamped = apply(Arith::Min, {apply(Arith::Max, {wide, iota(-kMaxPosition)}), iota(kMaxPosition)});
      sum = apply(subtracted ? Arith::Sub : Arith::Add, {sum, clamped});
    }
    return sum;
  }

  const Graph& graph_;
  const Scores& scores_;
  Builder& builder_;
  const std::vector<Value>& renamed_;
  int key_dim_;
  Expr keys_;
  Mask mask_;
  int visits_left_ = kMaxMaskSites;
};

}  // namespace

bool is_cache(const Graph& graph, Value value, const Shape& scores) {
  bool updated = false;
  for (const Op* op = graph.producer(value); op != nullptr; op = graph.producer(op->operands[0])) {
    if (!op->is<op::Scatter>() && !op->is<op::View>())
      return updated && (op->is<op::Constant>() || op->is<op::Undefined>());
    updated |= op->is<op::Scatter>();
  }
  const int64_t queries = estimate(scores.end()[-2]);
  return updated || estimate(scores.back()) >= std::max(kMinReadOnlyCache, kMinKeysPerQuery * queries);
}

std::vector<Value> find_key_spans(const Graph& graph, const Scores& scores, Builder& builder,
                                  const std::vector<Value>& renamed) {
  return SpanFinder(graph, scores, builder, renamed).run();
}

}  // namespace spotweld
