#include "aten/complex/butterfly.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace spotweld::aten::complex {
namespace {

using Points = std::vector<Complex>;

bool vanishes(const Tensor& x) {
  const std::optional<Scalar> known = x.constant();
  return known && known->as_float() == 0;
}

Tensor negated(const Tensor& x) { return vanishes(x) ? x : -x; }

// total + factor * x
Tensor plus(const Tensor& total, const Tensor& x, double factor) {
  if (vanishes(x) || factor == 0) return total;
  if (std::abs(factor) != 1) return vanishes(total) ? x * factor : fma(x, factor, total);
  if (vanishes(total)) return factor > 0 ? x : -x;
  return factor > 0 ? total + x : total - x;
}

Complex plus(const Complex& total, const Complex& z, double factor) {
  return {plus(total.real, z.real, factor), plus(total.imag, z.imag, factor)};
}

Complex quarter_turn_back(const Complex& z) { return {z.imag, negated(z.real)}; }

struct Root {
  double cosine;
  double sine;
};

// At the angle 2 pi k / n, and exact on the axes.
Root root_of_unity(int64_t k, int64_t n) {
  k %= n;
  const int64_t quarters = (8 * k + n) / (2 * n);
  const double rest = std::numbers::pi / 2 * static_cast<double>(4 * k - quarters * n) / static_cast<double>(n);
  Root root{std::cos(rest), std::sin(rest)};
  for (int64_t turn = 0; turn < quarters; ++turn) root = {-root.sine, root.cosine};
  return root;
}

Complex turned_back(const Complex& z, int64_t k, int64_t n) {
  const auto [cosine, sine] = root_of_unity(k, n);
  return plus(plus(constant_like(z, 0), z, cosine), quarter_turn_back(z), sine);
}

// Points j and n - j meet the same cosines and opposite sines, and so do the results k and n - k.
Points odd_prime_butterfly(const Points& x) {
  const int64_t n = std::ssize(x);
  Points sums;
  Points differences;
  Points result(n, x[0]);
  for (int64_t j = 1; 2 * j < n; ++j) {
    sums.push_back(plus(x[j], x[n - j], 1));
    differences.push_back(plus(x[j], x[n - j], -1));
    result[0] = plus(result[0], sums.back(), 1);
  }
  for (int64_t k = 1; 2 * k < n; ++k) {
    Complex even = x[0];
    Complex odd = constant_like(even, 0);
    for (int64_t j = 1; 2 * j < n; ++j) {
      const auto [cosine, sine] = root_of_unity(j * k, n);
      even = plus(even, sums[j - 1], cosine);
      odd = plus(odd, differences[j - 1], sine);
    }
    odd = quarter_turn_back(odd);
    result[k] = plus(even, odd, 1);
    result[n - k] = plus(even, odd, -1);
  }
  return result;
}

// `outer` transforms of every outer-th point, and then transforms across them. Where the two lengths are coprime, Good
// and Thomas's order of the points needs no rotations in between.
Points composite_butterfly(const Points& x, int64_t outer) {
  const int64_t n = std::ssize(x);
  const int64_t inner = n / outer;
  const bool coprime = std::gcd(outer, inner) == 1;
  std::vector<Points> across(inner);
  for (int64_t a = 0; a < outer; ++a) {
    Points spaced;
    for (int64_t b = 0; b < inner; ++b) spaced.push_back(x[((coprime ? inner * a : a) + outer * b) % n]);
    for (int64_t k = 0; const Complex& z : butterfly(spaced)) {
      across[k].push_back(coprime ? z : turned_back(z, a * k, n));
      ++k;
    }
  }
  for (Points& points : across) points = butterfly(points);
  Points result;
  for (int64_t k = 0; k < n; ++k) result.push_back(across[k % inner][coprime ? k % outer : k / inner]);
  return result;
}

}  // namespace

int64_t smallest_prime_factor(int64_t n) {
  for (int64_t factor = 2; factor * factor <= n; ++factor) {
    if (n % factor == 0) return factor;
  }
  return n;
}

Points butterfly(const Points& x) {
  const int64_t n = std::ssize(x);
  if (n == 1) return x;
  if (n == 2) return {plus(x[0], x[1], 1), plus(x[0], x[1], -1)};
  const int64_t factor = n % 4 == 0 && n > 4 ? 4 : smallest_prime_factor(n);
  return factor == n ? odd_prime_butterfly(x) : composite_butterfly(x, factor);
}

Complex rotated(const Complex& z, const Complex& root) {
  return {fma(z.real, root.real, -(z.imag * root.imag)), fma(z.real, root.imag, z.imag * root.real)};
}

}  // namespace spotweld::aten::complex
