// Quantises groups of activations, each entirely in registers. op::Quantize gives the contract.
//
// A group is held as four vectors, its quarters. Lane l of quarter v becomes byte v of the codes' word l, so the codes
// are assembled with shifts, and the four whose products share a 16-bit sum are found without shuffles.
#include <array>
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

Vec floats(const Vec& model, const std::function<double(int)>& value) {
  std::vector<Scalar> values;
  values.reserve(model.lanes);
  for (int lane = 0; lane < model.lanes; ++lane) values.push_back(Scalar::of_float(DType::F32, value(lane)));
  return model.function->constants(values);
}

// Exchanges the lanes whose numbers differ in `bit`.
Vec exchange(const Vec& a, int bit) {
  std::vector<int> picks(a.lanes);
  for (int lane = 0; lane < a.lanes; ++lane) picks[lane] = lane ^ bit;
  return shuffle(a, a, picks);
}

Vec half_of(const Vec& a, int which) {
  std::vector<int> picks(a.lanes / 2);
  std::iota(picks.begin(), picks.end(), which * a.lanes / 2);
  return shuffle(a, a, picks);
}

template <class Combine>
Vec fold_lanes(Vec a, const Combine& combine) {
  while (a.lanes > 1) a = combine(half_of(a, 0), half_of(a, 1));
  return a;
}

Quarters rotate(Quarters x) {
  const int lanes = x[0].lanes;
  for (int v = 0; v < 4; ++v) {
    x[v] =
        x[v] * floats(x[v], [&](int lane) { return (op::rotation_negates(v * lanes + lane) ? -0.25 : 0.25) / lanes; });
    for (int bit = 1; bit < lanes; bit *= 2) {
      x[v] = fma(x[v], floats(x[v], [&](int lane) { return (lane & bit) != 0 ? -1 : 1; }), exchange(x[v], bit));
    }
  }
  x = {x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
  return {x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]};
}

// Twice the largest sum of a quad's positive or negative elements. A NaN or infinity in the group has reached all
// lanes.
Vec peak_of(const Quarters& x) {
  const auto quads = [](const Vec& a, const Vec& b) {
    const auto across = [](const Vec& pairs) { return half_of(pairs, 0) + half_of(pairs, 1); };
    return across(abs(a) + abs(b)) + abs(across(a + b));
  };
  return fold_lanes(max(quads(x[0], x[1]), quads(x[2], x[3])), [](const Vec& a, const Vec& b) { return max(a, b); });
}

// The codes, the scale and the sum of the codes.
std::array<Vec, 3> quantize_group(const Quarters& source) {
  const Quarters x = rotate(source);
  const Vec peak = peak_of(x);
  const Vec factor = 2 * kQuadLimit / max(like(peak, kLeastPeak), peak);
  const Vec rounder = like(peak, kRounder);
  Vec words;
  Vec sums;
  for (int v = 0; v < 4; ++v) {
    const Vec rounded = bitcast(fma(x[v], factor, rounder), DType::I32);
    const Vec byte = v == 3 ? rounded << 24 : (rounded & 255) << (8 * v);
    words = v == 0 ? byte : words | byte;
    sums = v == 0 ? rounded : sums + rounded;
  }
  const Vec total = fold_lanes(sums, [](const Vec& a, const Vec& b) { return a + b; });
  const Vec scale = fma(peak, like(peak, 0.5 / kQuadLimit), peak * 0);  // NaN for an infinity.
  return {reinterpret(words, DType::I8), scale, total - bitcast(rounder, DType::I32) * (4 * words.lanes)};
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
  for (int var = 0; var < kernel.parallel; ++var) axes.push_back(uniform_axis(kernel.extents[var]));
  const double cycles = schedule.cycles / static_cast<double>(likely_extent(kernel.parallel_count()));
  const int lanes = schedule.lanes;
  return for_each_step_in_tasks(emitter, axes, cycles, [&](const std::vector<Step>& steps) {
    const auto along_row = [&](int start, int count) {
      Coords vars;
      for (const Step& step : steps) vars.push_back(step.start);
      vars.push_back(start + lane(count));
      return emitter.point(std::move(vars), count, count);
    };
    Quarters x;
    for (int v = 0; v < 4; ++v) {
      Point point = along_row(v * lanes, lanes);
      emitter.run(point, checks);
      x[v] = broadcast(emitter.value(point, kernel.body[quantize].operands[0]), lanes);
    }
    Point whole = along_row(0, 4 * lanes);
    emitter.supply(whole, quantize, quantize_group(x));
    emitter.run(whole, stores);
  });
}

}  // namespace spotweld::cpu
