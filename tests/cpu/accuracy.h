// The error bound of each math function, and how an error is measured.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>
#include <random>

#include "cpu/arith.h"
#include "cpu/executable.h"

namespace spotweld::cpu {

// The bound of an F64 function that is left to the C library: the very result that the library gives.
constexpr double kAsLibrary = 0;

struct Accuracy {
  Arith op;
  double f32_ulp;
  double f64_ulp;
  double (*in_double)(double, double);  // The reference for F32.
  long double (*in_long_double)(long double, long double);
};

#define SPOTWELD_BOUND(op, call, f32_ulp, f64_ulp)                                              \
  Accuracy {                                                                                    \
    Arith::op, f32_ulp, f64_ulp, [](double x, [[maybe_unused]] double y) { return std::call; }, \
        [](long double x, [[maybe_unused]] long double y) { return std::call; }                 \
  }
// clang-format off
constexpr std::array kAccuracy = {
    //                                 F32  F64
    SPOTWELD_BOUND(Exp,    exp(x),      2.0, 1.0),
    SPOTWELD_BOUND(Exp2,   exp2(x),     2.0, 1.0),
    SPOTWELD_BOUND(Expm1,  expm1(x),    2.0, 2.0),
    SPOTWELD_BOUND(Log,    log(x),      2.1, 1.5),
    SPOTWELD_BOUND(Log2,   log2(x),     1.5, 1.5),
    SPOTWELD_BOUND(Log10,  log10(x),    1.5, 1.5),
    SPOTWELD_BOUND(Log1p,  log1p(x),    1.6, 1.6),
    SPOTWELD_BOUND(Pow,    pow(x, y),   0.6, kAsLibrary),
    SPOTWELD_BOUND(Hypot,  hypot(x, y), 0.6, kAsLibrary),
    SPOTWELD_BOUND(Sin,    sin(x),      1.5, 1.5),
    SPOTWELD_BOUND(Cos,    cos(x),      1.5, 1.5),
    SPOTWELD_BOUND(Tan,    tan(x),      2.0, 2.0),
    SPOTWELD_BOUND(Asin,   asin(x),     2.1, 2.1),
    SPOTWELD_BOUND(Acos,   acos(x),     1.5, 1.5),
    SPOTWELD_BOUND(Atan,   atan(x),     2.0, 2.0),
    SPOTWELD_BOUND(Atan2,  atan2(x, y), 2.0, 2.0),
    SPOTWELD_BOUND(Sinh,   sinh(x),     2.0, 2.0),
    SPOTWELD_BOUND(Cosh,   cosh(x),     2.1, 2.1),
    SPOTWELD_BOUND(Tanh,   tanh(x),     2.0, 3.0),
    SPOTWELD_BOUND(Asinh,  asinh(x),    2.0, 2.0),
    SPOTWELD_BOUND(Acosh,  acosh(x),    2.5, 2.5),
    SPOTWELD_BOUND(Atanh,  atanh(x),    2.0, 2.0),
    SPOTWELD_BOUND(Erf,    erf(x),      2.5, 2.0),
    SPOTWELD_BOUND(Erfc,   erfc(x),     0.6, kAsLibrary),
    SPOTWELD_BOUND(Lgamma, lgamma(x),   0.6, kAsLibrary),
};
// clang-format on
#undef SPOTWELD_BOUND

template <class T>
constexpr DType kDTypeOf = sizeof(T) == 4 ? DType::F32 : DType::F64;

// The spacing of T's values at `exact`.
template <class T, class Wide>
Wide last_place(Wide exact) {
  using Limits = std::numeric_limits<T>;
  return std::ldexp(Wide{1}, std::max(std::ilogb(exact), Limits::min_exponent - 1) - (Limits::digits - 1));
}

// Infinite if the sign is wrong, or if only one of the result and the rounded reference is NaN, infinite or zero.
template <class T, class Wide>
double ulp_error(T result, Wide exact) {
  const auto rounded = static_cast<T>(exact);
  if (std::isnan(result) && std::isnan(rounded)) return 0;
  const bool alike = !std::isnan(result) && !std::isnan(rounded) && std::isinf(result) == std::isinf(rounded) &&
                     (result == 0) == (rounded == 0) && std::signbit(result) == std::signbit(rounded);
  if (!alike) return std::numeric_limits<double>::infinity();
  return std::isinf(result) ? 0 : static_cast<double>(std::abs(result - exact) / last_place<T>(exact));
}

struct WorstCase {
  double ulp = 0;
  double x = 0;
  double y = 0;
  void consider(const WorstCase& other) {
    if (other.ulp > ulp) *this = other;
  }
};

// One function, compiled to run on arrays whose length is a multiple of `lanes`.
template <class T>
class MathKernel {
 public:
  MathKernel(const Target& target, Arith op, int lanes)
      : lanes_(lanes), code_(target, [&](Function& f) {
          f.loop(f.first_task(), f.end_task(), [&](const Vec& i) {
            std::vector<Vec> operands(info(op).operands);
            for (int k = 0; k < info(op).operands; ++k) {
              operands[k] = f.load(f.buffer(k, kDTypeOf<T>, true) + i * lanes, lanes);
            }
            f.store(f.buffer(2, kDTypeOf<T>, false) + i * lanes, emit_arith(op, operands, kDTypeOf<T>)[0]);
          });
        }) {}

  void operator()(std::vector<T>& x, std::vector<T>& y, std::vector<T>& result) const {
    result.resize(x.size());
    code_({x.data(), y.data(), result.data()}, std::ssize(x) / lanes_);
  }

 private:
  int lanes_;
  Executable code_;
};

// A mixture of all bit patterns, everyday numbers, and the neighbourhoods where functions are delicate.
template <class T>
T draw(std::mt19937_64& random) {
  const double unit = static_cast<double>(static_cast<int64_t>(random())) * 0x1p-63;
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  switch (below(6)) {
    case 0: return std::bit_cast<T>(static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(random()));
    case 1: return static_cast<T>(std::ldexp(unit, below(4)));
    case 2: return static_cast<T>(std::ldexp(unit, below(12)));
    case 3: return static_cast<T>(std::ldexp(unit, below(90) - 45));
    case 4: return static_cast<T>(1 + std::ldexp(unit, -below(std::numeric_limits<T>::digits)));
    default: return static_cast<T>(std::round(std::ldexp(unit, below(42))) * (below(2) == 0 ? 0.5 : M_PI_2));
  }
}

// The worst error on these operands, over all targets.
template <class T>
WorstCase measure(const Accuracy& function, std::vector<T> x, std::vector<T> y) {
  constexpr int kLanes = 16;
  x.resize((x.size() + kLanes - 1) / kLanes * kLanes);
  y.resize(x.size());
  std::vector<std::vector<T>> results;
  for (const Target& target : runnable_targets())
    MathKernel<T>(target, function.op, kLanes)(x, y, results.emplace_back());
  WorstCase worst;
  for (size_t i = 0; i < x.size(); ++i) {
    const long double exact = sizeof(T) == 4 || function.f64_ulp == kAsLibrary ? function.in_double(x[i], y[i])
                                                                               : function.in_long_double(x[i], y[i]);
    for (const std::vector<T>& result : results) worst.consider({ulp_error(result[i], exact), x[i], y[i]});
  }
  return worst;
}

template <class T>
std::vector<T> sample(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<T> values(count);
  for (T& value : values) {
    value = draw<T>(random);
    // C leaves open what pow and hypot make of a signalling NaN.
    if (std::isnan(value)) value = std::numeric_limits<T>::quiet_NaN();
  }
  return values;
}

}  // namespace spotweld::cpu
