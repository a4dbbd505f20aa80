// The math functions on edge cases and a seeded sample. tools/check_math.cpp runs all F32 inputs.
#include <gtest/gtest.h>

#include <cfenv>

#include "cpu/accuracy.h"

namespace spotweld::cpu {
namespace {

template <class T>
class Math : public testing::Test {};
using Floats = testing::Types<float, double>;
TYPED_TEST_SUITE(Math, Floats);

// Special values, and the neighbours of the points where a method changes or a result leaves the normal range.
template <class T>
std::vector<T> edge_cases() {
  using Limits = std::numeric_limits<T>;
  const T vanishing = std::log(Limits::denorm_min());
  std::vector<T> values = {Limits::quiet_NaN()};
  for (const T x : std::initializer_list<T>{0,
                                            0.5,
                                            1,
                                            2,
                                            3,
                                            3.92,
                                            6,
                                            9.02,
                                            10.05,
                                            128,
                                            149,
                                            191,
                                            1024,
                                            1074,
                                            0x1p20,
                                            0x1p24,
                                            0x1p30,
                                            0x1p40,
                                            M_PI_2,
                                            M_PI,
                                            M_SQRT2,
                                            Limits::min(),
                                            Limits::max(),
                                            std::log(Limits::max()),
                                            std::acosh(Limits::max()),
                                            vanishing,
                                            vanishing - std::log(T{2}),
                                            std::log(Limits::min())}) {
    for (const T near : {std::nextafter(x, T{0}), x, std::nextafter(x, Limits::infinity())}) {
      values.insert(values.end(), {near, -near});
    }
  }
  return values;
}

template <class T>
std::vector<T> apply(const Target& target, Arith op, std::vector<T> x, std::vector<T> y = {}, int lanes = 1) {
  std::vector<T> result;
  MathKernel<T>(target, op, lanes)(x, y, result);
  return result;
}

TYPED_TEST(Math, StaysWithinItsBoundsWithExactSpecialValues) {
  using T = TypeParam;
  const std::vector<T> edges = edge_cases<T>();
  for (const Accuracy& function : kAccuracy) {
    std::vector<T> x = sample<T>(100'000, 1);
    std::vector<T> y = sample<T>(x.size(), 2);
    for (const T second : info(function.op).operands == 2 ? edges : std::vector<T>{0}) {
      x.insert(x.end(), edges.begin(), edges.end());
      y.resize(x.size(), second);
    }
    const WorstCase worst = measure(function, x, y);
    EXPECT_LE(worst.ulp, sizeof(T) == 4 ? function.f32_ulp : function.f64_ulp)
        << fmt::format("{} at {}, {}", info(function.op).name, worst.x, worst.y);
  }
}

TYPED_TEST(Math, GivesTheSameResultsWhateverTheNumberOfLanes) {
  using T = TypeParam;
  const std::vector<T> x = sample<T>(512, 3);
  const std::vector<T> y = sample<T>(512, 4);
  for (const Target& target : runnable_targets()) {
    for (const Accuracy& function : kAccuracy) {
      const std::vector<T> alone = apply(target, function.op, x, y);
      for (const int lanes : {2, 8, 32}) {
        const std::vector<T> together = apply(target, function.op, x, y, lanes);
        for (size_t i = 0; i < x.size(); ++i) {
          ASSERT_EQ(ulp_error(together[i], alone[i]), 0) << info(function.op).name << " in " << lanes << " lanes";
        }
      }
    }
  }
}

TYPED_TEST(Math, IsExactWhereProgramsCountOnIt) {
  using Values = std::vector<TypeParam>;
  constexpr TypeParam kInfinity = std::numeric_limits<TypeParam>::infinity();
  for (const Target& target : runnable_targets()) {
    const auto results = [&](Arith op, const Values& x, const Values& y = {}) { return apply(target, op, x, y); };
    for (const Arith op : {Arith::Exp, Arith::Cos, Arith::Cosh, Arith::Erfc}) EXPECT_EQ(results(op, {0}), Values{1});
    for (const Arith op : {Arith::Tanh, Arith::Erf}) {
      EXPECT_EQ(results(op, {20, 1e30, kInfinity, -kInfinity}), (Values{1, 1, 1, -1}));
    }
    for (const Arith op : {Arith::Tanh, Arith::Sin, Arith::Sinh, Arith::Expm1, Arith::Log1p, Arith::Atanh}) {
      EXPECT_EQ(results(op, {1e-20, -0x1p-149}), (Values{1e-20, -0x1p-149}));
    }
    EXPECT_EQ(results(Arith::Expm1, {-kInfinity, -100}), (Values{-1, -1}));
    EXPECT_EQ(results(Arith::Erfc, {-kInfinity}), Values{2});
    EXPECT_EQ(results(Arith::Exp2, {-149, -1, 10, 127}), (Values{0x1p-149, 0.5, 1024, 0x1p127}));
    EXPECT_EQ(results(Arith::Log2, {0x1p-149, 0.5, 1024, 0x1p127}), (Values{-149, -1, 10, 127}));
    EXPECT_EQ(results(Arith::Log10, {1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10}),
              (Values{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}));
    EXPECT_EQ(results(Arith::Pow, {3, -3, 10, 4095, 49, 0.1}, {15, 3, 7, 2, 0.5, 1}),
              (Values{14348907, -27, 1e7, 16769025, 7, 0.1}));
  }
}

TYPED_TEST(Math, BoundedFunctionsNeverExceedOne) {
  std::vector<TypeParam> x(1 << 16);
  for (size_t i = 0; i < x.size(); ++i) x[i] = static_cast<TypeParam>(i) / 3000;
  for (const Target& target : runnable_targets()) {
    for (const Arith op : {Arith::Tanh, Arith::Erf, Arith::Sin, Arith::Cos}) {
      EXPECT_LE(std::ranges::max(apply(target, op, x, {}, 16)), 1) << info(op).name;
    }
  }
}

// Underflow is what sends a processor down its slow path, and the flag shows it on every processor.
TYPED_TEST(Math, ExpOfAHiddenLogitNeverUnderflows) {
  using Limits = std::numeric_limits<TypeParam>;
  std::vector<TypeParam> x = {-Limits::infinity(), Limits::lowest(), -1e30, -1e9, -65504, -1e4, -800, -1000};
  x.resize(32, -1e5);
  for (const Target& target : runnable_targets()) {
    for (const int lanes : {1, 8, 16, 32}) {
      const MathKernel<TypeParam> exp(target, Arith::Exp, lanes);
      std::vector<TypeParam> result;
      std::feclearexcept(FE_UNDERFLOW);
      exp(x, x, result);
      EXPECT_EQ(std::fetestexcept(FE_UNDERFLOW), 0) << lanes << " lanes on " << to_string(target);
      EXPECT_EQ(result, std::vector<TypeParam>(x.size(), 0));
    }
  }
}

}  // namespace
}  // namespace spotweld::cpu
