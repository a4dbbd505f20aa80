// Loss functions.
#include "aten/formulas.h"
#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

// The values of eager's "reduction" argument.
enum class Aggregate : uint8_t { None, Mean, Sum };

Aggregate aggregate_of(const Arguments& args) { return static_cast<Aggregate>(args.integer("reduction")); }

Tensor total(const Tensor& x) { return sum(x, axis_range(0, x.rank())).reshape({}); }

Tensor aggregate(const Arguments& args, const Tensor& losses) {
  if (aggregate_of(args) == Aggregate::None) return losses;
  const Tensor summed = total(losses.rounded(args.dtype()));
  return aggregate_of(args) == Aggregate::Sum ? summed : summed / size_like(summed, losses.count());
}

Results negative_log_likelihood(const Arguments& args) {
  const Tensor given = args.self();
  require_float(given);
  const Tensor x = given.rank() == 1 ? given.unsqueeze(0) : given;
  const Tensor labels = args.tensor("target").at_least_1d();
  if (labels.dtype() != DType::I64 && labels.dtype() != DType::U8) {
    fail(ErrorKind::Runtime, "expected a target of int64 or uint8, but got {}", name_of(labels.dtype()));
  }
  const Tensor target = labels.to(DType::I64).unsqueeze(1);
  const Tensor counted = ne(target, args.tensor("ignore_index"));
  const Tensor index = where(counted, target, 0);
  Tensor losses = -gather(x, elements_along(x.shape(), 1, index, {ErrorKind::Index})).widened();
  Tensor weights = counted.to(losses.dtype());
  if (args.has("weight")) {
    const Tensor classes = args.tensor("weight");
    require_same_dtype(x, classes);
    weights = where(counted, gather(classes, slices_along(classes.shape(), 0, index)).widened(), 0);
    losses = losses * weights;
  }
  losses = where(counted, losses, 0);
  const Aggregate how = aggregate_of(args);
  if (how == Aggregate::None && given.rank() > 1) return {losses, literal(losses, 0)};
  const Tensor weight = total(weights);
  return {how == Aggregate::Mean ? total(losses) / weight : total(losses), weight};
}

Tensor squared_error(const Arguments& args) {
  require_float(args.self());
  const Tensor error = (args.promoted("self") - args.promoted("target")).rounded(args.dtype());
  return aggregate(args, error * error);
}

Tensor binary_cross_entropy(const Arguments& args) {
  require_same_dtype(args.self(), args.tensor("target"));
  const auto probability = [&](std::string_view name) {
    const Tensor p = args.promoted(name);
    return check(p, (p >= 0) & (p <= 1), ErrorKind::Runtime,
                 fmt::format("all elements of {} should be between 0 and 1", name == "self" ? "input" : name));
  };
  constexpr double kLowestLog = -100;  // Eager's floor, which keeps the loss finite.
  const Tensor p = probability("self");
  const Tensor target = probability("target");
  const Tensor losses = (target - 1) * maximum(log1p(-p), kLowestLog) - target * maximum(log(p), kLowestLog);
  return aggregate(args, args.has("weight") ? losses.rounded(args.dtype()) * args.promoted("weight") : losses);
}

// The forward recursion of connectionist temporal classification, over labels with blanks around each.
Results temporal_classification(const Arguments& args) {
  constexpr int64_t kMaxSteps = 256;  // Each step of time is unrolled into a kernel of its own.
  const Tensor scores = args.tensor("log_probs");
  require_float(scores);
  const int64_t steps = scores.size(0).value();
  if (steps == 0 || steps > kMaxSteps) fail(ErrorKind::Unsupported, "it needs 1 to {} steps of time", kMaxSteps);
  const auto column = [&](const std::vector<int64_t>& values) {
    std::vector<Tensor> rows;
    rows.reserve(values.size());
    for (const int64_t value : values) rows.push_back(iota(args.builder(), {1, 1}, value));
    return concat(rows, 0);
  };
  const std::vector<int64_t> durations = args.integers("input_lengths");
  const std::vector<int64_t> lengths = args.integers("target_lengths");
  const Tensor targets = args.tensor("targets").to(DType::I64);
  std::vector<int64_t> starts;
  int64_t start = 0;
  for (size_t k = 0; k < lengths.size(); ++k) {
    const int64_t room = targets.size(-1).value() - (targets.rank() == 1 ? start : 0);
    if (lengths[k] < 0 || lengths[k] > room || durations.at(k) < 0 || durations[k] > steps) {
      fail(ErrorKind::Runtime, "the lengths of batch item {} do not fit the input and the targets", k);
    }
    starts.push_back(start);
    start += targets.rank() == 1 ? lengths[k] : room;
  }
  const Expr states = args.results()[1].shape[2];
  const Tensor state = arange(args.builder(), states).unsqueeze(0);
  const Tensor last = 2 * column(lengths);
  const Tensor duration = column(durations);
  const Tensor symbols = gather(targets.flatten(), slices_along({targets.count()}, 0, column(starts) + (state >> 1)));
  const Tensor labels = where(eq(state & 1, 1) & (state < last), symbols, args.tensor("blank"));
  const auto behind = [](const Tensor& x, int64_t by) { return x.pad(1, by, -by, Scalar::lowest(x.dtype())); };
  const Tensor may_skip = ne(labels, behind(labels, 2));
  const Tensor emitted =
      gather(scores, elements_along(scores.shape(), 2, labels.expand({steps, labels.size(0), states})));

  Tensor alpha = where(eq(state, 0), literal(scores, 0), -kInfinity).expand(labels.shape());
  std::vector<Tensor> history;
  for (int64_t t = 0; t < steps; ++t) {
    const Tensor arriving =
        log_add_exp(log_add_exp(alpha, behind(alpha, 1)), where(may_skip, behind(alpha, 2), -kInfinity));
    alpha = where(duration > t, where(state <= last, arriving + emitted.select(0, t), -kInfinity), alpha);
    history.push_back(alpha.unsqueeze(1));
  }
  const auto at = [&](const Tensor& x) { return gather(x, elements_along(x.shape(), 1, last)); };
  return {-log_add_exp(at(alpha), at(behind(alpha, 1))), concat(history, 1)};
}

}  // namespace

void add_loss_rules(Rules& rules) {
  rules.add("nll_loss_forward nll_loss2d_forward", negative_log_likelihood);
  rules.add("_ctc_loss", temporal_classification);
  rules.add("mse_loss", squared_error);
  rules.add("binary_cross_entropy", binary_cross_entropy);
}

}  // namespace spotweld::aten
