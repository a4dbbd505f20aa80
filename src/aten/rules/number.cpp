// Python's arithmetic on numbers that are known only at run time. Integers have 64 bits, as PyTorch's symbolic ones do.
#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;

void add_operator(Rules& rules, std::string_view name, const Binary& formula) {
  rules.add(fmt::format("operator.{}", name), [formula](const Arguments& args) {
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

}  // namespace

void add_number_rules(Rules& rules) {
  using Number = const Tensor&;
  rules.add("_local_scalar_dense", [](const Arguments& args) { return args.self(); });
  rules.add("_assert_async _assert_async.msg", [](const Arguments& args) {
    args.assert_that(args.self(), args.has("assert_msg") ? args.text("assert_msg")
                                                         : "Expected Tensor with single nonzero value, but got zero");
    return std::vector<Tensor>{};
  });
  rules.add("operator.float", [](const Arguments& args) { return args.tensor("a"); });
  rules.add("operator.neg", [](const Arguments& args) { return -args.promoted("a"); });
  rules.add("operator.abs", [](const Arguments& args) { return abs(args.promoted("a")); });
  add_operator(rules, "add", [](Number a, Number b) { return a + b; });
  add_operator(rules, "sub", [](Number a, Number b) { return a - b; });
  add_operator(rules, "mul", [](Number a, Number b) { return a * b; });
  add_operator(rules, "truediv", [](Number a, Number b) { return a / divisor(b); });
  add_operator(rules, "floordiv", [](Number a, Number b) { return floor_divide(a, divisor(b), a.dtype()); });
  add_operator(rules, "mod", modulo);
  add_operator(rules, "pow", [](Number a, Number b) { return is_float(a.dtype()) ? pow(a, b) : integer_power(a, b); });
  add_operator(rules, "eq", [](Number a, Number b) { return eq(a, b); });
  add_operator(rules, "ne", [](Number a, Number b) { return ne(a, b); });
  add_operator(rules, "lt", [](Number a, Number b) { return a < b; });
  add_operator(rules, "le", [](Number a, Number b) { return a <= b; });
  add_operator(rules, "gt", [](Number a, Number b) { return a > b; });
  add_operator(rules, "ge", [](Number a, Number b) { return a >= b; });
}

}  // namespace spotweld::aten
