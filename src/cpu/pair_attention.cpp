#include "cpu/pair_attention.h"

#include "cpu/instructions.h"
#include "cpu/register_tile.h"

namespace spotweld::cpu {

namespace ins = loops::ins;

bool PairAttention::suits(const loops::Kernel& kernel, const Target& target) {
  const std::optional<Id> product = loops::find<ins::Product>(kernel);
  if ((!target.amx && !target.bfloat16) || !product || !kernel.extents.back().is_constant() ||
      !kernel.extents[kernel.parallel - 2].is_constant()) {
    return false;
  }
  const std::vector<Id>& factors = kernel.body[*product].operands;
  return bfloat16_behind(kernel, factors[0]) && bfloat16_behind(kernel, factors[1]) &&
         bfloat16_behind(kernel, kernel.body[loops::find<ins::Attend>(kernel).value()].operands[1]);
}

PairAttention::PairAttention(Emitter& emitter, int64_t block)
    : emitter_(emitter),
      function_(emitter.function()),
      kernel_(emitter.kernel()),
      product_(loops::find<ins::Product>(kernel_).value()),
      attend_(loops::find<ins::Attend>(kernel_).value()),
      key_var_(kernel_.parallel),
      width_(kernel_.tile.value().lanes),
      depth_steps_(ceil_div(kernel_.extents.back(), kPairStep).value()),
      multiplier_(emitter, function_.target().amx ? Pairs::Amx : Pairs::DotProduct, Amx::kSide,
                  std::max(depth_steps_, block / kPairStep), Amx::Passing::Neither),
      tile_(emitter.allocate_scratch(DType::I32, multiplier_.tile_length())),
      queries_(emitter.allocate_scratch(DType::I32, width_ / kPairLanes * multiplier_.strip_length())),
      weights_(emitter.allocate_scratch(DType::I32, width_ / kPairLanes * multiplier_.strip_length())),
      sums_(emitter.allocate_scratch(DType::F32, Amx::kSide * width_)) {}

Id PairAttention::operand(Id instr, int position) const {
  return bfloat16_behind(kernel_, kernel_.body[instr].operands[position]).value();
}

Expr PairAttention::length_of(const Expr& step, const Expr& total) const {
  return mod(total, kPairStep) == 0 ? kPairStep : emitter_.name(clamp(total - step * kPairStep, 1, kPairStep));
}

void PairAttention::start_panel(const Coords& vars, const std::vector<Step>& vectors) {
  vars_ = vars;
  count_ = std::ssize(vectors);
  const LeastExponent least(function_);
  emitter_.loop(depth_steps_, [&](const Expr& step) {
    const auto bits = [&](int64_t strip, const Expr& k) {
      Coords at = vars;
      at.back() = step * kPairStep + k;
      Point point = vector_point(emitter_, std::move(at), kPairLanes, vectors[strip]);
      return multiplier_.bits_of(point, operand(product_, 1));
    };
    multiplier_.store_strips(queries_, count_, step, length_of(step, kernel_.extents.back()), bits, least);
  });
  query_exponent_ = least.get();
}

void PairAttention::multiply_keys(const Expr& first, const Expr& end, const Pointer& scores) const {
  static_assert(Amx::kSide == kPairStep);
  emitter_.loop(ceil_div(end - first, Amx::kSide), [&](const Expr& tile) {
    const Expr height = length_of(tile, end - first);
    const LeastExponent least(function_);
    emitter_.loop(height, [&](const Expr& row) {
      Coords at = vars_;
      at[key_var_] = first + tile * Amx::kSide + row;
      for (int64_t step = 0; step < depth_steps_; ++step) {
        const int active = static_cast<int>(length_of(step, kernel_.extents.back()).value());
        at.back() = step * kPairStep + lane(active);
        Point point = emitter_.point(at, kPairStep, active);
        multiplier_.store_row(tile_, row, step, multiplier_.pairs_along(point, operand(product_, 0)), least);
      }
    });
    const Pointer sums = scores + emitter_.scalar(tile * Amx::kSide * width_);
    multiplier_.multiply({height, depth_steps_, tile_, queries_, count_, sums, width_}, least.get(), query_exponent_);
  });
}

// Values run along their features, so pairs of keys are joined and then transposed. Returns the least exponent.
Vec PairAttention::copy_values(const Expr& first, const Expr& keys, const Step& features) const {
  const LeastExponent least(function_);
  const Axis parts = uniform_axis(features.width, kPairLanes);
  emitter_.loop(ceil_div(keys, kPairStep), [&](const Expr& step) {
    const Expr length = length_of(step, keys);
    for_each_step(emitter_, parts, 0, parts.steps(), [&](const Step& part) {
      const auto bits = [&](int64_t k) {
        Coords at = vars_;
        at[key_var_] = first + step * kPairStep + min(k, length - 1);
        at[kernel_.parallel - 2] = features.start + part.start + lane(static_cast<int>(part.width));
        Point point = emitter_.point(std::move(at), kPairLanes, static_cast<int>(part.width));
        const Vec own = multiplier_.bits_of(point, operand(attend_, 1));
        return length == kPairStep ? own : select(emitter_.scalar(length - k) > 0, own, like(own, 0));
      };
      std::vector<Vec> pairs;
      for (int64_t k = 0; k < kPairStep; k += 2) pairs.push_back(bits(k) | bits(k + 1) << 16);
      const std::vector<Vec> rows = transpose(pairs);
      for (int64_t row = 0; row < part.width; ++row)
        multiplier_.store_row(tile_, part.start + row, step, rows[row], least);
    });
  });
  return least.get();
}

void PairAttention::mix_values(const Expr& first, const Expr& end, const Pointer& weights,
                               const std::vector<Vec>& factors, const Pointer& mixed) const {
  const Expr keys = end - first;
  const Expr steps = ceil_div(keys, kPairStep);
  const LeastExponent least(function_);
  emitter_.loop(steps, [&](const Expr& step) {
    // A weight is at most 1. If it is NaN, so is the total that the result is divided by.
    const auto bits = [&](int64_t strip, const Expr& k) {
      const Pointer place = weights + emitter_.scalar((step * kPairStep + k) * width_ + strip * kPairLanes);
      const Vec rounded = bitcast(function_.load(place, kPairLanes), DType::I32) + 0x8000;
      return unsigned_shr(rounded, like(rounded, 16));
    };
    multiplier_.store_strips(weights_, count_, step, length_of(step, keys), bits, least);
  });
  const Vec weight_exponent = least.get();
  const Axis tiles = uniform_axis(kernel_.extents[kernel_.parallel - 2], Amx::kSide);
  for_each_step(emitter_, tiles, 0, tiles.steps(), [&](const Step& features) {
    const Vec value_exponent = copy_values(first, keys, features);
    multiplier_.multiply({features.width, steps, tile_, weights_, count_, sums_, width_}, value_exponent,
                         weight_exponent);
    emitter_.loop(features.width, [&](const Expr& row) {
      for (int64_t strip = 0; strip < count_; ++strip) {
        const Pointer total = mixed + emitter_.scalar((features.start + row) * width_ + strip * kPairLanes);
        const Vec own = function_.load(sums_ + emitter_.scalar(row * width_ + strip * kPairLanes), kPairLanes);
        function_.store(total, fma(function_.load(total, kPairLanes), factors[strip], own));
      }
    });
  });
}

}  // namespace spotweld::cpu
