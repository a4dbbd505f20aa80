#include "cpu/amx_groups.h"

#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {

AmxGroups::AmxGroups(Emitter& emitter, Id product)
    : emitter_(emitter),
      function_(emitter.function()),
      kernel_(emitter.kernel()),
      product_(kernel_.body[product]),
      bits_(product_.as<loops::ins::ByteProduct>()->bits),
      is_scaled_(kernel_.body[loops::find<loops::ins::Reduce>(kernel_).value()].dtype != DType::I32),
      group_(static_cast<int>(kernel_.extents.back().value())),
      groups_(kernel_.extents.begin() + kernel_.parallel, kernel_.extents.end() - 1),
      amx_(emitter, group_),
      codes_(emitter.allocate_scratch(DType::I8, element_count(groups_) * Amx::kSide * group_)),
      offsets_(emitter.allocate_scratch(DType::I32, element_count(groups_) * Amx::kSide)),
      weights_(emitter.allocate_scratch(DType::U8, Amx::kSide * group_)),
      sums_(emitter.allocate_scratch(DType::I32, Amx::kSide * Amx::kSide)) {}

Coords AmxGroups::at_group(Coords vars, const Expr& group) const {
  const Coords place = delinearize(emitter_.name(group), groups_);
  for (size_t k = 0; k < place.size(); ++k) vars[kernel_.parallel + k] = emitter_.name(place[k]);
  return vars;
}

void AmxGroups::copy_codes(const Expr& height, const std::function<Coords(const Expr&)>& at_row) {
  emitter_.loop(height, [&](const Expr& row) {
    const Variable total = function_.variable(function_.constant(Scalar::of_int(DType::I32, 0)));
    emitter_.loop(element_count(groups_), [&](const Expr& group) {
      Coords vars = at_group(at_row(row), group);
      vars.back() = lane(group_);
      Point point = emitter_.point(std::move(vars), group_, group_);
      const Expr place = group * Amx::kSide + row;
      function_.store(codes_ + emitter_.scalar(place * group_),
                      broadcast(emitter_.value(point, product_.operands[0]), group_));
      const Vec offset = emitter_.value(point, product_.operands[2]) << (bits_ - 1);
      is_scaled_ ? function_.store(offsets_ + emitter_.scalar(place), offset) : total.set(total.get() + offset);
    });
    if (!is_scaled_) function_.store(offsets_ + emitter_.scalar(row), total.get());
  });
}

// Whether a tile register can load the weights from where they are.
bool AmxGroups::lies_in_strips() const {
  const loops::Instr& load = kernel_.body[product_.operands[1]];
  if (bits_ != 8 || !load.is<loops::ins::Load>() || load.mask != loops::kNoMask) return false;
  const Coords at = dims_of(
      Shape{ceil_div(kernel_.extents[kernel_.parallel - 1], op::kStripColumns), group_ / 4, op::kStripColumns, 4});
  const auto address = [&](const Expr& step, const Expr& column, const Expr& byte) {
    Coords vars = counters(VarKind::Loop, kernel_.extents);
    vars[kernel_.parallel - 1] = at[0] * op::kStripColumns + column;
    vars.back() = 4 * step + byte;
    return substitute(load.index, VarKind::Loop, vars);
  };
  return address(at[1], at[2], at[3]) - address(0, 0, 0) == at[1] * amx::kRowBytes + 4 * at[2] + at[3];
}

Pointer AmxGroups::weights_of(Coords vars, const Step& strip, int64_t position) {
  Expr& column = vars[kernel_.parallel - 1];
  if (lies_in_strips()) {
    column = strip.start;
    vars.back() = 0;
    Point point = emitter_.point(vars);
    return emitter_.pointer_to(point, product_.operands[1]);
  }
  const Pointer own = weights_ + position * op::kStripColumns * group_;
  const int stored = group_ * bits_ / 32;
  column = strip.start + floor_div(lane(amx::kRowBytes), 4);
  for (int64_t step = 0; step < stored; ++step) {
    vars.back() = 4 * step + mod(lane(amx::kRowBytes), 4);
    Point point = emitter_.point(vars, amx::kRowBytes, amx::kRowBytes);
    const Vec bytes = broadcast(emitter_.value(point, product_.operands[1]), amx::kRowBytes);
    function_.store(own + step * amx::kRowBytes, bits_ == 4 ? bytes & 15 : bytes);
    if (bits_ == 4) function_.store(own + (stored + step) * amx::kRowBytes, bytes >> 4);
  }
  return own;
}

void AmxGroups::multiply(const Coords& corner, const Expr& height, const std::vector<Step>& strips,
                         const std::function<void(const Coords&)>& prefetch, const Take& take) {
  const Amx::Extent extent{height, static_cast<int>(strips.size())};
  const Expr groups = element_count(groups_);
  const auto add_group = [&](const Expr& group) {
    const Coords vars = at_group(corner, group);
    prefetch(vars);
    std::vector<Pointer> weights;
    weights.reserve(strips.size());
    for (const Step& strip : strips) weights.push_back(weights_of(vars, strip, std::ssize(weights)));
    amx_.multiply(extent, codes_ + emitter_.scalar(group * Amx::kSide * group_), weights);
  };
  const auto hand_over = [&](const Expr& group) {
    const Coords vars = at_group(corner, group);
    emitter_.loop(height, [&](const Expr& row) {
      const Vec offset = function_.load(offsets_ + emitter_.scalar(group * Amx::kSide + row), 1);
      for (int64_t strip = 0; strip < extent.strips; ++strip) {
        const Pointer sums = sums_ + emitter_.scalar(row * Amx::kSide + strip * op::kStripColumns);
        take(vars, row, strip, function_.load(sums, op::kStripColumns) - offset);
      }
    });
  };
  amx_.clear(extent);
  if (!is_scaled_) {
    emitter_.loop(groups, add_group);
    amx_.store(extent, sums_, Amx::kSide);
    return hand_over(0);
  }
  // The tile unit sums the next group while the vector units scale this one.
  add_group(0);
  emitter_.loop(groups, [&](const Expr& group) {
    amx_.store(extent, sums_, Amx::kSide);
    emitter_.when_positive(groups - 1 - group, [&] {
      amx_.clear(extent);
      add_group(group + 1);
    });
    hand_over(group);
  });
}

}  // namespace spotweld::cpu
