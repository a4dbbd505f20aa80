// The activation functions of neural networks.
#include <numbers>

#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using Activation = std::function<Tensor(const Tensor&, const Arguments&)>;

void add_activation(Rules& rules, std::string_view names, const Activation& formula) {
  rules.add(names, [formula](const Arguments& args) {
    require_float(args.self());
    return formula(args.promoted("self"), args);
  });
}

Tensor gelu(const Tensor& x, const Arguments& args) {
  using std::numbers::sqrt2;
  const std::string approximation = args.text("approximate");
  if (approximation == "none") return x * 0.5 * (1 + elementwise(Arith::Erf, {x * (sqrt2 / 2)}));
  if (approximation != "tanh") fail(ErrorKind::Runtime, "approximate argument must be either none or tanh.");
  constexpr double kCubic = 0.044715;
  return x * 0.5 * (1 + tanh(fma(x * x * x, kCubic, x) * (sqrt2 * std::numbers::inv_sqrtpi)));
}

Tensor expm1(const Tensor& x) { return elementwise(Arith::Expm1, {x}); }

Tensor elu(const Tensor& x, const Arguments& args) {
  const Tensor scale = args.scalar("scale");
  const Tensor negative = expm1(x * args.scalar("input_scale")) * (args.scalar("alpha") * scale);
  return where(x < 0, negative, x * scale);
}

Tensor celu(const Tensor& x, const Arguments& args) {
  const Tensor alpha = args.tensor("alpha").to(DType::F64);
  const Tensor rate =
      check(1 / alpha, ne(alpha, 0), ErrorKind::Runtime, "ZeroDivisionError: alpha cannot be 0 for CELU");
  return where(x < 0, expm1(x * rate.to(x.dtype())) * args.scalar("alpha"), x);
}

Tensor softplus(const Tensor& x, const Arguments& args) {
  const Tensor beta = args.scalar("beta");
  const Tensor scaled = x * beta;
  return where(scaled > args.scalar("threshold"), x, log1p(exp(scaled)) / beta);
}

Tensor softshrink(const Tensor& x, const Arguments& args) {
  const Tensor given = args.promoted("lambd");
  const Tensor margin = check(given, given >= 0, ErrorKind::Runtime, "lambda must be greater or equal to 0");
  return where(abs(x) <= margin, 0, x - copysign(margin, x));
}

Tensor glu(const Tensor& x, const Arguments& args) {
  const int axis = args.axis("dim", x.rank());
  const Expr half = args.shape()[axis];
  return x.slice(axis, 0, half) * sigmoid(x.slice(axis, half, half));
}

}  // namespace

void add_activation_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("relu", [](Args args) { return maximum(args.promoted("self"), 0); });
  rules.add("sigmoid", [](Args args) { return sigmoid(args.promoted("self")); });
  rules.add("threshold", [](Args args) {
    const Tensor x = args.promoted("self");
    return where(x <= args.scalar("threshold", x.dtype()), args.scalar("value", args.dtype()).widened(), x);
  });
  rules.add("log_sigmoid_forward", [](Args args) -> Results {
    const Tensor x = args.promoted("self");
    const Tensor decay = exp(-abs(x));
    return {minimum(0, x) - log1p(decay), decay};
  });
  add_activation(rules, "gelu", gelu);
  add_activation(rules, "silu", [](const Tensor& x, Args) { return x / (1 + exp(-x)); });
  add_activation(rules, "mish", [](const Tensor& x, Args) { return x * tanh(log1p(exp(x))); });
  add_activation(rules, "elu", elu);
  add_activation(rules, "celu", celu);
  add_activation(rules, "softplus", softplus);
  add_activation(rules, "softshrink", softshrink);
  add_activation(rules, "glu", glu);
  add_activation(rules, "hardsigmoid", [](const Tensor& x, Args) { return clamp(x + 3, 0, 6) / 6; });
  add_activation(rules, "hardswish", [](const Tensor& x, Args) { return x * clamp(x + 3, 0, 6) / 6; });
  add_activation(rules, "hardshrink", [](const Tensor& x, Args args) {
    return where(abs(x) <= args.scalar("lambd", args.dtype()).widened(), 0, x);
  });
  add_activation(rules, "leaky_relu",
                 [](const Tensor& x, Args args) { return where(x > 0, x, x * args.scalar("negative_slope")); });
  add_activation(rules, "_prelu_kernel",
                 [](const Tensor& x, Args args) { return where(x > 0, x, x * args.promoted("weight")); });
}

}  // namespace spotweld::aten
