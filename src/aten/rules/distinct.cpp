// Finding and counting distinct values.
//
// Data decides how long these results are. The importer first calls the rule whose name ends in ".length", and reads a
// size from that. What the two rules both compute is merged later.
#include "aten/rules.h"
#include "aten/selection.h"
#include "aten/while_loop.h"

namespace spotweld::aten {
namespace {

// The positions that put a matrix's rows in lexicographic order: a stable sort by each column, from the last.
Tensor lexicographic_order(const Tensor& rows) {
  if (rows.size(1) == 1) return argsort(rows.select(1, 0), {});
  const Tensor last = iota(rows.builder(), {}, rows.size(1) - 1);
  const auto sort_by_column = [](const std::vector<Tensor>& state, const std::vector<Tensor>& fixed) {
    const Tensor keys = gather(fixed[0], subscript(fixed[0].shape(), {state[0], state[1]}));
    return NextIteration{state[1] > 0, {rows_at(state[0], argsort(keys, {})), state[1] - 1}};
  };
  return repeat_while(last >= 0, {arange(rows.builder(), rows.size(0)), last}, {rows}, sort_by_column)[0];
}

// The operand's elements, or its slices along "dim", in an order in which equal ones form runs.
struct Runs {
  Tensor items;   // As given, with that dimension first.
  Tensor order;   // Their positions.
  Tensor starts;  // Whether each differs from the one before in that order. A NaN always does.
};

Runs find_runs(const Arguments& args, bool sorts) {
  const Tensor x = args.self();
  const Tensor items = args.has("dim") ? x.move_axis(args.axis("dim", x.rank()), 0) : x.flatten();
  const Expr length = items.size(0);
  const Expr width = items.count(axis_range(1, items.rank()));
  if (args.has("dim") && x.empty()) fail(ErrorKind::Unsupported, "its operand is empty");
  args.builder().require(1, width, {ErrorKind::Runtime, "unique cannot be applied to empty slices"});
  const Tensor rows = items.reshape({length, width});
  const Tensor order = sorts ? lexicographic_order(rows) : arange(x.builder(), length);
  const Tensor sorted = rows_at(rows, order).widened();
  const Tensor previous = sorted.remap(0, length, [](const Expr& i) { return max(i - 1, 0); });
  return {items, order, amax(ne(sorted, previous), {1}).select(1, 0) | eq(arange(x.builder(), length), 0)};
}

// The first of each run, the run of each item, and the lengths of the runs.
Results describe_runs(const Arguments& args, const Runs& runs) {
  const int axis = args.has("dim") ? args.axis("dim", args.self().rank()) : 0;
  const Expr count = args.shape()[axis];
  const Tensor firsts = true_positions(runs.starts, count);
  const Tensor bounds = concat({firsts, iota(args.builder(), {1}, runs.order.size(0))}, 0);
  const Tensor numbers = accumulate(op::Reduction::Sum, runs.starts.to(DType::I64), 0) - 1;
  const Tensor inverse =
      scatter(literal(numbers, 0).expand(numbers.shape()), slices_along(numbers.shape(), 0, runs.order), numbers);
  return {rows_at(runs.items, rows_at(runs.order, firsts)).move_axis(0, axis),
          args.has("dim") ? inverse : inverse.reshape(args.self().shape()),
          bounds.slice(0, 1, count) - bounds.slice(0, 0, count)};
}

void add_unique(Rules& rules, const std::string& name, bool is_consecutive) {
  const auto runs_of = [is_consecutive](const Arguments& args) { return find_runs(args, !is_consecutive); };
  rules.add(name + ".default", [runs_of](const Arguments& args) { return describe_runs(args, runs_of(args)); });
  rules.add(name + ".default.length",
            [runs_of](const Arguments& args) { return sum(runs_of(args).starts.to(DType::I64), {0}); });
}

Tensor bins_of(const Arguments& args) {
  const Tensor x = args.self();
  if (x.rank() != 1 || !is_integer(x.dtype()) || (args.has("weights") && args.tensor("weights").rank() != 1))
    fail(ErrorKind::Unsupported, "it takes only vectors, and counts only integers");
  return x.to(DType::I64);
}

Tensor bin_count(const Arguments& args) {
  const Tensor bins = bins_of(args);
  const Expr least = args.size("minlength");
  args.builder().require(0, least, {ErrorKind::Runtime, "minlength should be >= 0"});
  const Tensor valid = check(bins, (bins >= 0) & (bins < INT64_MAX), ErrorKind::Runtime,
                             "bincount only supports 1-d non-negative integral inputs.");
  return maximum(amax(valid + 1, {0}), size_like(bins, least));
}

Tensor count_in_bins(const Arguments& args) {
  const Tensor bins = bins_of(args);
  const Tensor zeros = full(args.builder(), Scalar::of_int(args.dtype(), 0), args.shape());
  if (bins.empty()) return zeros;
  if (args.has("weights")) {
    args.builder().require_equal(args.tensor("weights").size(0), bins.size(0),
                                 {ErrorKind::Runtime, "weights should be 1-d and have the same length as input"});
  }
  const Tensor weights = args.has("weights") ? args.tensor("weights").expand(bins.shape()) : literal(zeros, 1);
  return scatter(zeros, slices_along(zeros.shape(), 0, bins), weights, Arith::Add);
}

}  // namespace

void add_distinct_rules(Rules& rules) {
  for (const char* name : {"_unique", "_unique2", "unique_dim"}) add_unique(rules, name, false);
  for (const char* name : {"unique_consecutive", "unique_dim_consecutive"}) add_unique(rules, name, true);
  rules.add("bincount", count_in_bins);
  rules.add("bincount.default.length", bin_count);
}

}  // namespace spotweld::aten
