// Special functions, from their series and asymptotic expansions in F64. They are rare, so they are short rather than
// fast, and agree with eager to about 1e-10 in F64.
#include <array>
#include <cmath>
#include <numbers>

#include "aten/rules.h"

namespace spotweld::aten {
namespace {

using std::numbers::egamma;
using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

// B2, B4, ...
constexpr std::array kBernoulli = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                   5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
// Recurrences move an argument up by this much, after which the Bernoulli terms above reach F64's precision.
constexpr int kShift = 10;

// The sum of coefficient(k) x^k for k below `terms`.
Tensor power_series(const Tensor& x, int terms, const std::function<double(int)>& coefficient) {
  Tensor total = literal(x, coefficient(terms - 1));
  for (int k = terms - 2; k >= 0; --k) total = fma(total, x, coefficient(k));
  return total;
}

double factorial(int n) { return std::tgamma(n + 1.0); }
double harmonic(int n) { return n == 0 ? 0 : harmonic(n - 1) + 1.0 / n; }
Tensor is_whole(const Tensor& x) { return eq(x, floor(x)); }
Tensor is_odd(const Tensor& n) { return ~is_whole(n * 0.5); }
Tensor erfc(const Tensor& x) { return elementwise(Arith::Erfc, {x}); }

Tensor digamma(const Tensor& x) {
  const Tensor positive = where(x < 0, 1 - x, x);
  const Tensor far = positive + kShift;
  const Tensor inverse_square = 1 / (far * far);
  Tensor value = log(far) - 0.5 / far - inverse_square * power_series(inverse_square, kBernoulli.size(), [](int k) {
                                          return kBernoulli.at(k) / (2 * k + 2);
                                        });
  for (int k = kShift - 1; k >= 0; --k) value = value - 1 / (k == 0 ? positive : positive + k);
  const Tensor reflected = value - pi / elementwise(Arith::Tan, {(x - elementwise(Arith::Round, {x})) * pi});
  return where(x < 0, where(is_whole(x), kNaN, reflected), value);
}

// The sum of (q + k)^-s over k >= 0 for a positive q, by the Euler-Maclaurin formula.
Tensor zeta_of_positive(const Tensor& s, const Tensor& q) {
  const Tensor powers = pow(q.unsqueeze(-1) + arange(q.builder(), kShift).to(q.dtype()), -s.unsqueeze(-1));
  const Tensor far = q + kShift;
  Tensor tail = far / (s - 1) + 0.5;
  Tensor derivative = s / far;
  for (int k = 0; k < std::ssize(kBernoulli); ++k) {
    tail = fma(derivative, kBernoulli.at(k) / factorial(2 * k + 2), tail);
    derivative = derivative * (s + (2 * k + 1)) * (s + (2 * k + 2)) / (far * far);
  }
  return sum(powers, {powers.rank() - 1}).select(-1, 0) + pow(far, -s) * tail;
}

// For a negative q, the terms below zero are the difference of two more sums, by symmetry.
Tensor hurwitz_zeta(const Tensor& s, const Tensor& q) {
  const Tensor above = where(q < 0, q - floor(q), q);
  const Tensor value = zeta_of_positive(s, above);
  const Tensor mirrored = zeta_of_positive(s, floor(q) + 1 - q) - zeta_of_positive(s, 1 - q);
  const Tensor negative = where(is_whole(s), value + where(is_odd(s), -mirrored, mirrored), kNaN);
  const Tensor defined = where(q <= 0, where(is_whole(q), kInfinity, negative), value);
  return where(eq(s, 1), kInfinity, where(s < 1, kNaN, defined));
}

Tensor polygamma(const Arguments& args) {
  const Tensor x = args.promoted("self").to(DType::F64);
  const int64_t order = args.integer("n");
  if (order < 0) fail(ErrorKind::Runtime, "polygamma(n, x) does not support negative n.");
  if (order == 0) return digamma(x);
  const double scale = std::tgamma(static_cast<double>(order) + 1);
  return hurwitz_zeta(literal(x, order) + 1, x) * (order % 2 == 0 ? -scale : scale);
}

// The x >= 0 whose erf is `y` and whose erfc is `rest`; each keeps the precision that the other loses. Newton's method
// doubles the three digits of Winitzki's approximation with each step, on log erfc in the tail.
Tensor inverse_error_function(const Tensor& y, const Tensor& rest) {
  constexpr double kShape = 0.147;
  const Tensor central = y < 0.5;
  const Tensor logarithm = where(central, log1p(-(y * y)), log(rest * (2 - rest)));
  const Tensor b = logarithm * 0.5 + 2 / (pi * kShape);
  Tensor x = sqrt(maximum(sqrt(b * b - logarithm / kShape) - b, 0));
  for (int step = 0; step < 3; ++step) {
    const Tensor tail = erfc(x);
    const Tensor miss = where(central, y - elementwise(Arith::Erf, {x}), log(tail / rest) * tail);
    x = where(tail > 0, x + miss / (exp(-(x * x)) * (2 * inv_sqrtpi)), x);
  }
  return where(eq(rest, 0), kInfinity, x);
}

Tensor erfinv(const Tensor& y) { return copysign(inverse_error_function(abs(y), 1 - abs(y)), y); }

Tensor normal_quantile(const Tensor& p) {
  const Tensor y = 2 * p - 1;
  return copysign(inverse_error_function(abs(y), 2 * minimum(p, 1 - p)) * sqrt2, y);
}

Tensor scaled_erfc(const Tensor& x) {
  constexpr double kUnderflow = 26;  // Beyond it erfc is no normal F64.
  const auto term = [](int k) { return std::pow(-0.25, k) * factorial(2 * k) / factorial(k); };
  return where(x > kUnderflow, power_series(1 / (x * x), 8, term) * inv_sqrtpi / x, exp(x * x) * erfc(x));
}

// The kth coefficient of Hankel's expansions of the Bessel functions of this order.
double hankel(double order, int k) {
  return k == 0 ? 1 : hankel(order, k - 1) * (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k);
}

// The series of I (with sign 1) or J (-1), with each term times weight(k).
Tensor bessel_series(const Tensor& x, int order, int sign, const std::function<double(int)>& weight) {
  constexpr int kTerms = 36;  // Enough for |x| up to 18.
  const Tensor series = power_series(x * x * (0.25 * sign), kTerms,
                                     [&](int k) { return weight(k) / (factorial(k) * factorial(k + order)); });
  return order == 0 ? series : series * x * 0.5;
}

Tensor first_kind_series(const Tensor& x, int order, int sign) {
  return bessel_series(x, order, sign, [](int) { return 1.0; });
}

// The logarithmic series that, but for a factor, is K (with sign 1) or Y (-1).
Tensor second_kind_series(const Tensor& x, int order, int sign) {
  const Tensor value = log(x * 0.5) * first_kind_series(x, order, sign) - bessel_series(x, order, sign, [order](int k) {
                         return (harmonic(k) + harmonic(k + order)) / 2 - egamma;
                       });
  return order == 0 ? value : where(eq(x, 0), 0, value) + sign / abs(x);
}

// I, or with `scaled` I exp(-|x|).
Tensor bessel_i(const Tensor& x, int order, bool scaled) {
  const Tensor size = abs(x);
  const Tensor near = first_kind_series(size, order, 1);
  const Tensor far = power_series(-1 / size, 20, [order](int k) { return hankel(order, k); }) / sqrt(size * (2 * pi));
  const Tensor value = scaled ? where(size < 18, near * exp(-size), far) : where(size < 18, near, far * exp(size));
  return order == 0 ? value : copysign(value, x);
}

// K, or with `scaled` K exp(x). Away from zero it is a Gaussian integral, on which the trapezoid rule is very accurate.
Tensor bessel_k(const Tensor& x, int order, bool scaled) {
  constexpr double kStep = 0.3;
  Tensor far = literal(x, 0);
  for (int k = 20; k >= 0; --k) {
    const double square = kStep * kStep * k * k;
    const Tensor term = (k == 0 ? 1 : 2) * kStep * std::exp(-square) / sqrt(2 * x + square);
    far = far + (order == 0 ? term : term * (1 + square / x));
  }
  const Tensor near = second_kind_series(x, order, 1) * (order == 0 ? -1 : 1);
  return scaled ? where(x <= 2, near * exp(x), far) : where(x <= 2, near, far * exp(-x));
}

// The series lose as much to cancellation at this argument as the asymptotic expansions do to truncation.
constexpr double kOscillatingCrossover = 12.5;

// J, or with a `lag` of a quarter turn Y, for large x.
Tensor bessel_wave(const Tensor& x, double order, double lag) {
  const Tensor step = -1 / (x * x);
  const Tensor even = power_series(step, 12, [order](int k) { return hankel(order, 2 * k); });
  const Tensor odd = power_series(step, 12, [order](int k) { return hankel(order, 2 * k + 1); }) / x;
  const Tensor phase = x - (order * pi / 2 + pi / 4 + lag);
  return sqrt(2 / pi / x) * (even * cos(phase) - odd * sin(phase));
}

Tensor bessel_j(const Tensor& x, int order) {
  const Tensor size = abs(x);
  const Tensor value =
      where(size < kOscillatingCrossover, first_kind_series(size, order, -1), bessel_wave(size, order, 0));
  return order == 0 ? value : where(x < 0, -value, value);
}

Tensor bessel_y(const Tensor& x, int order) {
  return where(x < kOscillatingCrossover, second_kind_series(x, order, -1) * (2 / pi), bessel_wave(x, order, pi / 2));
}

// Far from zero, Ai is made of Bessel functions of order 1/3.
Tensor airy(const Tensor& x) {
  constexpr double kThird = 1.0 / 3;
  const auto branch = [&](double shift) {
    return power_series(x * x * x / 9, 28, [shift](int k) { return 1 / (factorial(k) * std::tgamma(k + 1 + shift)); });
  };
  const Tensor near = branch(-kThird) * std::pow(3, -2 * kThird) - x * branch(kThird) * std::pow(3, -4 * kThird);
  const Tensor root = sqrt(abs(x));
  const Tensor z = abs(x) * root * (2 * kThird);
  const Tensor decaying =
      power_series(1 / z, 16, [](int k) { return hankel(kThird, k); }) * exp(-z) * (inv_sqrtpi / 2) / sqrt(root);
  const Tensor waving = (bessel_wave(z, kThird, 0) + bessel_wave(z, -kThird, 0)) * root * kThird;
  return where(is_infinite(x), kNaN, where(x > 5.5, decaying, where(x < -7, waving, near)));
}

// Chebyshev's polynomial of the first or second kind, in closed form. It is 0 for a negative degree.
Tensor chebyshev(const Tensor& x, const Tensor& degree, bool second) {
  const Tensor size = abs(x);
  const Tensor angle = elementwise(Arith::Acos, {size});
  const Tensor rapidity = elementwise(Arith::Acosh, {size});
  const auto sinh = [](const Tensor& t) { return elementwise(Arith::Sinh, {t}); };
  const Tensor inside =
      second ? where(eq(size, 1), degree + 1, sin((degree + 1) * angle) / sin(angle)) : cos(degree * angle);
  const Tensor outside =
      second ? sinh((degree + 1) * rapidity) / sinh(rapidity) : elementwise(Arith::Cosh, {degree * rapidity});
  const Tensor at_infinity = where(degree < 3, size, kNaN);  // As eager's recurrence has it.
  const Tensor value = where(size <= 1, inside, where(is_infinite(x), at_infinity, outside));
  return where(degree < 0, 0, where(eq(degree, 0), 1, where((x < 0) & is_odd(degree), -value, value)));
}

void add_chebyshev_rules(Rules& rules) {
  for (const char kind : {'t', 'u', 'v', 'w'}) {
    for (const bool shifted : {false, true}) {
      const std::string name = fmt::format("special_{}chebyshev_polynomial_{}", shifted ? "shifted_" : "", kind);
      rules.add(fmt::format("{0} {0}.n_scalar {0}.x_scalar", name), [kind, shifted](const Arguments& args) {
        const Tensor given = args.promoted("x");
        const Tensor x = (shifted ? given + given - 1 : given).to(DType::F64);
        const Tensor degree = args.promoted("n").to(DType::I64).to(DType::F64);
        const Tensor value = chebyshev(x, degree, kind != 't');
        if (kind == 't' || kind == 'u') return value;
        return value + chebyshev(x, degree - 1, true) * (kind == 'w' ? 1 : -1);
      });
    }
  }
}

void add_special(Rules& rules, std::string_view names, const std::function<Tensor(const Tensor&)>& formula) {
  rules.add(names, [formula](const Arguments& args) {
    return formula(args.promoted(args.has("x") ? "x" : "self").to(DType::F64));
  });
}

}  // namespace

void add_special_rules(Rules& rules) {
  using X = const Tensor&;
  add_special(rules, "digamma", digamma);
  rules.add("polygamma", polygamma);
  rules.add("special_zeta special_zeta.self_scalar special_zeta.other_scalar", [](const Arguments& args) {
    const Tensor s = args.promoted("self").to(DType::F64);
    return hurwitz_zeta(s, args.promoted("other").to(DType::F64));
  });
  add_special(rules, "erfinv", erfinv);
  add_special(rules, "special_ndtri", normal_quantile);
  add_special(rules, "special_erfcx", scaled_erfc);
  add_special(rules, "special_airy_ai", airy);
  add_special(rules, "special_spherical_bessel_j0",
              [](X x) { return where(is_infinite(x), 0, where(eq(x, 0), 1, sin(x) / x)); });
  for (const int n : {0, 1}) {
    add_special(rules, fmt::format("{} special_modified_bessel_i{}", n == 0 ? "i0" : "special_i1", n),
                [n](X x) { return bessel_i(x, n, false); });
    add_special(rules, fmt::format("special_i{}e", n), [n](X x) { return bessel_i(x, n, true); });
    add_special(rules, fmt::format("special_modified_bessel_k{}", n), [n](X x) { return bessel_k(x, n, false); });
    add_special(rules, fmt::format("special_scaled_modified_bessel_k{}", n), [n](X x) { return bessel_k(x, n, true); });
    add_special(rules, fmt::format("special_bessel_j{}", n), [n](X x) { return bessel_j(x, n); });
    add_special(rules, fmt::format("special_bessel_y{}", n), [n](X x) { return bessel_y(x, n); });
  }
  add_chebyshev_rules(rules);
}

}  // namespace spotweld::aten
