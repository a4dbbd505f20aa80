// Random draws, with eager's distributions but not its bit stream.
#include <cmath>
#include <limits>
#include <numbers>

#include "aten/rules.h"

namespace spotweld::aten {
namespace {

// The lowest of `bits` as a number in [0, 1) that `dtype` holds exactly, so that no rounding can make it 1.
Tensor fraction(const Tensor& bits, DType dtype) {
  const int digits = traits_of(dtype).digits;
  const Tensor word = dtype == DType::F64 ? bits : bits.to(DType::I32);
  return (word & ((int64_t{1} << digits) - 1)).to(arithmetic_type(dtype)) * std::ldexp(1.0, -digits);
}

Tensor uniform(const Arguments& args, DType dtype) {
  if (!is_float(dtype)) fail(ErrorKind::Unsupported, "it is not defined for {}", name_of(dtype));
  return fraction(args.random_bits(args.shape()), dtype);
}

// In (0, 1), for formulas that take its logarithm.
Tensor open_uniform(const Arguments& args, Shape shape) {
  return fraction(args.random_bits(std::move(shape)) | 1, DType::F64);
}

// By the Box-Muller transform. One draw has bits enough for both numbers of an F32 result.
Tensor standard_normal(const Arguments& args) {
  const DType dtype = arithmetic_type(args.dtype());
  if (!is_float(dtype)) fail(ErrorKind::Unsupported, "it is not defined for {}", name_of(dtype));
  const Tensor bits = args.random_bits(args.shape());
  const Tensor more = dtype == DType::F64 ? args.random_bits(args.shape()) : bits >> 32;
  return sqrt(log(1 - fraction(bits, dtype)) * -2) * cos(fraction(more, dtype) * (2 * std::numbers::pi));
}

Tensor required(const Tensor& parameter, const Tensor& ok, const char* message) {
  return check(parameter, ok, ErrorKind::Runtime, message);
}

Tensor normal(const Arguments& args) {
  const Tensor deviation = args.parameter("std");
  return fma(standard_normal(args), required(deviation, deviation >= 0, "normal expects std >= 0.0"),
             args.parameter("mean"));
}

Tensor uniform_between(const Arguments& args) {
  const Tensor low = args.promoted("from");
  const Tensor high = args.promoted("to");
  const Tensor width = required(high - low, low <= high, "uniform_ expects to return a [from, to) range");
  const Tensor value = fma(uniform(args, args.dtype()), width, low).rounded(args.dtype());
  return where(eq(value, high), low, value);
}

Tensor trial(const Arguments& args, const Tensor& chance) {
  const Tensor p = chance.to(chance.rank() > 0 && chance.dtype() == DType::F64 ? DType::F64 : DType::F32);
  return uniform(args, p.dtype()) < required(p, (p >= 0) & (p <= 1), "expected a probability in [0, 1]");
}

Results dropout(const Arguments& args) {
  const Tensor x = args.promoted("input");
  require_float(x);
  if (args.integer("train", 1) == 0) return {x, full(args.builder(), Scalar::of_int(DType::Bool, 1))};
  const Tensor kept = 1 - args.tensor("p").to(DType::F64);
  const Tensor mask = trial(args, kept);
  return {x * mask.to(x.dtype()) * where(eq(kept, 0), 0, 1 / kept).to(x.dtype()), mask};
}

// The largest integer up to which `dtype` holds them all.
int64_t largest_integer(DType dtype) {
  return is_float(dtype) ? int64_t{1} << traits_of(dtype).digits : Scalar::highest(dtype).as_int();
}

// Uniform in [low, last]. As in eager, the remainder of 64 random bits leaves a bias of up to the range over 2^64.
Tensor integers_between(const Arguments& args, int64_t low, int64_t last) {
  const int64_t largest = largest_integer(args.dtype());
  if (is_float(args.dtype()) && (last > largest || low < -largest)) {
    fail(ErrorKind::Unsupported, "its range has integers that {} lacks", name_of(args.dtype()));
  }
  if (last > largest || low < Scalar::lowest(args.dtype()).as_int()) {
    fail(ErrorKind::Runtime, "the range of random integers is out of bounds for {}", name_of(args.dtype()));
  }
  const uint64_t span = static_cast<uint64_t>(last) - static_cast<uint64_t>(low);
  const Tensor bits = args.random_bits(args.shape());
  if ((span & (span + 1)) == 0) return (bits & span) + low;
  if (span >> 62 != 0) fail(ErrorKind::Unsupported, "its range has more than 2^62 integers");
  return elementwise(Arith::Rem, {bits & std::numeric_limits<int64_t>::max(), span + 1}) + low;
}

Rules::Rule integers(std::string_view low_name, std::string_view high_name) {
  return [low_name, high_name](const Arguments& args) {
    const int64_t low = args.integer(low_name, 0);
    if (!args.has(high_name)) return integers_between(args, low, largest_integer(args.dtype()));
    const int64_t high = args.integer(high_name);
    if (low >= high)
      fail(ErrorKind::Runtime, "random_ expects 'from' to be less than 'to', but got {} >= {}", low, high);
    return integers_between(args, low, high - 1);
  };
}

Tensor multinomial(const Arguments& args) {
  require_float(args.self());
  const Tensor given = args.self().to(DType::F64);
  const int axis = given.rank() - 1;
  const Tensor total = sum(given, {axis});
  const Tensor weights = required(given, (given >= 0) & is_finite(total) & (total > 0),
                                  "probability tensor contains either `inf`, `nan` or element < 0, or sums to 0");
  if (args.flag("replacement")) {
    const Tensor bounds = accumulate(op::Reduction::Sum, weights, axis);
    const Tensor draws = open_uniform(args, args.shape()) * bounds.slice(axis, given.size(axis) - 1, 1);
    return search(bounds, draws, false);
  }
  // A race of exponential clocks, each running at its weight's rate.
  const Expr count = args.size("num_samples");
  args.builder().require(count, given.size(axis),
                         {ErrorKind::Runtime, "cannot sample more than the categories without replacement"});
  const Tensor speeds = weights / -log(open_uniform(args, given.shape()));
  if (count == 1) return arg_reduce(op::Reduction::ArgMax, speeds, {axis}).position;
  return argsort(speeds, {axis, true, op::Ordering::Top, count}).slice(axis, 0, count);
}

Results randomized_relu(const Arguments& args) {
  const Tensor x = args.promoted("self");
  require_float(x);
  const Tensor low = args.parameter("lower");
  const Tensor high = args.parameter("upper");
  if (!args.flag("training")) return {where(x > 0, x, x * ((low + high) / 2)), args.tensor("noise")};
  const Tensor slope = where(x <= 0, fma(uniform(args, x.dtype()), high - low, low), 1);
  return {x * slope, slope};
}

}  // namespace

void add_random_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("rand rand.generator rand_like rand_like.generator", [](Args args) { return uniform(args, args.dtype()); });
  rules.add("uniform", uniform_between);
  rules.add("randn randn.generator randn_like randn_like.generator", standard_normal);
  rules.add("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float normal_functional",
            normal);
  rules.add("log_normal", [](Args args) { return exp(normal(args)); });
  rules.add(
      "randint randint.low randint.generator randint.low_generator randint_like randint_like.low_dtype "
      "randint_like.generator randint_like.low_generator_dtype",
      integers("low", "high"));
  rules.add("random random.from random.to", integers("from", "to"));
  rules.add("randperm randperm.generator", [](Args args) { return argsort(args.random_bits(args.shape()), {}); });
  rules.add("bernoulli", [](Args args) {
    require_float(args.self());
    return trial(args, args.self());
  });
  rules.add("bernoulli.p bernoulli.Tensor", [](Args args) { return trial(args, args.tensor("p")); });
  rules.add("native_dropout", dropout);
  rules.add("multinomial", multinomial);
  rules.add("rrelu_with_noise_functional", randomized_relu);
  rules.add("exponential", [](Args args) {
    const Tensor rate = args.tensor("lambd").to(DType::F64);
    return -log(open_uniform(args, args.shape())) / required(rate, rate > 0, "exponential_ expects lambda > 0.0");
  });
  rules.add("geometric", [](Args args) {
    const Tensor p = args.tensor("p").to(DType::F64);
    const Tensor rate = log1p(-required(p, (p > 0) & (p < 1), "geometric_ expects p to be in (0, 1)"));
    return elementwise(Arith::Ceil, {log(open_uniform(args, args.shape())) / rate});
  });
  rules.add("cauchy", [](Args args) {
    const Tensor scale = args.tensor("sigma").to(DType::F64);
    const Tensor slope = elementwise(Arith::Tan, {(open_uniform(args, args.shape()) - 0.5) * std::numbers::pi});
    return fma(slope, required(scale, scale > 0, "cauchy_ expects sigma > 0.0"), args.tensor("median").to(DType::F64));
  });
}

}  // namespace spotweld::aten
