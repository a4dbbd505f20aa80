// Sorting, order statistics and searches in sorted sequences.
#include <algorithm>

#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

Tensor take_along(const Tensor& x, int axis, const Tensor& index) {
  return gather(x, elements_along(x.shape(), axis, index));
}

Results with_values(const Tensor& x, int axis, const Tensor& index) { return {take_along(x, axis, index), index}; }

using Formula = std::function<Results(const Tensor& x, int axis, const Arguments&)>;

// Without a "dim", the formula sees the flattened tensor.
void add_ordering(Rules& rules, std::string_view names, const Formula& formula) {
  rules.add(names, [formula](const Arguments& args) -> Results {
    const Tensor x = args.has("dim") ? args.self().at_least_1d() : args.self().flatten();
    const int axis = wrap_axis(args.integer("dim", 0), x.rank());
    if (!args.has("dim") && x.may_be_empty()) {
      if (!x.empty()) fail(ErrorKind::Unsupported, "its operand may be empty");
      return literal(x, kNaN);
    }
    if (args.shape().size() != x.shape().size() || args.shape()[axis] == 1) {
      args.builder().require(1, x.size(axis),
                             {ErrorKind::Index, fmt::format("Expected reduction dim {} to have non-zero size.", axis)});
    }
    return formula(x, axis, args);
  });
}

Results top(const Tensor& x, int axis, const Arguments& args) {
  const Expr k = args.size("k");
  for (const Expr& margin : {k, x.size(axis) - k}) {
    args.builder().require(0, margin, {ErrorKind::Runtime, "selected index k out of range"});
  }
  const Expr count = args.self().rank() == 0 ? Expr(1) : k;  // A 0-d tensor is its own result, even for k = 0.
  const op::Ordering ordering = args.flag("sorted") ? op::Ordering::Top : op::Ordering::TopUnsorted;
  return with_values(x, axis, argsort(x, {axis, args.flag("largest"), ordering, count}).slice(axis, 0, count));
}

Results kth_smallest(const Tensor& x, int axis, const Arguments& args) {
  const Expr k = args.size("k");
  const Fault fault{ErrorKind::Runtime, fmt::format("selected number k out of range for dimension {}", axis)};
  args.builder().require(1, k, fault);
  args.builder().require(k, x.size(axis), fault);
  return with_values(x, axis, argsort(x, {axis}).slice(axis, k - 1, 1));
}

// The lower median. NaNs sort last, so the first of them follows the numbers.
Formula median(bool ignore_nan) {
  return [ignore_nan](const Tensor& x, int axis, const Arguments&) {
    const Tensor numbers = sum((~is_nan(x.widened())).to(DType::I64), {axis});
    const Tensor middle = maximum(numbers - 1, 0) >> 1;
    const Tensor rank = ignore_nan ? middle : where(numbers < size_like(numbers, x.size(axis)), numbers, middle);
    return with_values(x, axis, take_along(argsort(x, {axis}), axis, rank));
  };
}

// The smallest of the most frequent values, and its last position.
Results mode(const Tensor& x, int axis, const Arguments& /*args*/) {
  const Tensor order = argsort(x, {axis});
  const Tensor sorted = take_along(x, axis, order).widened();
  const Tensor previous = sorted.remap(axis, x.size(axis), [](const Expr& i) { return max(i - 1, 0); });
  const Tensor i = positions(x, axis);
  const Tensor run_start = accumulate(op::Reduction::Max, where(eq(sorted, previous), 0, i), axis);
  const Tensor end_of_longest = arg_reduce(op::Reduction::ArgMax, i - run_start, {axis}).position;
  return with_values(x, axis, take_along(order, axis, end_of_longest));
}

Tensor search_sorted(const Arguments& args, std::string_view sequence) {
  const DType common = args.common_dtype({sequence, "self"});
  if (common == DType::Bool) fail(ErrorKind::Unsupported, "it is not defined for bool");
  Tensor boundaries = args.tensor(sequence).rounded(common);
  const Tensor values = args.self().rounded(common);
  const int batch = boundaries.rank() - 1;
  const auto same_size = [&](int axis) { return values.size(axis) == boundaries.size(axis); };
  if (batch != 0 && (sequence == "boundaries" || batch < 0 || values.rank() != batch + 1 ||
                     !std::ranges::all_of(axis_range(0, batch), same_size))) {
    fail(ErrorKind::Runtime, "boundaries of shape {} do not fit values of shape {}", to_string(boundaries.shape()),
         to_string(values.shape()));
  }
  const std::string side = args.text("side");
  if (!side.empty() && side != "right" && (side != "left" || args.flag("right"))) {
    fail(ErrorKind::Runtime, "side must be 'left' or 'right', and agree with right");
  }
  if (args.has("sorter")) {
    boundaries = gather(boundaries, elements_along(boundaries.shape(), boundaries.rank() - 1, args.tensor("sorter"),
                                                   {ErrorKind::Runtime}));
  }
  return search(boundaries, values, args.flag("right") || side == "right");
}

}  // namespace

void add_sorting_rules(Rules& rules) {
  add_ordering(rules, "sort sort.stable", [](const Tensor& x, int axis, const Arguments& args) {
    return with_values(x, axis, argsort(x, {axis, args.flag("descending")}));
  });
  add_ordering(rules, "topk", top);
  add_ordering(rules, "kthvalue", kth_smallest);
  add_ordering(rules, "median median.dim", median(false));
  add_ordering(rules, "nanmedian nanmedian.dim", median(true));
  add_ordering(rules, "mode", mode);
  rules.add("bucketize.Tensor bucketize.Scalar",
            [](const Arguments& args) { return search_sorted(args, "boundaries"); });
  rules.add("searchsorted.Tensor searchsorted.Scalar",
            [](const Arguments& args) { return search_sorted(args, "sorted_sequence"); });
}

}  // namespace spotweld::aten
