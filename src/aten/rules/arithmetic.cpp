// Elementwise operators with two or more operands.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;

bool is_one(const Tensor& x) {
  const auto known = x.constant();
  return known && known->as_float() == 1;
}

// a + alpha * b or a - alpha * b, with the fused multiply-add of eager's vector code.
Tensor add_scaled(const Arguments& args, std::string_view first, std::string_view second, bool subtract) {
  const Tensor a = args.promoted(first);
  const Tensor b = args.promoted(second);
  if (subtract && (args.tensor(first).dtype() == DType::Bool || args.tensor(second).dtype() == DType::Bool)) {
    fail(ErrorKind::Unsupported, "eager does not subtract bools");
  }
  if (!args.has("alpha")) return subtract ? a - b : a + b;
  if (is_float(args.tensor("alpha").dtype()) && !is_float(args.dtype())) {
    fail(ErrorKind::Runtime, "For integral input tensors, argument alpha must not be a floating point number.");
  }
  const Tensor alpha = args.scalar("alpha", args.dtype()).widened();
  if (is_one(alpha)) return subtract ? a - b : a + b;
  return fma(b, subtract ? -alpha : alpha, a);
}

// Eager multiplies and divides half types by a lone value without first rounding it.
bool has_lone_factor(const Arguments& args) { return args.tensor("other").count() == 1; }

Tensor factor(const Arguments& args) {
  return has_lone_factor(args) ? args.parameter("other") : args.promoted("other");
}

Tensor divide(const Arguments& args, const std::string& rounding) {
  const Tensor a = args.promoted("self");
  const Tensor b = factor(args);
  const DType storage = has_lone_factor(args) ? a.dtype() : args.dtype();
  if (rounding.empty()) return a / b;
  if (rounding == "floor") return floor_divide(a, b, storage);
  if (rounding != "trunc") fail(ErrorKind::Runtime, "rounding_mode must be None, 'trunc' or 'floor'");
  if (is_float(a.dtype())) return elementwise(Arith::Trunc, {(a / b).rounded(storage)});
  return elementwise(Arith::TruncDiv, {a, nonzero_divisor(a, b)});
}

Tensor power(const Tensor& base, const Tensor& exponent) {
  if (base.dtype() == DType::Bool) fail(ErrorKind::Unsupported, "it is not defined for bool");
  return is_float(base.dtype()) ? pow(base, exponent) : integer_power(base, exponent);
}

// Eager computes these powers without pow. For float16 alone it has no such shortcuts but the first two.
std::optional<Tensor> special_power(const Tensor& x, double exponent, DType storage) {
  if (exponent == 0) return literal(x, 1);
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (!is_float(storage) || storage == DType::F16) return std::nullopt;
  if (exponent == 3) return (x * x).rounded(storage) * x;
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return 1 / (x * x).rounded(storage);
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return 1 / sqrt(x);
  return std::nullopt;
}

// Eager keeps all digits of a number in a power of float32. The last ones count, since log(x) multiplies them.
Tensor with_whole_exponent(const Tensor& result, const Tensor& x, const Tensor& exponent) {
  const auto known = exponent.constant();
  if (known && known->as_float() == static_cast<float>(known->as_float())) return result;
  const Tensor lost = exponent.to(DType::F64) - exponent.to(DType::F32).to(DType::F64);
  const Tensor corrected = fma(result, lost.to(DType::F32) * log(x), result);
  return where(is_nan(corrected), result, corrected);
}

Tensor power_of_number(const Arguments& args) {
  const Tensor x = args.promoted("self");
  const Tensor given = args.tensor("exponent");
  const auto known = given.constant();
  if (known) {
    if (const auto special = special_power(x, known->as_float(), args.dtype())) return *special;
  }
  // With float32 eager takes the exponent as a double, so none is too large.
  const bool is_f32 = args.dtype() == DType::F32;
  Tensor result = power(x, is_f32 ? given.to(DType::F32) : args.scalar("exponent", args.dtype()).widened());
  if (!is_float(x.dtype())) {
    if (known && known->as_int() >= 0) return result;
    return check(result, given >= 0, ErrorKind::Runtime, "Integers to negative integer powers are not allowed.");
  }
  if (is_f32) result = with_whole_exponent(result, x, given);
  if (known) return result;
  for (const double exponent : {2.0, 3.0, -2.0, 0.5, -0.5}) {
    const auto special = special_power(x, exponent, args.dtype());
    if (special) result = where(eq(given.to(DType::F64), exponent), *special, result);
  }
  return result;
}

// A number beyond an integer type on the side where it cannot bite is no error.
Tensor clamp_bound(const Arguments& args, std::string_view name, bool lower) {
  if (!args.is_number(name)) return args.promoted(name);
  const auto known = args.tensor(name).constant();
  if (known && is_integer(args.dtype())) {
    const Scalar limit = lower ? Scalar::lowest(args.dtype()) : Scalar::highest(args.dtype());
    if (lower ? known->as_int() < limit.as_int() : known->as_int() > limit.as_int()) return full(args.builder(), limit);
  }
  if (!known && is_integer(args.dtype()) && args.dtype() != DType::I64) {
    const Tensor bound = args.tensor(name).to(DType::I64);
    const int64_t low = Scalar::lowest(args.dtype()).as_int();
    const int64_t high = Scalar::highest(args.dtype()).as_int();
    return check(clamp(bound, low, high).to(args.dtype()), lower ? bound <= high : bound >= low, ErrorKind::Runtime,
                 "a bound of clamp is outside the representable range");
  }
  return args.scalar(name, args.dtype()).widened();
}

Tensor clamp_between(const Arguments& args, std::string_view low, std::string_view high) {
  if (!args.has(low) && !args.has(high)) fail(ErrorKind::Runtime, "At least one of 'min' or 'max' must not be None");
  Tensor x = args.promoted("self");
  if (args.has(low)) x = maximum(x, clamp_bound(args, low, true));
  return args.has(high) ? minimum(x, clamp_bound(args, high, false)) : x;
}

// Optimisers pass these at run time. A test for overflow could then fault, and their updates would not be in place.
Tensor step_size(const Arguments& args, std::string_view name) {
  return args.tensor(name).constant() ? args.scalar(name) : args.parameter(name);
}

// From the nearer end, so that weights of 0 and 1 give the ends exactly.
Tensor lerp(const Arguments& args) {
  const Tensor start = args.promoted("self");
  const Tensor end = args.promoted("end");
  const Tensor weight = args.is_number("weight") ? step_size(args, "weight") : args.promoted("weight");
  const Tensor near_start = abs(weight) < 0.5;
  return fma(where(near_start, weight, weight - 1), end - start, where(near_start, start, end));
}

Tensor times_log(const Tensor& x, const Tensor& y, const Tensor& logarithm) {
  return where(is_nan(y), kNaN, where(eq(x, 0), 0, x * logarithm));
}

Tensor log2_add_exp2(const Tensor& a, const Tensor& b) {
  const Tensor gain = log1p(elementwise(Arith::Exp2, {-abs(a - b)})) * std::numbers::log2e;
  return where(eq(a, b) & is_infinite(a), a, maximum(a, b) + gain);
}

// Euclid's algorithm, unrolled for its worst case: consecutive Fibonacci numbers, each 0.69 bits longer than the last.
Tensor greatest_common_divisor(Tensor a, Tensor b) {
  if (!is_integer(a.dtype())) fail(ErrorKind::Unsupported, "it is not defined for {}", name_of(a.dtype()));
  for (int64_t step = 0; step < 12 * byte_size(a.dtype()); ++step) {
    const Tensor rest = elementwise(Arith::Rem, {a, b});
    a = where(eq(b, 0), a, b);
    b = rest;
  }
  return abs(a);
}

// As in C, a narrow type wraps only after the sign is dropped.
Tensor least_common_multiple(const Tensor& a, const Tensor& b) {
  const DType wide = promote(a.dtype(), DType::I32);
  return abs(elementwise(Arith::TruncDiv, {a, greatest_common_divisor(a, b)}).to(wide) * b.to(wide));
}

Tensor require_mask(const Tensor& mask) {
  if (mask.dtype() != DType::Bool) fail(ErrorKind::Runtime, "the mask must be bool, but got {}", name_of(mask.dtype()));
  return mask;
}

void add_binary(Rules& rules, std::string_view names, const Binary& formula) {
  rules.add(names, [formula](const Arguments& args) {
    const Tensor a = args.promoted("self");
    return formula(a, args.promoted("other"));
  });
}

void add_binary(Rules& rules, std::string_view names, Arith arith) {
  add_binary(rules, names, [arith](const Tensor& a, const Tensor& b) { return elementwise(arith, {a, b}); });
}

void add_comparison(Rules& rules, std::string_view name, Tensor (*compare)(const Operand&, const Operand&)) {
  rules.add(fmt::format("{0}.Tensor {0}.Scalar prims.{0}", name), [compare](const Arguments& args) {
    const DType common = args.common_dtype({"self", "other"});
    const Tensor a = args.self().rounded(common);
    return compare(a, args.tensor("other").rounded(common));
  });
}

void add_bit_rules(Rules& rules) {
  for (const auto& [name, arith] : {std::pair{"and", Arith::And}, {"or", Arith::Or}, {"xor", Arith::Xor}}) {
    add_binary(rules, fmt::format("bitwise_{0}.Tensor bitwise_{0}.Scalar bitwise_{0}.Scalar_Tensor", name), arith);
    add_binary(rules, fmt::format("logical_{}", name), arith);
  }
  for (const auto& [side, arith] : {std::pair{"left", Arith::Shl}, {"right", Arith::Shr}}) {
    add_binary(rules,
               fmt::format("bitwise_{0}_shift.Tensor bitwise_{0}_shift.Tensor_Scalar bitwise_{0}_shift.Scalar_Tensor "
                           "__{1}shift__.Tensor __{1}shift__.Scalar",
                           side, side[0]),
               arith);
  }
}

// Half types step by their own last place, which F32 arithmetic cannot do.
Tensor next_after(const Arguments& args) {
  const Tensor from = args.promoted("self");
  const Tensor to = args.promoted("other");
  if (!is_half(args.dtype())) return elementwise(Arith::NextAfter, {from, to});
  const Tensor bits = from.to(args.dtype()).bitcast(DType::I16);
  const Tensor away = (from < to) ^ (from < 0);
  const Tensor smallest = where(to < 0, literal(bits, -0x7fff), 1);
  const Tensor next = where(eq(from, 0), smallest, where(away, bits + 1, bits - 1)).bitcast(args.dtype()).widened();
  return where(is_nan(from) | is_nan(to), kNaN, where(eq(from, to), to, next));
}

}  // namespace

void add_arithmetic_rules(Rules& rules) {
  rules.add("add.Tensor add.Scalar prims.add",
            [](const Arguments& args) { return add_scaled(args, "self", "other", false); });
  rules.add("sub.Tensor sub.Scalar prims.sub",
            [](const Arguments& args) { return add_scaled(args, "self", "other", true); });
  rules.add("rsub.Tensor rsub.Scalar", [](const Arguments& args) { return add_scaled(args, "other", "self", true); });
  rules.add("mul.Tensor mul.Scalar prims.mul", [](const Arguments& args) {
    const Tensor a = args.promoted("self");
    return a * factor(args);
  });
  rules.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode",
            [](const Arguments& args) { return divide(args, args.text("rounding_mode")); });
  rules.add("prims.div", [](const Arguments& args) { return divide(args, is_float(args.dtype()) ? "" : "trunc"); });
  rules.add("floor_divide floor_divide.Scalar", [](const Arguments& args) { return divide(args, "floor"); });
  add_binary(rules, "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", remainder);
  add_binary(rules, "fmod.Tensor fmod.Scalar",
             [](const Tensor& a, const Tensor& b) { return elementwise(Arith::Rem, {a, nonzero_divisor(a, b)}); });

  rules.add("pow.Tensor_Scalar", power_of_number);
  rules.add("pow.Tensor_Tensor pow.Scalar", [](const Arguments& args) {
    const Tensor base = args.promoted("self");
    return power(base, args.promoted("exponent"));
  });

  add_binary(rules, "maximum", [](const Tensor& a, const Tensor& b) { return maximum(a, b); });
  add_binary(rules, "minimum", [](const Tensor& a, const Tensor& b) { return minimum(a, b); });
  add_binary(rules, "fmax", [](const Tensor& a, const Tensor& b) { return where((a >= b) | is_nan(b), a, b); });
  add_binary(rules, "fmin", [](const Tensor& a, const Tensor& b) { return where((a <= b) | is_nan(b), a, b); });
  rules.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor",
            [](const Arguments& args) { return clamp_between(args, "min", "max"); });
  rules.add("hardtanh", [](const Arguments& args) {
    if (is_float(args.dtype())) return clamp_between(args, "min_val", "max_val");
    const auto bound = [&](std::string_view name) { return args.tensor(name).to(DType::I64); };
    return clamp(args.self().to(DType::I64), bound("min_val"), bound("max_val"));
  });

  add_binary(rules, "gcd", greatest_common_divisor);
  add_binary(rules, "lcm", least_common_multiple);
  add_binary(rules, "atan2", Arith::Atan2);
  add_binary(rules, "hypot", Arith::Hypot);
  add_binary(rules, "copysign.Tensor copysign.Scalar", Arith::CopySign);
  rules.add("nextafter", next_after);
  add_binary(rules, "logaddexp", log_add_exp);
  add_binary(rules, "logaddexp2", log2_add_exp2);
  add_binary(rules, "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other",
             [](const Tensor& x, const Tensor& y) { return times_log(x, y, log(y)); });
  add_binary(rules, "special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
             [](const Tensor& x, const Tensor& y) { return times_log(x, y, log1p(y)); });
  rules.add("heaviside", [](const Arguments& args) {
    require_same_dtype(args.self(), args.tensor("values"));
    const Tensor x = args.promoted("self");
    return where(eq(x, 0), args.promoted("values"), (x > 0).to(x.dtype()));
  });

  rules.add("lerp.Scalar lerp.Tensor", lerp);
  rules.add("addcmul", [](const Arguments& args) {
    const Tensor scaled = step_size(args, "value") * args.promoted("tensor1");
    return fma(scaled, args.promoted("tensor2"), args.promoted("self"));
  });
  rules.add("addcdiv", [](const Arguments& args) {
    const Tensor scaled = step_size(args, "value") * args.promoted("tensor1");
    return args.promoted("self") + scaled / args.promoted("tensor2");
  });

  add_comparison(rules, "eq", eq);
  add_comparison(rules, "ne", ne);
  add_comparison(rules, "lt", operator<);
  add_comparison(rules, "le", operator<=);
  add_comparison(rules, "gt", operator>);
  add_comparison(rules, "ge", operator>=);
  add_bit_rules(rules);

  rules.add("where.self", [](const Arguments& args) {
    const Tensor condition = args.tensor("condition");
    return where(condition.dtype() == DType::U8 ? ne(condition, 0) : require_mask(condition),
                 args.self().to(args.dtype()), args.tensor("other").to(args.dtype()));
  });
  rules.add("masked_fill.Scalar masked_fill.Tensor", [](const Arguments& args) {
    return where(require_mask(args.tensor("mask")), args.scalar("value", args.dtype()), args.self());
  });
}

}  // namespace spotweld::aten
