// Quantises groups of activations, each entirely in registers. op::Quantize gives the contract.
//
// A group is held as four vectors, its quarters. Lane l of quarter v becomes byte v of the codes' word l, so the codes
// are assembled with shifts, and the four whose products share a 16-bit sum are found without shuffles.
// Several groups lie side by side in those vectors, and share the long chain of reductions and a division.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "cpu/bytes.h"
#include "cpu/instructions.h"
#include "cpu/nest.h"
#include "cpu/schedule.h"

namespace spotweld::cpu {
namespace {

using Quarters = std::array<Vec, 4>;

constexpr double kQuadLimit = 126;    // Rounding four codes may add 2, which gives the 128 that limited codes allow.
constexpr double kLeastPeak = 1e-30;  // Dividing by it cannot overflow.
// Adding this to a small float leaves the nearest integer in the lowest bits.
constexpr double kRounder = 0x1.8p23;
constexpr int kMaxTogether = 4;  // Groups. Each has a copy of the code that computes it.

Vec floats(const Vec& model, const std::function<double(int)>& value) {
  std::vector<Scalar> values;
  values.reserve(model.lanes);
  for (int lane = 0; lane < model.lanes; ++lane) values.push_back(Scalar::of_float(DType::F32, value(lane)));
  return model.function->constants(values);
}

Vec pick_lanes(const Vec& a, int count, const std::function<int(int)>& source) {
  std::vector<int> picks(count);
  for (int lane = 0; lane < count; ++lane) picks[lane] = source(lane);
  return shuffle(a, a, picks);
}

// Of each run of `lanes`.
Vec half_of(const Vec& a, int lanes, int which) {
  const int half = lanes / 2;
  return pick_lanes(a, a.lanes / 2, [&](int lane) { return lane / half * lanes + which * half + lane % half; });
}

template <class Combine>
Vec fold_runs(Vec a, int lanes, const Combine& combine) {
  for (; lanes > 1; lanes /= 2) a = combine(half_of(a, lanes, 0), half_of(a, lanes, 1));
  return a;
}

// Of a power of two of vectors.
Vec concatenate(std::span<const Vec> parts) {
  if (parts.size() == 1) return parts[0];
  const Vec first = concatenate(parts.first(parts.size() / 2));
  std::vector<int> picks(2 * static_cast<size_t>(first.lanes));
  std::iota(picks.begin(), picks.end(), 0);
  return shuffle(first, concatenate(parts.subspan(parts.size() / 2)), picks);
}

// Here and below, a group has `lanes` of each vector.
Quarters rotate(Quarters x, int lanes) {
  for (int v = 0; v < 4; ++v) {
    x[v] = x[v] * floats(x[v], [&](int lane) {
             return (op::rotation_negates(v * lanes + lane % lanes) ? -0.25 : 0.25) / lanes;
           });
  }
  for (int bit = 1; bit < lanes; bit *= 2) {
    const Vec signs = floats(x[0], [&](int lane) { return (lane & bit) != 0 ? -1 : 1; });
    for (Vec& a : x) a = fma(a, signs, pick_lanes(a, a.lanes, [&](int lane) { return lane ^ bit; }));
  }
  x = {x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
  return {x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]};
}

// Twice the largest sum of a quad's positive or negative elements. A NaN or infinity in a group has reached all its
// lanes.
Vec peak_of(const Quarters& x, int lanes) {
  const auto quads = [&](const Vec& a, const Vec& b) {
    const auto across = [&](const Vec& pairs) { return half_of(pairs, lanes, 0) + half_of(pairs, lanes, 1); };
    return across(abs(a) + abs(b)) + abs(across(a + b));
  };
  return fold_runs(max(quads(x[0], x[1]), quads(x[2], x[3])), lanes / 2,
                   [](const Vec& a, const Vec& b) { return max(a, b); });
}

// For each group its codes, its scale and the sum of its codes.
std::vector<std::array<Vec, 3>> quantize_groups(const Quarters& source, int lanes) {
  const Quarters x = rotate(source, lanes);
  const Vec peak = peak_of(x, lanes);
  const Vec each = 2 * kQuadLimit / max(like(peak, kLeastPeak), peak);
  const Vec factor = each.lanes == 1 ? each : pick_lanes(each, x[0].lanes, [&](int lane) { return lane / lanes; });
  const Vec rounder = like(peak, kRounder);
  Vec words;
  Vec sums;
  for (int v = 0; v < 4; ++v) {
    const Vec rounded = bitcast(fma(x[v], factor, rounder), DType::I32);
    const Vec byte = v == 3 ? rounded << 24 : (rounded & 255) << (8 * v);
    words = v == 0 ? byte : words | byte;
    sums = v == 0 ? rounded : sums + rounded;
  }
  const Vec total = fold_runs(sums, lanes, [](const Vec& a, const Vec& b) { return a + b; }) -
                    bitcast(rounder, DType::I32) * (4 * lanes);
  const Vec scale = fma(peak, like(peak, 0.5 / kQuadLimit), peak * 0);  // NaN for an infinity.
  std::vector<std::array<Vec, 3>> groups;
  for (int k = 0; k < peak.lanes; ++k) {
    const Vec own = pick_lanes(words, lanes, [&](int lane) { return k * lanes + lane; });
    groups.push_back({reinterpret(own, DType::I8), extract(scale, k), extract(total, k)});
  }
  return groups;
}

}  // namespace

Expr emit_quantize(Emitter& emitter, const Schedule& schedule) {
  const loops::Kernel& kernel = emitter.kernel();
  const Id quantize = loops::find<loops::ins::Quantize>(kernel).value();
  std::vector<Id> checks;
  std::vector<Id> stores;
  for (Id id = 0; id < std::ssize(kernel.body); ++id) {
    if (loops::fault_of(kernel.body[id]) != nullptr) checks.push_back(id);
    if (kernel.body[id].is<loops::ins::Store>()) stores.push_back(id);
  }
  std::vector<Axis> axes;
  axes.reserve(kernel.parallel);
  const int lanes = schedule.lanes;
  const Target& target = emitter.function().target();
  // They take half of the registers.
  const int together = std::clamp(target.vector_registers() * target.vector_bytes() / (32 * lanes), 1, kMaxTogether);
  for (int var = 0; var < kernel.parallel; ++var)
    axes.push_back(halving_axis(kernel.extents[var], var + 1 == kernel.parallel ? together : 1));
  const double cycles = schedule.cycles * together / static_cast<double>(likely_extent(kernel.parallel_count()));
  return for_each_step_in_tasks(emitter, axes, cycles, [&](const std::vector<Step>& steps) {
    const auto along_row = [&](int64_t group, int start, int count) {
      Coords vars;
      for (const Step& step : steps) vars.push_back(step.start + (&step == &steps.back() ? group : 0));
      vars.push_back(start + lane(count));
      return emitter.point(std::move(vars), count, count);
    };
    const int64_t groups = steps.empty() ? 1 : steps.back().width;
    Quarters x;
    for (int v = 0; v < 4; ++v) {
      std::vector<Vec> parts;
      for (int64_t group = 0; group < groups; ++group) {
        Point point = along_row(group, v * lanes, lanes);
        emitter.run(point, checks);
        parts.push_back(broadcast(emitter.value(point, kernel.body[quantize].operands[0]), lanes));
      }
      parts.resize(std::bit_ceil(parts.size()), parts[0]);
      x[v] = concatenate(parts);
    }
    const std::vector<std::array<Vec, 3>> results = quantize_groups(x, lanes);
    for (int64_t group = 0; group < groups; ++group) {
      Point whole = along_row(group, 0, 4 * lanes);
      emitter.supply(whole, quantize, results[group]);
      emitter.run(whole, stores);
    }
  });
}

}  // namespace spotweld::cpu
