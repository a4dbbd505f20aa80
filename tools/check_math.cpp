// Checks the math functions' error bounds on every F32 input, and on a large sample where there are too many.
// Usage: check_math [function...]
#include <cstdio>
#include <optional>

#include "cpu/accuracy.h"

namespace spotweld::cpu {
namespace {

constexpr int kBlock = 1024;            // Consecutive floats, which share a sign and an exponent.
constexpr double kScreenSlack = 0.001;  // In ulp: how far a block's cubic may be from the C library at the probes.
constexpr size_t kSampleSize = 1 << 20;
constexpr int kSamples = 8;

// Calling the C library four billion times takes a minute, but within most blocks a cubic through four of its values is
// as good. The cubic only clears results that are well below the worst so far, and the library judges the others.
struct Screen {
  std::array<double, 4> terms;  // Newton's form, at kNodes.
  double ulp;                   // The smallest in the block.

  static constexpr std::array<int, 4> kNodes = {0, 256, 767, kBlock - 1};
  static constexpr std::array<int, 3> kProbes = {97, 509, 929};  // Near where interpolation errs most.

  double at(int i) const {
    return terms[0] + (i - kNodes[0]) * (terms[1] + (i - kNodes[1]) * (terms[2] + (i - kNodes[2]) * terms[3]));
  }
};

std::optional<Screen> fit_screen(const std::function<double(int)>& exact) {
  Screen screen{};
  std::ranges::transform(Screen::kNodes, screen.terms.begin(), exact);
  const auto [low, high] = std::ranges::minmax(screen.terms);
  if (std::signbit(low) != std::signbit(high)) return std::nullopt;
  screen.ulp = last_place<float>(std::min(std::abs(low), std::abs(high)));
  for (int order = 1; order < 4; ++order) {
    for (int k = 3; k >= order; --k) {
      screen.terms[k] = (screen.terms[k] - screen.terms[k - 1]) / (Screen::kNodes[k] - Screen::kNodes[k - order]);
    }
  }
  const auto fits = [&](int i) { return std::abs(screen.at(i) - exact(i)) <= kScreenSlack * screen.ulp; };
  return std::ranges::all_of(Screen::kProbes, fits) ? std::optional(screen) : std::nullopt;
}

// Whether all results are the one NaN, infinity or zero that the reference has at both ends and in the middle.
bool is_saturated(const std::vector<float>& results, const std::function<double(int)>& exact) {
  const float first = results[0];
  if (std::isfinite(first) && first != 0) return false;
  int different = 0;
  for (const float result : results) {
    different += std::isnan(first) ? !std::isnan(result) : std::bit_cast<int>(result) != std::bit_cast<int>(first);
  }
  const auto agrees = [&](int i) { return ulp_error(first, exact(i)) <= 0.5; };
  return different == 0 && agrees(0) && agrees(kBlock / 2) && agrees(kBlock - 1);
}

// Blocks where the kernel only calls the reference itself, slowly. One in 61 of them is run.
bool is_left_to_library(Arith op, float x) {
  const bool circular = op == Arith::Sin || op == Arith::Cos || op == Arith::Tan;
  return op == Arith::Lgamma || (circular && std::abs(x) >= 0x1p21);
}

WorstCase check_every_float(const Accuracy& function, const Target& target) {
  const MathKernel<float> kernel(target, function.op, target.vector_bytes() / 4);
  std::vector<float> x(kBlock);
  std::vector<float> results;
  const std::function<double(int)> exact = [&](int i) { return function.in_double(x[i], 0); };
  WorstCase worst;
  for (uint64_t block = 0; block < (uint64_t{1} << 32) / kBlock; ++block) {
    const auto first = static_cast<uint32_t>(block * kBlock);
    if (is_left_to_library(function.op, std::bit_cast<float>(first)) && block % 61 != 0) continue;
    for (uint32_t i = 0; i < kBlock; ++i) x[i] = std::bit_cast<float>(first + i);
    kernel(x, x, results);
    if (is_saturated(results, exact)) continue;

    const std::optional<Screen> screen = fit_screen(exact);
    const double allowed = screen ? (std::max(worst.ulp, 0.52) - 10 * kScreenSlack) * screen->ulp : 0;
    // A result so small that its sign, or whether it is zero, could be wrong within that distance is never cleared.
    const auto cleared = [&](int i) {
      return std::abs(results[i] - screen->at(i)) < (std::abs(results[i]) > 0x1p-147F ? allowed : 0);
    };
    if (screen) {
      int count = 0;
      for (int i = 0; i < kBlock; ++i) count += cleared(i);
      if (count == kBlock) continue;
    }
    for (int i = 0; i < kBlock; ++i) {
      if (!screen || !cleared(i)) worst.consider({ulp_error(results[i], exact(i)), x[i]});
    }
  }
  return worst;
}

template <class T>
WorstCase check_sample(const Accuracy& function) {
  WorstCase worst;
  for (uint64_t seed = 0; seed < kSamples; ++seed) {
    worst.consider(measure(function, sample<T>(kSampleSize, 2 * seed), sample<T>(kSampleSize, 2 * seed + 1)));
  }
  return worst;
}

bool report(const Accuracy& function, std::string_view what, const WorstCase& worst, double bound) {
  const ArithInfo& op = info(function.op);
  const std::string where = op.operands == 1 ? fmt::format("{}", worst.x) : fmt::format("{}, {}", worst.x, worst.y);
  fmt::print("{:<7} {:<11} {:.3f} ulp (bound {:.1f}) at {}{}\n", op.name, what, worst.ulp, bound, where,
             worst.ulp <= bound ? "" : "  FAILED");
  std::fflush(stdout);
  return worst.ulp <= bound;
}

bool check(const Accuracy& function) {
  bool passed = true;
  if (info(function.op).operands == 1) {
    for (const Target& target : runnable_targets()) {
      const char* what = target.isa == Isa::Avx512 ? "f32 avx512" : "f32 avx2";
      passed &= report(function, what, check_every_float(function, target), function.f32_ulp);
    }
  } else {
    passed &= report(function, "f32 sample", check_sample<float>(function), function.f32_ulp);
  }
  return report(function, "f64 sample", check_sample<double>(function), function.f64_ulp) && passed;
}

int run(const std::vector<std::string_view>& names) {
  std::vector<Accuracy> chosen;
  for (const std::string_view name : names) {
    const auto* row = std::ranges::find(kAccuracy, name, [](const Accuracy& one) { return info(one.op).name; });
    if (row == kAccuracy.end()) {
      std::string known;
      for (const Accuracy& one : kAccuracy) known += fmt::format(" {}", info(one.op).name);
      fail(ErrorKind::Value, "unknown function '{}'; the functions are{}", name, known);
    }
    chosen.push_back(*row);
  }
  if (names.empty()) chosen.assign(kAccuracy.begin(), kAccuracy.end());
  return std::ranges::count(chosen, false, check) == 0 ? 0 : 1;
}

}  // namespace
}  // namespace spotweld::cpu

int main(int argc, char** argv) {
  try {
    return spotweld::cpu::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "check_math: %s\n", error.what());
    return 2;
  }
}
