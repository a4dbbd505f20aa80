#include "quantize/compensate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "graph/ops.h"
#include "support/error.h"

namespace spotweld::quantize {
namespace {

constexpr size_t kLanes = 32;  // Columns that are rounded side by side, in loops that the C++ compiler vectorises.
using Lanes = std::array<float, kLanes>;

// Where a 4-bit group tries to put its largest weight. Each rounds to -7 or -8, from which `encode` finds the scale.
constexpr std::array kNibbleLevels = {-7.0F, -7.5F, -8.0F, -8.5F, -9.25F};
constexpr std::array kByteLevels = {-128.0F};

// op::Quantize's rotation, or its transpose, of the `size` elements that `at` gives. The order of the results differs
// from the codes', which no scale depends on.
template <class At>
void rotate(int size, bool is_transposed, At at) {
  const auto negate = [&] {
    for (int k = 0; k < size; ++k) {
      for (auto& x : at(k)) x = op::rotation_negates(k) ? -x : x;
    }
  };
  if (!is_transposed) negate();
  for (int step = 1; step < size; step *= 2) {
    for (int k = 0; k < size; k = (k + 1 + step) & ~step) {
      auto &&a = at(k), &&b = at(k + step);
      for (size_t lane = 0; lane < a.size(); ++lane)
        std::tie(a[lane], b[lane]) = std::pair(a[lane] + b[lane], a[lane] - b[lane]);
    }
  }
  if (is_transposed) negate();
}

// Entry [k][j], for j < k, is how much of element j's error element k takes over. With rotated moments U U^T for an
// upper triangular U, it is U[j][k] / U[k][k].
std::vector<float> feedback_for(std::span<const double> moments, size_t size) {
  std::vector<double> m(moments.begin(), moments.end());
  for (int side = 0; side < 2; ++side) {
    rotate(static_cast<int>(size), false, [&](int k) { return std::span(m).subspan(k * size, size); });
    for (size_t j = 0; j < size; ++j) {
      for (size_t k = 0; k < j; ++k) std::swap(m[j * size + k], m[k * size + j]);
    }
  }
  std::vector<float> feedback(size * size);
  for (size_t k = size; k-- > 0;) {
    const double pivot = m[k * size + k];
    if (!(pivot > 0)) fail(ErrorKind::Value, "the moments of a layer's activations are not positive definite");
    for (size_t j = 0; j < k; ++j) {
      const double share = m[k * size + j] / pivot;
      feedback[k * size + j] = static_cast<float>(share);
      for (size_t i = 0; i <= j; ++i) m[j * size + i] -= share * m[k * size + i];
    }
  }
  return feedback;
}

float inverse_or_zero(float x) { return std::abs(x) > 1e-37F ? 1 / x : 0; }

class Rounder {
 public:
  Rounder(std::span<const double> moments, int size, int bits)
      : size_(size),
        feedback_(feedback_for(moments, size)),
        half_(static_cast<float>(1 << (bits - 1))),
        levels_(bits == 4 ? std::span<const float>(kNibbleLevels) : kByteLevels) {}

  void round(std::vector<Lanes>& group) const {
    const auto at = [&](int k) -> Lanes& { return group[k]; };
    rotate(static_cast<int>(size_), false, at);
    const Lanes extreme = extremes(group);
    const Lanes scale = scales(group, extreme);
    Lanes inverse;
    std::ranges::transform(scale, inverse.begin(), inverse_or_zero);
    std::vector<Lanes> errors(size_);
    for (size_t k = 0; k < size_; ++k) {
      Lanes owed = {};
      for (size_t j = 0; j < k; ++j) {
        for (size_t lane = 0; lane < kLanes; ++lane) owed[lane] += feedback_[k * size_ + j] * errors[j][lane];
      }
      for (size_t lane = 0; lane < kLanes; ++lane) {
        // The largest weight keeps its code, since `encode` derives the scale from it.
        const float x = group[k][lane];
        const float rounded = scale[lane] * code_for((x == extreme[lane] ? x : x + owed[lane]) * inverse[lane]);
        errors[k][lane] = x - rounded;
        group[k][lane] = rounded / static_cast<float>(size_);
      }
    }
    rotate(static_cast<int>(size_), true, at);
  }

 private:
  float code_for(float scaled) const {
    constexpr float kDropsFractions = 0x1.8p23F;
    return std::min(std::max(scaled, -half_), half_ - 1) + kDropsFractions - kDropsFractions;
  }

  static Lanes extremes(const std::vector<Lanes>& group) {
    Lanes extreme = {};
    for (const Lanes& x : group) {
      for (size_t lane = 0; lane < kLanes; ++lane)
        extreme[lane] = std::abs(x[lane]) > std::abs(extreme[lane]) ? x[lane] : extreme[lane];
    }
    return extreme;
  }

  // The best by least squares, as a bfloat16.
  Lanes scales(const std::vector<Lanes>& group, const Lanes& extreme) const {
    Lanes best = {}, least;
    least.fill(INFINITY);
    for (const float level : levels_) {
      Lanes inverse, error = {};
      for (size_t lane = 0; lane < kLanes; ++lane) inverse[lane] = level * inverse_or_zero(extreme[lane]);
      for (const Lanes& x : group) {
        for (size_t lane = 0; lane < kLanes; ++lane) {
          const float miss = x[lane] * inverse[lane] - code_for(x[lane] * inverse[lane]);
          error[lane] += miss * miss;
        }
      }
      for (size_t lane = 0; lane < kLanes; ++lane) {
        if (error[lane] / (level * level) >= least[lane]) continue;
        least[lane] = error[lane] / (level * level);
        best[lane] = extreme[lane] / level;
      }
    }
    for (float& scale : best) scale = static_cast<float>(Scalar::of_float(DType::BF16, scale).as_float());
    return best;
  }

  size_t size_;
  std::vector<float> feedback_;
  float half_;
  std::span<const float> levels_;
};

}  // namespace

void round_group(std::span<float> weights, std::span<const double> moments, int size, int bits) {
  ensure(std::has_single_bit(static_cast<unsigned>(size)) && size <= op::kMaxGroup &&
             std::ssize(moments) == int64_t{size} * size && weights.size() % size == 0 && (bits == 4 || bits == 8),
         "a group of weights and its moments have matching sizes");
  const Rounder rounder(moments, size, bits);
  const size_t columns = weights.size() / size;
  for (size_t first = 0; first < columns; first += kLanes) {
    const size_t count = std::min(kLanes, columns - first);
    std::vector<Lanes> group(size);
    for (int k = 0; k < size; ++k) std::ranges::copy(weights.subspan(k * columns + first, count), group[k].begin());
    rounder.round(group);
    for (int k = 0; k < size; ++k) std::copy_n(group[k].begin(), count, &weights[k * columns + first]);
  }
}

}  // namespace spotweld::quantize
