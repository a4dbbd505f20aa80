// Elementwise operators with one tensor operand.
#include <cmath>
#include <numbers>

#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using std::numbers::pi;
using Unary = std::function<Tensor(const Tensor&)>;

void add_unary(Rules& rules, std::string_view names, const Unary& formula) {
  rules.add(names, [formula](const Arguments& args) { return formula(args.promoted("self")); });
}

void add_predicate(Rules& rules, std::string_view names, const Unary& formula) {
  rules.add(names, [formula](const Arguments& args) { return formula(args.self().widened()); });
}

void add_primitive_rules(Rules& rules) {
  for (const Arith arith :
       {Arith::Abs,   Arith::Neg,   Arith::Sqrt,  Arith::Exp,   Arith::Exp2, Arith::Expm1, Arith::Log,
        Arith::Log2,  Arith::Log10, Arith::Log1p, Arith::Sin,   Arith::Cos,  Arith::Tan,   Arith::Asin,
        Arith::Acos,  Arith::Atan,  Arith::Sinh,  Arith::Cosh,  Arith::Tanh, Arith::Asinh, Arith::Acosh,
        Arith::Atanh, Arith::Erf,   Arith::Erfc,  Arith::Lgamma}) {
    add_unary(rules, fmt::format("{0} prims.{0}", info(arith).name),
              [arith](const Tensor& x) { return elementwise(arith, {x}); });
  }
  for (const Arith arith : {Arith::Floor, Arith::Ceil, Arith::Trunc, Arith::Round}) {
    add_unary(rules, fmt::format("{0} prims.{0}", info(arith).name),
              [arith](const Tensor& x) { return is_integer(x.dtype()) ? x : elementwise(arith, {x}); });
  }
}

Tensor sign(const Tensor& x) { return x.dtype() == DType::Bool ? x : (x > 0).to(x.dtype()) - (x < 0).to(x.dtype()); }

Tensor round_to_decimals(const Arguments& args) {
  const Tensor x = args.promoted("self");
  const int64_t decimals = args.integer("decimals");
  const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  if (decimals < 0) return elementwise(Arith::Round, {x / scale}) * scale;
  return elementwise(Arith::Round, {x * scale}) / scale;
}

Tensor nan_to_num(const Arguments& args) {
  const Tensor x = args.promoted("self");
  if (!is_float(x.dtype())) return x;
  const auto replacement = [&](std::string_view name, double absent) {
    return args.has(name) ? args.promoted(name) : literal(x, absent);
  };
  const double largest = largest_finite(args.dtype());
  const Tensor above = where(eq(x, kInfinity), replacement("posinf", largest), x);
  const Tensor finite = where(eq(x, -kInfinity), replacement("neginf", -largest), above);
  return where(is_nan(x), replacement("nan", 0), finite);
}

Tensor logit(const Arguments& args) {
  Tensor x = args.promoted("self");
  if (args.has("eps")) {
    const Tensor low = args.scalar("eps", args.dtype()).widened();
    const Tensor high = (1 - low).rounded(args.dtype());
    x = where(low < 0, x, where(x < low, low, where(x > high, high, x)));
  }
  return log((x / (1 - x).rounded(args.dtype())).rounded(args.dtype()));
}

Results frexp(const Arguments& args) {
  const Tensor x = args.promoted("self");
  require_float(args.self());
  const auto [mantissa, exponent] = args.builder().frexp(x.value());
  return {x.with(mantissa), x.with(exponent)};
}

}  // namespace

void add_pointwise_rules(Rules& rules) {
  add_primitive_rules(rules);
  add_unary(rules, "bitwise_not logical_not", [](const Tensor& x) { return ~x; });
  add_unary(rules, "reciprocal", [](const Tensor& x) { return 1 / x; });
  add_unary(rules, "rsqrt", [](const Tensor& x) { return 1 / sqrt(x); });
  add_unary(rules, "sign sgn", sign);
  add_unary(rules, "frac", [](const Tensor& x) { return x - elementwise(Arith::Trunc, {x}); });
  add_unary(rules, "deg2rad", [](const Tensor& x) { return x * (pi / 180); });
  add_unary(rules, "rad2deg", [](const Tensor& x) { return x * (180 / pi); });
  add_unary(rules, "angle", [](const Tensor& x) { return where(is_nan(x), x, where(sign_bit(x), literal(x, pi), 0)); });
  add_unary(rules, "sinc", [](const Tensor& x) {
    const Tensor angle = x * pi;
    return where(eq(x, 0), 1, sin(angle) / angle);
  });
  rules.add("round.decimals", round_to_decimals);
  rules.add("nan_to_num", nan_to_num);
  rules.add("logit", logit);
  rules.add("frexp.Tensor", frexp);

  add_predicate(rules, "isnan", is_nan);
  add_predicate(rules, "isinf", is_infinite);
  add_predicate(rules, "prims.isfinite", is_finite);
  add_predicate(rules, "isposinf", [](const Tensor& x) { return is_infinite(x) & (x > 0); });
  add_predicate(rules, "isneginf", [](const Tensor& x) { return is_infinite(x) & (x < 0); });
  add_predicate(rules, "signbit", sign_bit);
}

}  // namespace spotweld::aten
