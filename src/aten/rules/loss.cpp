// Loss functions.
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

}  // namespace

void add_loss_rules(Rules& rules) {
  rules.add("nll_loss_forward nll_loss2d_forward", negative_log_likelihood);
  rules.add("mse_loss", squared_error);
  rules.add("binary_cross_entropy", binary_cross_entropy);
}

}  // namespace spotweld::aten
