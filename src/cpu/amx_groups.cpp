#include "cpu/amx_groups.h"

#include "cpu/register_tile.h"
#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {

AmxGroups::AmxGroups(Emitter& emitter, Id product, int64_t rows)
    : emitter_(emitter),
      function_(emitter.function()),
      kernel_(emitter.kernel()),
      product_(kernel_.body[product]),
      bits_(product_.as<loops::ins::ByteProduct>()->bits),
      total_(kernel_.body[loops::find<loops::ins::Reduce>(kernel_).value()]),
      is_scaled_(total_.dtype != DType::I32),
      group_(static_cast<int>(kernel_.extents.back().value())),
      groups_(kernel_.extents.begin() + kernel_.parallel, kernel_.extents.end() - 1),
      amx_(emitter, group_),
      codes_(emitter.allocate_scratch(DType::I8, element_count(groups_) * rows * group_)),
      scales_(emitter.allocate_scratch(DType::F32, element_count(groups_) * rows)),
      offsets_(emitter.allocate_scratch(DType::I32, max(element_count(groups_), 1) * rows)),
      weights_(
          emitter.allocate_scratch(DType::U8, lies_in_strips() ? 0 : element_count(groups_) * Amx::kSide * group_)),
      sums_(emitter.allocate_scratch(DType::I32, amx::kRows * op::kStripColumns)) {
  ensure(!is_scaled_ || (dependences(kernel_)[total_.operands[1]] & loops::var_bit(kernel_.parallel - 1)) == 0,
         "the second factor is the codes' scale");
}

Coords AmxGroups::at_group(Coords vars, const Expr& group) const {
  const Coords place = delinearize(emitter_.name(group), groups_);
  for (size_t k = 0; k < place.size(); ++k) vars[kernel_.parallel + k] = emitter_.name(place[k]);
  return vars;
}

Expr AmxGroups::place_of(const Expr& row, const Expr& group) {
  return (emitter_.name(floor_div(row, Amx::kSide)) * element_count(groups_) + group) * Amx::kSide +
         emitter_.name(mod(row, Amx::kSide));
}

// The last row is repeated, since a scale that happened to be denormal would be slow.
void AmxGroups::copy_codes(const Expr& height, const std::function<Coords(const Expr&)>& at_row) {
  emitter_.loop(ceil_div(height, amx::kRows) * amx::kRows, [&](const Expr& row) {
    const Coords own = at_row(min(row, height - 1));
    const Variable total = function_.variable(function_.constant(Scalar::of_int(DType::I32, 0)));
    emitter_.loop(element_count(groups_), [&](const Expr& group) {
      Coords vars = at_group(own, group);
      vars.back() = lane(group_);
      Point point = emitter_.point(std::move(vars), group_, group_);
      const Expr place = place_of(row, group);
      function_.store(codes_ + emitter_.scalar(place * group_),
                      broadcast(emitter_.value(point, product_.operands[0]), group_));
      const Vec offset = emitter_.value(point, product_.operands[2]) << (bits_ - 1);
      if (!is_scaled_) return total.set(total.get() + offset);
      function_.store(offsets_ + emitter_.scalar(place), offset);
      function_.store(scales_ + emitter_.scalar(place), emitter_.value(point, total_.operands[1]));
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

void AmxGroups::unpack(const Coords& corner, const Step& strip, int64_t position, const Fetch& prefetch) {
  const int stored = group_ * bits_ / 32;
  emitter_.loop(element_count(groups_), [&](const Expr& group) {
    const Pointer own = weights_of(corner, group, strip, position);
    Coords vars = at_group(corner, group);
    prefetch(vars);
    vars[kernel_.parallel - 1] = strip.start + floor_div(lane(amx::kRowBytes), 4);
    for (int64_t step = 0; step < stored; ++step) {
      vars.back() = 4 * step + mod(lane(amx::kRowBytes), 4);
      Point point = emitter_.point(vars, amx::kRowBytes, amx::kRowBytes);
      const Vec bytes = broadcast(emitter_.value(point, product_.operands[1]), amx::kRowBytes);
      function_.store(own + step * amx::kRowBytes, bits_ == 4 ? bytes & 15 : bytes);
      if (bits_ == 4) function_.store(own + (stored + step) * amx::kRowBytes, bytes >> 4);
    }
  });
}

Pointer AmxGroups::weights_of(const Coords& corner, const Expr& group, const Step& strip, int64_t position) {
  if (!lies_in_strips())
    return weights_ + emitter_.scalar((position * element_count(groups_) + group) * op::kStripColumns * group_);
  Coords vars = at_group(corner, group);
  vars[kernel_.parallel - 1] = strip.start;
  vars.back() = 0;
  Point point = emitter_.point(std::move(vars));
  return emitter_.pointer_to(point, product_.operands[1]);
}

void AmxGroups::multiply(const Coords& corner, const Expr& height, const std::vector<Step>& strips,
                         const Prefetch& prefetch, const Pointer& totals) {
  const Expr blocks = ceil_div(height, is_scaled_ ? amx::kRows : Amx::kSide);
  const int64_t unpacking = lies_in_strips() ? 0 : std::ssize(strips);
  const Expr turns = unpacking + (is_scaled_ ? std::ssize(strips) : 1) * blocks;
  const auto in_turn = [&](const Expr& turn) -> Fetch {
    return [&, turn](const Coords& vars) { prefetch(vars, turn, turns); };
  };
  for (int64_t position = 0; position < unpacking; ++position)
    unpack(corner, strips[position], position, in_turn(position));
  if (!is_scaled_) {
    return emitter_.loop(blocks, [&](const Expr& block) {
      sum_exactly(corner, block * Amx::kSide, min(height - block * Amx::kSide, Amx::kSide), strips,
                  in_turn(unpacking + block), totals);
    });
  }
  for (int64_t position = 0; position < std::ssize(strips); ++position) {
    emitter_.loop(blocks, [&](const Expr& block) {
      sum_scaled(corner, block * amx::kRows, strips[position], position, in_turn(unpacking + position * blocks + block),
                 totals);
    });
  }
}

// One block of up to 32 by 32, over all groups.
void AmxGroups::sum_exactly(const Coords& corner, const Expr& top, const Expr& height, const std::vector<Step>& strips,
                            const Fetch& prefetch, const Pointer& totals) {
  const Amx::Extent extent{height, static_cast<int>(strips.size())};
  amx_.clear(extent);
  emitter_.loop(element_count(groups_), [&](const Expr& group) {
    prefetch(at_group(corner, group));
    std::vector<Pointer> weights;
    weights.reserve(strips.size());
    for (const Step& strip : strips) weights.push_back(weights_of(corner, group, strip, std::ssize(weights)));
    amx_.multiply(extent, codes_ + emitter_.scalar(place_of(top, group) * group_), weights);
  });
  amx_.store(extent, totals + emitter_.scalar(top * Amx::kSide), Amx::kSide);
  emitter_.loop(height, [&](const Expr& row) {
    const Vec offset = function_.load(offsets_ + emitter_.scalar(top + row), 1);
    for (int64_t strip = 0; strip < extent.strips; ++strip) {
      const Pointer total = totals + emitter_.scalar((top + row) * Amx::kSide + strip * op::kStripColumns);
      function_.store(total, function_.load(total, op::kStripColumns) - offset);
    }
  });
}

// One block of 16 by 16, whose totals stay in vector registers. The tile unit sums the next group while the vector
// units scale this one.
void AmxGroups::sum_scaled(const Coords& corner, const Expr& top, const Step& strip, int64_t position,
                           const Fetch& prefetch, const Pointer& totals) {
  const Amx::Extent extent{amx::kRows, 1};
  const Expr groups = element_count(groups_);
  const Expr first = emitter_.name(place_of(top, 0));
  const auto start_group = [&](const Expr& group) {
    amx_.clear(extent);
    amx_.multiply(extent, codes_ + emitter_.scalar((first + group * Amx::kSide) * group_),
                  std::array{weights_of(corner, group, strip, position)});
  };
  const RegisterTile tile(function_, DType::F32, amx::kRows, 1, op::kStripColumns);
  const Id product = loops::find<loops::ins::ByteProduct>(kernel_).value();
  start_group(0);
  emitter_.loop(groups, [&](const Expr& group) {
    amx_.store(extent, sums_, op::kStripColumns);
    emitter_.when_positive(groups - 1 - group, [&] { start_group(group + 1); });
    const Coords vars = at_group(corner, group);
    prefetch(vars);
    const Vec place = emitter_.scalar(first + group * Amx::kSide);
    tile.for_each([&](int64_t row, int64_t /*vector*/, const Variable& total) {
      // The weights and their scales are padded to whole vectors.
      Point point = vector_point(emitter_, vars, op::kStripColumns, {strip.start, op::kStripColumns});
      point.values[product] = function_.load(sums_ + row * op::kStripColumns, op::kStripColumns) -
                              function_.load(offsets_ + place + row, 1);
      total.set(fma(emitter_.value(point, total_.operands[0]), function_.load(scales_ + place + row, 1), total.get()));
    });
  });
  const Pointer own = totals + emitter_.scalar(top * Amx::kSide + position * op::kStripColumns);
  tile.for_each([&](int64_t row, int64_t /*vector*/, const Variable& total) {
    function_.store(own + row * Amx::kSide, total.get());
  });
}

}  // namespace spotweld::cpu
