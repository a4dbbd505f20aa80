// Running combinations along an axis.
#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using Tensors = std::vector<Tensor>;

// `self` in the type in which eager accumulates it.
Tensor accumulated_operand(const Arguments& args) {
  const Tensor x = args.promoted("self").at_least_1d();
  return args.dtype() == DType::F32 ? x.to(DType::F64) : x;
}

Rules::Rule running(op::Reduction kind) {
  return [kind](const Arguments& args) {
    const Tensor x = accumulated_operand(args);
    const int axis = args.axis("dim", x.rank());
    return args.shape().empty() ? x : accumulate(kind, x, axis);  // Eager copies a 0-d tensor, sign of zero and all.
  };
}

// NaN wins, and so does the last of equals.
Rules::Rule running_extreme(bool largest) {
  return [largest](const Arguments& args) {
    const Tensor x = args.promoted("self").at_least_1d();
    const int axis = args.axis("dim", x.rank());
    const Scalar start = largest ? Scalar::lowest(x.dtype()) : Scalar::highest(x.dtype());
    return scan({x, positions(x, axis)}, axis, {start, Scalar::of_int(DType::I64, 0)},
                [largest](const Tensors& a, const Tensors& b) {
                  const Tensor later = is_nan(b[0]) | (largest ? b[0] >= a[0] : b[0] <= a[0]);
                  return Tensors{where(later, b[0], a[0]), where(later, b[1], a[1])};
                });
  };
}

Results running_log_sum_exp(const Arguments& args) {
  const Tensor x = accumulated_operand(args);
  require_float(x);
  // The largest so far, and the sum of the others' exponentials over its own. Combining two takes no logarithm.
  const auto combine = [](const Tensors& a, const Tensors& b) {
    const Tensor leads = a[0] > b[0];
    const Tensor ratio = exp(where(eq(a[0], b[0]), 0, -abs(a[0] - b[0])));
    return Tensors{maximum(a[0], b[0]), where(leads, a[1], b[1]) + (where(leads, b[1], a[1]) + 1) * ratio};
  };
  const Tensors parts = scan({x, literal(x, 0).expand(x.shape())}, args.axis("dim", x.rank()),
                             {Scalar::lowest(x.dtype()), Scalar::of_int(x.dtype(), 0)}, combine);
  return parts[0] + log1p(parts[1]);
}

}  // namespace

void add_scan_rules(Rules& rules) {
  rules.add("cumsum", running(op::Reduction::Sum));
  rules.add("cumprod", running(op::Reduction::Prod));
  rules.add("cummax", running_extreme(true));
  rules.add("cummin", running_extreme(false));
  rules.add("logcumsumexp _logcumsumexp", running_log_sum_exp);
}

}  // namespace spotweld::aten
