// Elementwise operators on complex numbers.
#include <numbers>

#include "aten/complex/rules.h"

namespace spotweld::aten::complex {
namespace {

void add_function(Rules& rules, std::string_view names, Complex (*function)(const Complex&)) {
  rules.add(names, [function](const Arguments& args) { return result(args, function(argument(args, "self"))); });
}

bool is_known_as(const Complex& z, double value) {
  const std::optional<Scalar> real = z.real.constant();
  const std::optional<Scalar> imag = z.imag.constant();
  return real && imag && real->as_float() == value && imag->as_float() == 0;
}

Complex weighted(const Arguments& args, std::string_view weight, const Complex& z) {
  if (!args.has(weight)) return z;
  const Complex factor = argument(args, weight);
  return is_known_as(factor, 1) ? z : factor * z;
}

Rules::Rule sum_of(std::string_view first, std::string_view second, bool subtract) {
  return [=](const Arguments& args) {
    const auto is_bool = [&](std::string_view name) {
      return !is_complex_argument(args, name) && args.tensor(name).dtype() == DType::Bool;
    };
    if (subtract && (is_bool(first) || is_bool(second))) fail(ErrorKind::Unsupported, "eager does not subtract bools");
    const Complex a = argument(args, first);
    const Complex b = weighted(args, "alpha", argument(args, second));
    return result(args, subtract ? a - b : a + b);
  };
}

Tensor quotient(const Arguments& args) {
  if (!args.text("rounding_mode").empty()) fail(ErrorKind::Unsupported, "complex numbers have no order to round by");
  const Complex a = argument(args, "self");
  return result(args, a / argument(args, "other"));
}

// Eager computes these powers without a logarithm.
Complex raised_to_number(const Complex& z, const Complex& exponent) {
  if (is_known_as(exponent, 0)) return constant_like(z, 1);
  if (is_known_as(exponent, 1)) return z;
  if (is_known_as(exponent, 2)) return z * z;
  if (is_known_as(exponent, 3)) return z * z * z;
  if (is_known_as(exponent, -1)) return reciprocal(z);
  if (is_known_as(exponent, -2)) return reciprocal(z * z);
  if (is_known_as(exponent, 0.5)) return sqrt(z);
  if (is_known_as(exponent, -0.5)) return reciprocal(sqrt(z));
  if (!exponent.real.constant()) fail(ErrorKind::Unsupported, "its exponent is not known when compiling");
  return pow(z, exponent);
}

Tensor interpolate(const Arguments& args) {
  require_result_dtype(args, {"self", "end"});
  const Complex start = argument(args, "self");
  const Complex end = argument(args, "end");
  const Complex weight = argument(args, "weight");
  const Tensor near_start = magnitude(weight) < 0.5;
  const Complex step{where(near_start, weight.real, weight.real - 1), weight.imag};
  return result(args, choose(near_start, start, end) + step * (end - start));
}

Tensor are_equal(const Arguments& args) {
  const DType common = RealCall(args, "self other", real_part).arguments().common_dtype({"self", "other"});
  if (is_half(common)) fail(ErrorKind::Unsupported, "it compares complex numbers of half precision");
  const Complex a = argument(args, "self", common);
  const Complex b = argument(args, "other", common);
  return eq(a.real, b.real) & eq(a.imag, b.imag);
}

Rules::Rule from_two_reals(std::string_view first, std::string_view second,
                           Complex (*make)(const Tensor&, const Tensor&)) {
  return [=](const Arguments& args) {
    for (const std::string_view name : {first, second}) {
      if (args.operand(name).own.type.dtype != part_type(args.dtype())) {
        fail(ErrorKind::Unsupported, "its argument '{}' is not of dtype {}", name, name_of(part_type(args.dtype())));
      }
    }
    return result(args, make(args.tensor(first), args.tensor(second)));
  };
}

// These also take real tensors. A view that eager conjugates or negates lazily is computed like any other value.
void add_sign_rules(Rules& rules) {
  rules.add("_conj _conj_copy _conj_physical conj_physical prims.conj_physical", [](const Arguments& args) {
    return is_complex(args.dtype()) ? result(args, conj(argument(args, "self"))) : args.self();
  });
  rules.add("_neg_view _neg_view_copy", [](const Arguments& args) {
    return is_complex(args.dtype()) ? result(args, -argument(args, "self")) : -args.self().widened();
  });
}

void add_function_rules(Rules& rules) {
  using Z = const Complex&;
  using Function = Complex (*)(Z);
  const std::initializer_list<std::pair<const char*, Function>> functions = {
      {"sqrt", sqrt}, {"exp", exp},   {"expm1", expm1}, {"log", log},     {"log1p", log1p}, {"sin", sin},
      {"cos", cos},   {"tan", tan},   {"sinh", sinh},   {"cosh", cosh},   {"tanh", tanh},   {"asin", asin},
      {"acos", acos}, {"atan", atan}, {"asinh", asinh}, {"acosh", acosh}, {"atanh", atanh}};
  for (const auto& [name, function] : functions) add_function(rules, fmt::format("{0} prims.{0}", name), function);
  add_function(rules, "neg prims.neg", [](Z z) { return -z; });
  add_function(rules, "reciprocal", reciprocal);
  add_function(rules, "rsqrt", [](Z z) { return reciprocal(sqrt(z)); });
  add_function(rules, "exp2 prims.exp2", [](Z z) { return exp(scaled(z, std::numbers::ln2)); });
  add_function(rules, "log2 prims.log2", [](Z z) { return scaled(log(z), std::numbers::log2e); });
  add_function(rules, "log10 prims.log10", [](Z z) { return scaled(log(z), std::numbers::log10e); });
  add_function(rules, "sigmoid", [](Z z) { return reciprocal(constant_like(z, 1) + exp(-z)); });
  add_function(rules, "sgn", [](Z z) {
    const Tensor radius = magnitude(z);
    return z.map([&](const Tensor& part) { return where(eq(radius, 0), 0, part / radius); });
  });
  add_function(rules, "sinc", [](Z z) {
    const Complex turn = scaled(z, std::numbers::pi);
    return choose(is_nonzero(z), sin(turn) / turn, constant_like(z, 1));
  });
}

}  // namespace

void add_elementwise_rules(Rules& rules) {
  using Args = const Arguments&;
  using X = const Tensor&;
  add_sign_rules(rules);
  add_function_rules(rules);
  rules.add("complex", from_two_reals("real", "imag", [](X real, X imag) { return Complex{real, imag}; }));
  rules.add("polar",
            from_two_reals("abs", "angle", [](X radius, X turn) { return scaled({cos(turn), sin(turn)}, radius); }));
  rules.add("abs prims.abs", [](Args args) { return magnitude(argument(args, "self")); });
  rules.add("angle", [](Args args) { return angle(argument(args, "self")); });

  rules.add("add.Tensor add.Scalar prims.add", sum_of("self", "other", false));
  rules.add("sub.Tensor sub.Scalar prims.sub", sum_of("self", "other", true));
  rules.add("rsub.Tensor rsub.Scalar", sum_of("other", "self", true));
  rules.add("mul.Tensor mul.Scalar prims.mul", [](Args args) {
    const Complex a = argument(args, "self");
    return result(args, a * argument(args, "other"));
  });
  rules.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode prims.div", quotient);
  rules.add("pow.Tensor_Scalar", [](Args args) {
    const Complex base = argument(args, "self");
    return result(args, raised_to_number(base, argument(args, "exponent")));
  });
  rules.add("pow.Tensor_Tensor pow.Scalar", [](Args args) {
    const Complex base = argument(args, "self");
    return result(args, pow(base, argument(args, "exponent")));
  });
  rules.add("lerp.Scalar lerp.Tensor", interpolate);
  for (const bool divides : {false, true}) {
    rules.add(divides ? "addcdiv" : "addcmul", [divides](Args args) {
      const Complex a = weighted(args, "value", argument(args, "tensor1"));
      const Complex b = argument(args, "tensor2");
      const Complex term = divides ? a / b : a * b;
      return result(args, argument(args, "self") + term);
    });
  }

  rules.add("eq.Tensor eq.Scalar prims.eq", are_equal);
  rules.add("ne.Tensor ne.Scalar prims.ne", [](Args args) { return ~are_equal(args); });
  for (const bool any : {true, false}) {
    rules.add(any ? "isnan isinf" : "prims.isfinite", [any](Args args) {
      const Tensor real = RealCall(args, "self", real_part).run()[0];
      const Tensor imag = RealCall(args, "self", imaginary_part).run()[0];
      return any ? real | imag : real & imag;
    });
  }
  rules.add("nan_to_num", [](Args args) {
    const Tensor real = RealCall(args, "self", real_part).run()[0];
    return join({real, RealCall(args, "self", imaginary_part).run()[0]});
  });
  rules.add(
      "logical_not logical_and logical_or logical_xor any any.dim any.dims all all.dim all.dims count_nonzero "
      "count_nonzero.dim_IntList nonzero",
      [](Args args) { return RealCall(args, "self other", is_nonzero).run(); });
}

}  // namespace spotweld::aten::complex
