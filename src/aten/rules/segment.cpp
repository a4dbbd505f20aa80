// Reductions over groups of elements that the data chooses: bags, segments and histogram bins.
#include <cmath>
#include <limits>

#include "aten/formulas.h"
#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

// For each of `count` elements, the group that holds it, given where each group starts: -1 before the first.
Tensor group_of_each(const Tensor& starts, const Expr& count) {
  Shape shape = starts.shape();
  shape.back() = count;
  return search(starts.to(DType::I64), arange(starts.builder(), count).expand(shape), true) - 1;
}

// The values of eager's "mode" argument.
enum class Bag : uint8_t { Sum, Mean, Max };

// Each index's bag, of `bags`. Padding, and whatever follows the last offset, goes to a spare bag.
Tensor bag_of_each(const Arguments& args, const Tensor& bag, const Expr& bags) {
  return where(eq(args.tensor("indices").to(DType::I64), args.tensor("padding_idx")), size_like(bag, bags), bag);
}

// How often each of `count` values occurs, as a column.
Tensor occurrences(const Tensor& values, const Expr& count) {
  const Shape shape = {count, 1};
  return scatter(literal(values, 0).expand(shape), slices_along(shape, 0, values), literal(values, 1), Arith::Add);
}

Results embedding_bag(const Arguments& args) {
  const Tensor table = args.tensor("weight");
  require_float(table);
  const Tensor index = args.tensor("indices").to(DType::I64);
  const Tensor given = args.tensor("offsets").to(DType::I64);
  const Tensor offsets = check(given, eq(given.select(0, 0), 0) & (given <= size_like(given, index.size(0))),
                               ErrorKind::Runtime, "offsets must start at 0 and stay within the indices");
  const Expr bags = args.shape()[0];
  const Tensor bag = group_of_each(offsets, index.size(0));
  const Tensor target = bag_of_each(args, bag, bags);
  const auto collect = [&](const Tensor& values, const Scalar& start, Arith combine) {
    const Shape shape = {bags + 1, values.size(1)};
    return scatter(full(args.builder(), start.cast(values.dtype()), shape), slices_along(shape, 0, target), values,
                   combine);
  };
  const auto real_bags = [&](const Tensor& x) { return x.slice(0, 0, bags); };

  Tensor rows = gather(table, slices_along(table.shape(), 0, index, {ErrorKind::Runtime})).widened();
  if (args.has("per_sample_weights")) rows = rows * args.promoted("per_sample_weights").unsqueeze(1);
  const Tensor sizes = real_bags(occurrences(target, bags + 1));
  // The other results serve gradients, and their shapes differ with the kernel that eager picks.
  const auto padded = [&](const Tensor& x, size_t result) {
    return x.flatten().pad(0, 0, element_count(args.results()[result].shape) - x.count(), {});
  };
  const auto mode = static_cast<Bag>(args.integer("mode"));
  if (mode != Bag::Max) {
    const Tensor sums = real_bags(collect(rows, {}, Arith::Add));
    return {mode == Bag::Sum ? sums : sums / maximum(sizes, 1).to(sums.dtype()), padded(bag, 1), padded(sizes, 2),
            padded(sizes, 3)};
  }
  const Tensor largest = collect(rows, Scalar::lowest(rows.dtype()), Arith::Max);
  const Tensor wins = eq(rows, gather(largest, slices_along(largest.shape(), 0, target)));
  const Scalar nowhere = Scalar::highest(DType::I64);
  const Tensor first = real_bags(collect(where(wins, positions(rows, 0), nowhere.as_int()), nowhere, Arith::Min));
  return {where(sizes > 0, real_bags(largest), 0), padded(bag, 1), padded(sizes, 2),
          where(sizes > 0, gather(index, slices_along(index.shape(), 0, first)), 0)};
}

// What a backward operator knows of the bags. Eager's forward kernels leave some of their other results empty.
struct Bags {
  Tensor index;
  Tensor gradient;  // Of each bag, and zeros for the spare one.
  Tensor bag;       // Of each index.
};

Bags bags_of(const Arguments& args) {
  const Tensor index = args.tensor("indices").to(DType::I64);
  const Tensor gradient = args.tensor("grad").widened();
  const Tensor bag = group_of_each(args.tensor("offsets"), index.size(0));
  return {index, gradient.pad(0, 0, 1, {}), bag_of_each(args, bag, gradient.size(0))};
}

Tensor embedding_bag_backward(const Arguments& args) {
  const auto [index, gradient, bag] = bags_of(args);
  const Tensor zeros = literal(gradient, 0).expand(args.shape());
  const Tensor sizes = occurrences(bag, gradient.size(0));
  const auto mode = static_cast<Bag>(args.integer("mode"));
  if (mode == Bag::Max) {
    const Tensor winners = args.tensor("maximum_indices").to(DType::I64);
    return scatter(zeros, elements_along(args.shape(), 0, winners),
                   where(sizes > 0, gradient, 0).slice(0, 0, winners.size(0)), Arith::Add);
  }
  Tensor rows = rows_at(mode == Bag::Mean ? gradient / maximum(sizes, 1).to(gradient.dtype()) : gradient, bag);
  if (args.has("per_sample_weights")) rows = rows * args.promoted("per_sample_weights").unsqueeze(1);
  if (args.flag("scale_grad_by_freq"))
    rows = rows / rows_at(occurrences(index, args.shape()[0]), index).to(rows.dtype());
  const Tensor counted = bag < size_like(bag, gradient.size(0) - 1);
  return scatter(zeros, slices_along(args.shape(), 0, index), where(counted.unsqueeze(1), rows, 0), Arith::Add);
}

Tensor sample_weights_backward(const Arguments& args) {
  const auto [index, gradient, bag] = bags_of(args);
  const Tensor products = sum(rows_at(gradient, bag) * rows_at(args.promoted("weight"), index), {1}).flatten();
  return where(bag < size_like(bag, gradient.size(0) - 1), products, 0);
}

// Scales the rows that the indices name, where their norm exceeds the limit.
Tensor renormalize_rows(const Arguments& args) {
  const Tensor table = args.promoted("self");
  const Selection named = slices_along(table.shape(), 0, args.tensor("indices").flatten(), {ErrorKind::Index, true});
  const Tensor rows = gather(table, named);
  const Tensor norm = vector_norm(rows, args.real("norm_type"), {1}).rounded(args.dtype()).to(DType::F64);
  const Tensor limit = args.tensor("max_norm").to(DType::F64);
  constexpr double kMargin = 1e-7;  // Eager's.
  return scatter(table, named, where(norm > limit, rows * (limit / (norm + kMargin)).to(rows.dtype()), rows));
}

// Where each segment starts, and then where the last one ends.
Tensor segment_bounds(const Arguments& args, const Tensor& x, int axis) {
  if (args.has("offsets")) return args.tensor("offsets").to(DType::I64);
  const Tensor lengths = args.tensor("lengths").to(DType::I64);
  const Tensor bounds = accumulate(op::Reduction::Sum, lengths, axis).pad(axis, 1, 0, {});
  if (args.flag("unsafe")) return bounds;
  return check(bounds, (amin(lengths, {axis}) >= 0) & eq(sum(lengths, {axis}), size_like(lengths, x.size(axis))),
               ErrorKind::Runtime, "segment lengths must not be negative, and must sum to the size of the data");
}

// Each element's place in `shape`. Those before the first segment and after the last go to spare ones, at its ends.
struct Segments {
  Shape shape;
  Selection places;
};

Segments segments_of(const Tensor& x, int axis, const Tensor& bounds, const Expr& count) {
  Shape shape = x.shape();
  shape[axis] = count + 2;
  const Tensor target = (group_of_each(bounds, x.size(axis)) + 1).along(0, x.rank()).expand(x.shape());
  return {shape, elements_along(shape, axis, target)};
}

Tensor segment_reduce(const Arguments& args) {
  const Tensor x = args.promoted("data");
  require_float(x);
  const int axis = args.axis("axis", x.rank());
  const Tensor bounds = segment_bounds(args, x, axis);
  const Expr count = args.shape()[axis];
  const std::string how = args.text("reduce");
  const auto [kind, combine] = named_reduction(how);
  const auto [shape, places] = segments_of(x, axis, bounds, count);
  const Tensor start =
      args.has("initial") ? args.promoted("initial") : full(args.builder(), identity_of(kind, x.dtype()));
  const Tensor result = scatter(start.expand(shape), places, x, combine).slice(axis, 1, count);
  if (how != "mean") return result;
  const Tensor lengths = (bounds.slice(axis, 1, count) - bounds.slice(axis, 0, count)).along(0, x.rank());
  return result / (args.has("initial") ? maximum(lengths, 1) : lengths).to(x.dtype());
}

Tensor segment_reduce_backward(const Arguments& args) {
  const Tensor x = args.promoted("data");
  const int axis = args.axis("axis", x.rank());
  const Segments segments = segments_of(x, axis, segment_bounds(args, x, axis), args.tensor("grad").size(axis));
  const auto of_segment = [&](const Tensor& each) { return gather(each.pad(axis, 1, 1, {}), segments.places); };
  const auto over_segment = [&](const Tensor& values, const Tensor& start, Arith combine) {
    return gather(scatter(start.expand(segments.shape), segments.places, values, combine), segments.places);
  };
  const auto count = [&](const Tensor& chosen) {
    return over_segment(chosen.to(DType::I64), iota(args.builder(), {}, 0), Arith::Add).to(x.dtype());
  };
  const Tensor gradient = of_segment(args.promoted("grad"));
  const Tensor result = of_segment(args.promoted("output"));
  const std::string how = args.text("reduce");
  if (how == "sum") return gradient;
  if (how == "mean") return gradient / count(literal(x, 1));
  if (how != "prod") {
    const Tensor wins = eq(x, result) | is_nan(x);
    return where(wins, where(gradient > 0, gradient / count(wins), gradient), 0);  // Eager shares only positive ones.
  }
  // Where dividing the product would fail, that of the segment's other elements is made anew.
  const Tensor zero = eq(x, 0);
  const auto among_others = [&](const Tensor& chosen) { return count(chosen) > chosen.to(x.dtype()); };
  const Tensor start = args.has("initial") ? args.promoted("initial") : literal(x, 1);
  const Tensor rest = over_segment(where(zero | is_nan(x), 1, x), start, Arith::Mul);
  const Tensor others = where(among_others(is_nan(x)), kNaN, where(among_others(zero), rest * 0, rest));
  const Tensor inside = of_segment(full(args.builder(), Scalar::of_int(DType::Bool, 1), args.tensor("grad").shape()));
  return where(inside, where(zero | is_nan(x), gradient * others, gradient * result / x), 0);
}

// The sum of the weights in each of `bins` bins. Elements that are not `counted` go to a spare one.
Tensor tally(const Tensor& bin, const Tensor& counted, const Tensor& weights, const Expr& bins) {
  const Shape shape = {bins + 1};
  const Tensor last = size_like(bin, bins - 1);
  const Selection target = slices_along(shape, 0, where(counted, minimum(bin, last), last + 1));
  return scatter(literal(weights, 0).expand(shape), target, weights, Arith::Add).slice(0, 0, bins);
}

struct Interval {
  Tensor low;
  Tensor high;
};

// The given interval, or else that of the data; widened by `margin` each way if it is a single point.
Interval binned_interval(const Tensor& x, const std::optional<Interval>& given, double margin) {
  const auto [low, high] =
      given.value_or(x.empty() ? Interval{literal(x, 0), literal(x, 1)} : Interval{amin(x, {0}), amax(x, {0})});
  const Tensor widening = eq(low, high).to(x.dtype()) * margin;
  return {low - widening, high + widening};
}

Tensor within_valid(const Tensor& result, const Interval& range) {
  return check(result, is_finite(range.low) & is_finite(range.high) & (range.low <= range.high), ErrorKind::Runtime,
               "the range of a histogram must be finite, and max must be larger than min");
}

Tensor histogram_of_range(const Arguments& args) {
  const Tensor x = args.promoted("self").flatten();
  const Interval given{args.promoted("min"), args.promoted("max")};
  const Interval range =
      binned_interval(x, x.empty() || args.real("min") != args.real("max") ? std::optional(given) : std::nullopt, 1);
  const Expr bins = args.shape()[0];
  const auto stored = [&](const Tensor& t) { return t.rounded(args.dtype()); };
  const Tensor scaled = stored(stored(x - range.low) * stored(size_like(x, bins)));
  const Tensor bin = stored(scaled / stored(range.high - range.low)).to(DType::I64);
  return within_valid(tally(bin, (x >= range.low) & (x <= range.high), literal(bin, 1), bins), range);
}

// Each bin holds its lower edge, and the last its upper edge too.
Results histogram_between(const Arguments& args, const Tensor& x, const Tensor& edges) {
  const Expr bins = args.shape()[0];
  const Tensor weights = args.has("weight") ? args.promoted("weight").flatten() : literal(x, 1);
  const Tensor counted = (x >= edges.select(0, 0)) & (x <= edges.select(0, bins));
  const Tensor sums = tally(search(edges, x, true) - 1, counted, weights, bins);
  if (!args.flag("density")) return {sums, edges};
  return {sums / sum(sums, {0}) / (edges.slice(0, 1, bins) - edges.slice(0, 0, bins)), edges};
}

Results histogram(const Arguments& args) {
  const Tensor x = args.self().flatten();
  require_float(x);
  if (!args.is_number("bins")) {
    require_same_dtype(x, args.tensor("bins"));
    return histogram_between(args, x, args.tensor("bins"));
  }
  std::optional<Interval> given;
  if (args.has("range")) given = {args.tensors("range").at(0).to(x.dtype()), args.tensors("range").at(1).to(x.dtype())};
  const Interval range = binned_interval(x, given, 0.5);
  return histogram_between(args, x,
                           within_valid(evenly_spaced(range.low, range.high, args.shape()[0] + 1, x.dtype()), range));
}

Tensor repeat_interleave(const Arguments& args) {
  const Tensor repeats = args.tensor("repeats").to(DType::I64);
  const Expr count = args.shape()[0];
  const Tensor ends = accumulate(op::Reduction::Sum, repeats, 0);
  return check(search(ends, arange(args.builder(), count), true),
               (amin(repeats, {0}) >= 0) & eq(sum(repeats, {0}), size_like(repeats, count)), ErrorKind::Runtime,
               "repeats must not be negative, and must sum to output_size");
}

Tensor first_nonzeros(const Arguments& args) {
  const Tensor x = args.self();
  const Tensor fill = args.tensor("fill_value");
  if (x.empty()) return fill;
  const Tensor seen = accumulate(op::Reduction::Sum, x.flatten().to(DType::Bool).to(DType::I64), 0);
  const Tensor position = search(seen, arange(args.builder(), args.shape()[0]), true).unsqueeze(1);
  const std::vector<Expr> strides = row_major_strides(x.shape());
  std::vector<Tensor> columns;
  columns.reserve(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Tensor steps = elementwise(Arith::TruncDiv, {position, size_like(position, strides[axis])});
    columns.push_back(elementwise(Arith::Rem, {steps, size_like(position, x.size(axis))}));
  }
  return where(position < size_like(position, x.count()), concat(columns, 1), fill);
}

}  // namespace

void add_segment_rules(Rules& rules) {
  rules.add("_embedding_bag _embedding_bag_forward_only", embedding_bag);
  rules.add("_embedding_bag_backward", embedding_bag_backward);
  rules.add("_embedding_bag_per_sample_weights_backward", sample_weights_backward);
  rules.add("embedding_renorm", renormalize_rows);
  rules.add("segment_reduce", segment_reduce);
  rules.add("_segment_reduce_backward", segment_reduce_backward);
  rules.add("histogram.bin_ct histogram.bins_tensor", histogram);
  rules.add("histc", histogram_of_range);
  rules.add("repeat_interleave.Tensor", repeat_interleave);
  rules.add("repeat_interleave.Tensor.length", [](const Arguments& args) {
    const Tensor repeats = args.tensor("repeats").to(DType::I64).flatten();
    return sum(check(repeats, repeats >= 0, ErrorKind::Runtime, "repeats can not be negative"), {0});
  });
  rules.add("nonzero_static", first_nonzeros);
}

}  // namespace spotweld::aten
