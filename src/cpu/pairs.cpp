#include "cpu/pairs.h"

#include <numeric>

#include "cpu/bytes.h"
#include "cpu/register_tile.h"

namespace spotweld::cpu {
namespace {

// A BF16 with the biased exponent e is a multiple of 2^(e - 134). If two exponents add up to this, the products and all
// their sums are multiples of 2^-126, the least normal number.
constexpr int kLeastExponentSum = 142;
constexpr int64_t kMaxPairSums = 24;  // Registers.
constexpr int64_t kPairUnroll = 4;

}  // namespace

LeastExponent::LeastExponent(Function& function)
    : least_(function.variable(function.constant(Scalar::of_int(DType::I16, 0x7fff), kPairStep))) {}

// Subtracting one makes a zero the largest magnitude.
void LeastExponent::note(const Vec& pairs) const {
  least_.set(min(least_.get(), (reinterpret(pairs, DType::I16) - 1) & 0x7fff));
}

Vec LeastExponent::get() const {
  Vec least = least_.get();
  while (least.lanes > 1) {
    std::vector<int> picks(least.lanes);
    std::iota(picks.begin(), picks.end(), 0);
    const std::span<const int> all = picks;
    least = min(shuffle(least, least, all.first(all.size() / 2)), shuffle(least, least, all.last(all.size() / 2)));
  }
  return (cast(least, DType::I32) + 1) >> 7;
}

std::optional<Id> bfloat16_behind(const loops::Kernel& kernel, Id id) {
  const loops::Instr& instr = kernel.body[id];
  const bool widens = instr.kind == loops::ins::Kind(loops::ins::Apply{Arith::Cast}) && instr.dtype == DType::F32 &&
                      kernel.body[instr.operands[0]].dtype == DType::BF16;
  return widens ? std::optional(instr.operands[0]) : std::nullopt;
}

PairMultiplier::PairMultiplier(Emitter& emitter, Pairs pairs, int64_t rows, int64_t steps, Amx::Passing passing)
    : emitter_(emitter), function_(emitter.function()), rows_(rows), steps_(steps) {
  if (pairs != Pairs::Amx) return;
  ensure(rows == Amx::kSide, "a tile fills AMX's registers");
  amx_.emplace(emitter, amx::kRowBytes, passing);
  run_sums_ = emitter.allocate_scratch(DType::F32, Amx::kSide * Amx::kSide);
}

void PairMultiplier::release() const {
  if (amx_) amx_->release();
}

void PairMultiplier::store_row(const Pointer& tile, const Expr& row, const Expr& step, const Vec& pairs,
                               const LeastExponent& least) const {
  least.note(pairs);
  function_.store(tile + emitter_.scalar((step * rows_ + row) * kPairLanes), pairs);
}

Vec PairMultiplier::pairs_along(Point& point, Id id) const {
  const Vec values = bitcast(broadcast(emitter_.value(point, id), kPairStep), DType::I16);
  const Vec active = emitter_.active_lanes(point);
  return reinterpret(active ? select(active, values, like(values, 0)) : values, DType::I32);
}

// An odd number of cache lines, so that a panel's strips fall in different sets.
int64_t PairMultiplier::strip_length() const { return (steps_ * kPairLanes + 1) * kPairLanes; }

void PairMultiplier::store_strips(const Pointer& strips, int64_t count, const Expr& step, const Expr& length,
                                  const std::function<Vec(int64_t, const Expr&)>& bits,
                                  const LeastExponent& least) const {
  const auto element = [&](int64_t strip, const Expr& k) {
    const Vec own = bits(strip, min(k, length - 1));
    return length == kPairStep ? own : select(emitter_.scalar(length - k) > 0, own, like(own, 0));
  };
  emitter_.loop(kPairLanes, [&](const Expr& pair) {
    const Pointer to = strips + emitter_.scalar((step * kPairLanes + pair) * kPairLanes);
    for (int64_t strip = 0; strip < count; ++strip) {
      const Vec pairs = element(strip, 2 * pair) | element(strip, 2 * pair + 1) << 16;
      least.note(pairs);
      function_.store(to + strip * strip_length(), pairs);
    }
  });
}

void PairMultiplier::store_columns(const Pointer& strip, const Expr& step, const std::function<Vec(int)>& pairs,
                                   const LeastExponent& least) const {
  std::vector<Vec> columns;
  for (int column = 0; column < kPairLanes; ++column) least.note(columns.emplace_back(pairs(column)));
  const Pointer to = strip + emitter_.scalar(step * kPairLanes * kPairLanes);
  for (int64_t pair = 0; const Vec& row : transpose(columns)) function_.store(to + kPairLanes * pair++, row);
}

Vec PairMultiplier::bits_of(Point& point, Id id) const {
  return cast(bitcast(broadcast(emitter_.value(point, id), kPairLanes), DType::I16), DType::I32) & 0xffff;
}

void PairMultiplier::multiply(const Product& product, const Vec& first_exponent, const Vec& second_exponent) const {
  const Vec is_normal =
      (min(first_exponent, second_exponent) > 0) & (first_exponent + second_exponent >= kLeastExponentSum);
  function_.when(is_normal, [&] { amx_ ? multiply_tiles(product) : multiply_vectors(product, true); });
  function_.when(~is_normal, [&] { multiply_vectors(product, false); }, /*rare=*/true);
}

void PairMultiplier::multiply_tiles(const Product& product) const {
  const Amx& amx = amx_.value();
  for (int64_t first = 0; first < product.count; first += 2) {
    const Amx::Extent extent{product.height, static_cast<int>(std::min<int64_t>(product.count - first, 2))};
    const Pointer sums = product.sums + first * kPairLanes;
    amx.clear(extent);
    emitter_.loop(product.steps, [&](const Expr& step) {
      const Pointer rows = product.tile + emitter_.scalar(step * (rows_ * kPairLanes));
      const Pointer columns = product.strips + emitter_.scalar(step * kPairLanes * kPairLanes + first * strip_length());
      amx.multiply(extent, {&function_, rows.ir, DType::BF16}, std::array{columns, columns + strip_length()});
      if (first == 0) product.prefetch(step);
    });
    emitter_.when_positive(1 - product.run, [&] { amx.store(extent, sums, product.row_length); });
    emitter_.when_positive(product.run, [&] {
      amx.store(extent, run_sums_, Amx::kSide);
      emitter_.loop(product.height, [&](const Expr& row) {
        for (int64_t strip = 0; strip < extent.strips; ++strip) {
          const Pointer total = sums + emitter_.scalar(row * product.row_length + strip * kPairLanes);
          const Pointer own = run_sums_ + emitter_.scalar(row * Amx::kSide + strip * kPairLanes);
          function_.store(total, function_.load(total, kPairLanes) + function_.load(own, kPairLanes));
        }
      });
    });
  }
}

// Rows and columns past the end hold whatever the scratch memory did. Widened operands take twice the registers.
void PairMultiplier::multiply_vectors(const Product& product, bool in_pairs) const {
  int64_t height = std::min(in_pairs ? kMaxPairSums / product.count : 4, rows_);
  while (rows_ % height != 0) --height;
  const int64_t unroll = in_pairs && !function_.target().emulated ? kPairUnroll : 1;
  emitter_.loop(ceil_div(product.height, height), [&](const Expr& part) {
    RegisterTile tile(function_, DType::F32, height, product.count, kPairLanes);
    emitter_.loop(product.steps, [&](const Expr& step) {
      if (in_pairs) emitter_.when_positive(1 - part, [&] { product.prefetch(step); });
      emitter_.loop(kPairLanes / unroll, [&](const Expr& turn) {
        const Pointer rows =
            product.tile + emitter_.scalar((step * rows_ + part * height) * kPairLanes + turn * unroll);
        const Pointer columns = product.strips + emitter_.scalar((step * kPairLanes + turn * unroll) * kPairLanes);
        for (int64_t k = 0; k < unroll; ++k) {
          tile.for_each([&](int64_t row, int64_t strip, const Variable& sum) {
            const Vec pair = function_.load(rows + (row * kPairLanes + k), 1);
            const Vec pairs = function_.load(columns + (strip * strip_length() + k * kPairLanes), kPairLanes);
            if (in_pairs) return sum.set(pair_product(sum.get(), pairs, pair));
            for (const int which : {0, 1})
              sum.set(fma(widen_from_pair(pair, which), widen_from_pair(pairs, which), sum.get()));
          });
        }
      });
    });
    const Pointer own = product.sums + emitter_.scalar(part * height * product.row_length);
    tile.deposit(emitter_, product.run,
                 [&](int64_t row, int64_t strip) { return own + (row * product.row_length + strip * kPairLanes); });
  });
}

}  // namespace spotweld::cpu
