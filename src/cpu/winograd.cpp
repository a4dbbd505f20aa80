#include "cpu/winograd.h"

#include <algorithm>

#include "cpu/blocking.h"
#include "cpu/packing.h"
#include "cpu/tile.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

using loops::Id;
using loops::Kernel;
namespace ins = loops::ins;

constexpr int64_t kTaps = 3;
constexpr int64_t kMinSide = 4;
// Channels and columns come in whole vectors on every target. Fewer than this are not worth transforming.
constexpr int64_t kMultiple = 16;
constexpr int64_t kMinChannels = 32;
constexpr int64_t kBlockBytes = 256;     // Along channels and columns: a tile's width, with AVX-512.
constexpr double kTransformCycles = 32;  // Sixteen vectors that pass through the second-level cache.
constexpr double kMaxShareOfDirect =
    0.7;  // The estimate leaves out the wait for memory, which a transform cannot hide.

// The unmasked load that an operand is, perhaps widened.
std::optional<Id> load_behind(const Kernel& kernel, Id id) {
  if (kernel.body[id].kind == ins::Kind(ins::Apply{Arith::Cast})) id = kernel.body[id].operands[0];
  const loops::Instr& load = kernel.body[id];
  const bool plain = load.is<ins::Load>() && load.mask == loops::kNoMask && !load.index.uses(VarKind::Value);
  return plain ? std::optional(id) : std::nullopt;
}

// The image must depend on a pixel and a tap only through their sum, and the other operand on no parallel one of them.
std::optional<Winograd> match(const Kernel& kernel, Id image_load, Id other_load, bool sums_pixels) {
  const Expr& image = kernel.body[image_load].index;
  const Expr& other = kernel.body[other_load].index;
  const int lane_var = kernel.parallel - 1;
  const int row_rank = kernel.rank() - kernel.parallel;
  if (kernel.parallel < (sums_pixels ? 4 : 3) || row_rank < 2 || row_rank > 3) return std::nullopt;
  Winograd found{sums_pixels, other_load};
  found.tap_var = sums_pixels ? lane_var - 3 : kernel.parallel;
  found.merged_channels = !sums_pixels && row_rank == 2;
  for (int var = 0; var < (sums_pixels ? found.tap_var : lane_var); ++var) {
    (sums_pixels || other.uses(VarKind::Loop, var) ? found.group_vars : found.pixel_vars).push_back(var);
  }
  if (sums_pixels) found.pixel_vars = sequence(kernel.parallel, kernel.rank());
  const int channel_var = found.tap_var + (found.merged_channels ? 1 : 2);
  const Expr channels = floor_div(kernel.extents[channel_var], found.merged_channels ? kTaps : 1);
  if (found.pixel_vars.size() < 2 || !channels.is_constant() || kernel.extents[found.tap_var] != kTaps ||
      kernel.extents[found.tap_var + 1] != (found.merged_channels ? channels * kTaps : Expr(kTaps))) {
    return std::nullopt;
  }
  found.channels = channels.value();

  const auto step = [&](int var) { return slope(image, VarKind::Loop, var); };
  const auto across = found.merged_channels ? std::optional(channels) : step(found.tap_var + 1);
  const auto down = step(found.tap_var);
  if (!down || !across || step(found.pixel_vars.end()[-2]) != down || step(found.pixel_vars.back()) != across ||
      step(channel_var) != Expr(1) || image.uses(VarKind::Loop, lane_var)) {
    return std::nullopt;
  }
  for (int var = found.tap_var; sums_pixels && var <= channel_var; ++var) {
    if (other.uses(VarKind::Loop, var)) return std::nullopt;
  }
  for (const int var : found.pixel_vars) found.squares.push_back(kernel.extents[var]);
  for (Expr& side : std::span(found.squares).last(2)) {
    if (ample_extent(side) < kMinSide) return std::nullopt;
    side = ceil_div(side, 2);
  }
  return found;
}

// The length of the fewest equal parts of at most `most`, as a multiple of `unit`.
int64_t even_part(int64_t whole, int64_t most, int64_t unit) {
  return ceil_div(ceil_div(whole, ceil_div(whole, std::max(most / unit, int64_t{1}) * unit)), unit).value() * unit;
}

// A block's three matrices, sixteen of each, take most of the second-level cache.
void choose_blocks(Winograd& plan, int64_t columns, DType dtype, const Target& target) {
  const int64_t element = byte_size(dtype);
  const int64_t room = target.l2_bytes * 3 / 4 / element / 16;
  const int64_t squares = likely_extent(element_count(plan.squares));
  const int64_t side = kBlockBytes / element;
  plan.column_block = even_part(columns, side, kMultiple);
  const int64_t depth = room >= 3 * side * side ? side : side / 2;
  plan.channel_block = even_part(plan.channels, depth, kMultiple);
  const int64_t fitting =
      std::max((room - plan.channel_block * plan.column_block) / (plan.channel_block + plan.column_block), kMultiple);
  plan.square_block = even_part(squares, fitting, 1);
  plan.tile = choose_tile(plan.sums_pixels ? plan.channel_block : plan.square_block, plan.column_block, dtype,
                          plan.sums_pixels ? 0 : plan.channel_block * element, target)
                  .tile;
  if (!plan.sums_pixels) plan.square_block = ceil_div(plan.square_block, plan.tile.rows).value() * plan.tile.rows;
}

}  // namespace

std::optional<Winograd> plan_winograd(const Kernel& kernel, const Target& target) {
  const std::optional<Id> dot = loops::find<ins::Reduce>(kernel);
  const Expr& columns = kernel.extents[kernel.parallel - 1];
  if (!dot || !columns.is_constant()) return std::nullopt;
  const std::optional<Id> image = load_behind(kernel, kernel.body[*dot].operands[0]);
  const std::optional<Id> other = load_behind(kernel, kernel.body[*dot].operands[1]);
  if (!image || !other) return std::nullopt;
  std::optional<Winograd> plan = match(kernel, *image, *other, false);
  if (!plan) plan = match(kernel, *image, *other, true);
  const auto suits = [](int64_t count) { return count >= kMinChannels && count % kMultiple == 0; };
  if (!plan || !suits(plan->channels) || !suits(columns.value())) return std::nullopt;

  if (choose_blocking(kernel, target).pairs != Pairs::None) return std::nullopt;

  const DType dtype = kernel.body[*dot].dtype;
  choose_blocks(*plan, columns.value(), dtype, target);
  const int64_t squares = likely_extent(element_count(plan->squares));
  const auto each = [](int64_t block) { return 1 / static_cast<double>(block); };
  // For one square, one channel and one vector of columns. Each matrix is transformed once for each block that uses it.
  const double transforms = each(plan->column_block) + each(plan->sums_pixels ? plan->channel_block : plan->channels) +
                            each(plan->sums_pixels ? squares : plan->square_block);
  const auto vectors = static_cast<double>(byte_size(dtype)) / target.vector_bytes();
  int64_t count = squares * plan->channels * columns.value();
  for (const int var : plan->group_vars) count *= likely_extent(kernel.extents[var]);
  plan->cycles = static_cast<double>(count) * vectors * (8 + kTransformCycles * transforms);
  const double direct = static_cast<double>(likely_extent(element_count(kernel.extents))) * vectors / 2;
  return plan->cycles <= kMaxShareOfDirect * direct ? plan : std::nullopt;
}

}  // namespace spotweld::cpu
