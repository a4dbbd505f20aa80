// Python's arithmetic on numbers that are known only at run time. Integers have 64 bits, and one that needs more is a
// fault.
#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;

void add_operator(Rules& rules, std::string_view name, const Binary& formula) {
  rules.add(name.starts_with("torch.") ? std::string(name) : fmt::format("operator.{}", name),
            [formula](const Arguments& args) {
              const Tensor a = args.tensor("a");
              const Tensor b = args.tensor("b");
              const DType common = promote(promote(a.dtype(), b.dtype()), promote(args.dtype(), DType::I64));
              return formula(a.to(common), b.to(common));
            });
}

// Unlike tensors, Python's floats cannot be divided by zero either.
Tensor divisor(const Tensor& b) { return check(b, ne(b, 0), ErrorKind::Runtime, "ZeroDivisionError"); }

Tensor modulo(const Tensor& a, const Tensor& b) {
  const Tensor rest = remainder(a, divisor(b));
  return is_float(rest.dtype()) ? copysign(rest, b) : rest;
}

Tensor fitting(const Tensor& result, const Tensor& fits) {
  return check(result, fits, ErrorKind::Runtime, "a Python int in a compiled branch or loop needs more than 64 bits");
}

// `result`, which has wrapped around if it is an integer far from `estimate`, the same in F64.
Tensor in_range(const Tensor& result, const Tensor& estimate) {
  if (is_float(result.dtype())) return result;
  return fitting(result, abs(result.to(DType::F64) - estimate) < 0x1p62);
}

Binary without_overflow(const Binary& formula) {
  return [formula](const Tensor& a, const Tensor& b) {
    return in_range(formula(a, b), formula(a.to(DType::F64), b.to(DType::F64)));
  };
}

// `result` of a function of floats. Where C gives NaN or infinity for finite operands, Python raises.
Tensor without_range_error(const Tensor& result, const Tensor& has_finite_operands) {
  return check(result, is_finite(result) | ~has_finite_operands, ErrorKind::Runtime, "OverflowError: math range error");
}

Tensor in_domain(const Tensor& x, const Tensor& is_outside) {
  return check(x, ~is_outside, ErrorKind::Value, "math domain error");
}

Tensor power(const Tensor& a, const Tensor& b) {
  if (!is_float(a.dtype())) {
    const Tensor exponent = check(b, b >= 0, ErrorKind::Runtime, "a negative power of a Python int is no int");
    return in_range(integer_power(a, exponent), pow(a.to(DType::F64), exponent.to(DType::F64)));
  }
  const Tensor finite = is_finite(a) & is_finite(b);
  const Tensor base = check(a, ~(eq(a, 0) & (b < 0) & finite), ErrorKind::Runtime, "ZeroDivisionError");
  const Tensor result = pow(base, b);
  const Tensor is_real = ~(is_nan(result) & finite);
  return without_range_error(check(result, is_real, ErrorKind::Runtime, "a power of a Python float is complex"),
                             finite);
}

Tensor shift_count(const Tensor& b) { return check(b, b >= 0, ErrorKind::Value, "negative shift count"); }

Tensor shifted_left(const Tensor& a, const Tensor& b) {
  const Tensor count = shift_count(b);
  const Tensor result = a << count;
  return fitting(result, eq(result >> count, a));
}

Tensor to_integer(Arith rounding, const Tensor& x) {
  if (!is_float(x.dtype())) return x;
  const Tensor number = check(x, ~is_nan(x), ErrorKind::Value, "cannot convert float NaN to integer");
  const Tensor whole = elementwise(rounding, {number});
  return fitting(whole.to(DType::I64), is_nan(x) | ((whole >= -0x1p63) & (whole < 0x1p63)));
}

// Python rounds the exact value, so the error of scaling decides what looks like a tie.
Tensor to_decimals(const Tensor& x, int64_t digits) {
  constexpr int64_t kMostDigits = 22;  // Higher powers of ten are inexact in F64.
  if (digits < 0 || digits > kMostDigits) fail(ErrorKind::Unsupported, "it rounds a number to {} digits", digits);
  if (!is_float(x.dtype())) return x;
  double scale = 1;
  for (int64_t k = 0; k < digits; ++k) scale *= 10;
  const Tensor scaled = x * scale;
  const Tensor error = fma(x, scale, -scaled);
  const Tensor even = elementwise(Arith::Round, {scaled});
  const Tensor nearest = where(eq(abs(scaled - even), 0.5) & ne(error, 0), scaled + copysign(0.5, error), even);
  return where(abs(scaled) < 0x1p53, copysign(nearest / scale, x), x);
}

void add_rounding_rules(Rules& rules) {
  for (const auto& [name, rounding] :
       {std::pair{"math.trunc", Arith::Trunc}, {"math.floor", Arith::Floor}, {"math.ceil", Arith::Ceil}}) {
    rules.add(name, [rounding](const Arguments& args) { return to_integer(rounding, args.tensor("a")); });
  }
  rules.add("builtins.round", [](const Arguments& args) {
    const Tensor x = args.tensor("a");
    return args.has("b") ? to_decimals(x, args.integer("b")) : to_integer(Arith::Round, x);
  });
}

// The functions of the `math` module that PyTorch can trace.
void add_function_rules(Rules& rules) {
  using Test = std::function<Tensor(const Tensor&)>;
  const auto add = [&](Arith function, const Test& is_outside = {}) {
    rules.add(fmt::format("torch._sym_{}", info(function).name), [=](const Arguments& args) {
      const Tensor x = args.promoted("a");
      if (is_outside) return elementwise(function, {in_domain(x, is_outside(x))});
      return without_range_error(elementwise(function, {x}), is_finite(x));
    });
  };
  add(Arith::Sqrt, [](const Tensor& x) { return x < 0; });
  add(Arith::Log2, [](const Tensor& x) { return x <= 0; });
  for (const Arith function : {Arith::Sin, Arith::Cos, Arith::Tan}) add(function, is_infinite);
  for (const Arith function : {Arith::Asin, Arith::Acos}) add(function, [](const Tensor& x) { return abs(x) > 1; });
  for (const Arith function : {Arith::Atan, Arith::Sinh, Arith::Cosh, Arith::Tanh}) add(function);
}

}  // namespace

void add_number_rules(Rules& rules) {
  using Number = const Tensor&;
  const Binary add = without_overflow([](Number a, Number b) { return a + b; });
  rules.add("_local_scalar_dense", [](const Arguments& args) { return args.self(); });
  rules.add("_assert_async _assert_async.msg", [](const Arguments& args) {
    const Tensor ok = args.self().to(DType::Bool);
    if (ok.count() != 1) fail(ErrorKind::Unsupported, "it asserts a tensor that has not exactly one element");
    check(ok, ok, ErrorKind::Runtime,
          args.has("assert_msg") ? args.text("assert_msg") : "Expected Tensor with single nonzero value, but got zero");
    return std::vector<Tensor>{};
  });
  rules.add("operator.float operator.pos", [](const Arguments& args) { return args.tensor("a"); });
  rules.add("operator.neg",
            [](const Arguments& args) { return in_range(-args.promoted("a"), -args.tensor("a").to(DType::F64)); });
  rules.add("operator.abs", [](const Arguments& args) {
    return in_range(abs(args.promoted("a")), abs(args.tensor("a").to(DType::F64)));
  });
  add_operator(rules, "add", add);
  add_operator(rules, "sub", without_overflow([](Number a, Number b) { return a - b; }));
  add_operator(rules, "mul", without_overflow([](Number a, Number b) { return a * b; }));
  add_operator(rules, "truediv", [](Number a, Number b) { return a / divisor(b); });
  add_operator(rules, "floordiv", [](Number a, Number b) { return floor_divide(a, divisor(b), a.dtype()); });
  add_operator(rules, "mod", modulo);
  add_operator(rules, "pow", power);
  add_operator(rules, "eq", [](Number a, Number b) { return eq(a, b); });
  add_operator(rules, "ne", [](Number a, Number b) { return ne(a, b); });
  add_operator(rules, "lt", [](Number a, Number b) { return a < b; });
  add_operator(rules, "le", [](Number a, Number b) { return a <= b; });
  add_operator(rules, "gt", [](Number a, Number b) { return a > b; });
  add_operator(rules, "ge", [](Number a, Number b) { return a >= b; });
  add_operator(rules, "and_", [](Number a, Number b) { return a & b; });
  add_operator(rules, "or_", [](Number a, Number b) { return a | b; });
  add_operator(rules, "xor", [](Number a, Number b) { return a ^ b; });
  add_operator(rules, "lshift", shifted_left);
  add_operator(rules, "rshift", [](Number a, Number b) { return a >> shift_count(b); });
  add_operator(rules, "torch.sym_max", [](Number a, Number b) { return where(b > a, b, a); });
  add_operator(rules, "torch.sym_min", [](Number a, Number b) { return where(b < a, b, a); });
  rules.add("torch.sym_not", [](const Arguments& args) { return ~args.promoted("a"); });
  rules.add("torch.sym_ite",
            [](const Arguments& args) { return where(args.tensor("a"), args.promoted("b"), args.promoted("c")); });
  rules.add("torch.sym_sum", [add](const Arguments& args) {
    Tensor total = full(args.builder(), Scalar::of_int(args.dtype(), 0));
    for (const Tensor& term : args.tensors("a")) total = add(total, term.to(args.dtype()));
    return total;
  });
  add_rounding_rules(rules);
  add_function_rules(rules);
}

}  // namespace spotweld::aten
