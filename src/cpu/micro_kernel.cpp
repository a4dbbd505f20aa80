#include "cpu/micro_kernel.h"

#include <algorithm>
#include <array>

#include "cpu/amx.h"
#include "cpu/bytes.h"
#include "cpu/instructions.h"

namespace spotweld::cpu {
namespace {

// Of AVX-512's tile, which is two vectors wide.
constexpr int kWideRows = 6;
constexpr int kLeastRows = 4;     // Two dot products start in each cycle, and take four.
constexpr int64_t kFewRows = 64;  // With more, one slow tile matters little.

class GroupMultiplier {
 public:
  GroupMultiplier(const loops::ins::ByteProduct& product, const GroupOperands& group, const Target& target)
      : bits_(product.bits),
        group_(group),
        // Arm multiplies signed bytes, so there the offset of 8-bit weights comes off at once.
        signs_weights_(target.isa == Isa::Neon && bits_ == 8),
        lanes_(target.vector_bytes() / 4) {}

  std::vector<Vec> dot_products() {
    std::vector<Vec> sums = offsets();
    for (int step = 0; step < group_.steps / 2; ++step) {
      for (const int own : {step, step + group_.steps / 2}) {
        for_each(weights(own), own,
                 [&](size_t k, const Vec& bytes, const Vec& codes) { sums[k] = dot_product(sums[k], bytes, codes); });
      }
    }
    return sums;
  }

  std::vector<Vec> quads() {
    std::vector<Vec> sums = offsets();
    for (int step = 0; step < group_.steps / 2; ++step) {
      const int other = step + group_.steps / 2;
      const std::vector<Vec> first = weights(step);
      const std::vector<Vec> second = weights(other);
      for (int row = 0; row < group_.rows; ++row) {
        const Vec a = group_.codes(row, step);
        const Vec b = group_.codes(row, other);
        for (int vector = 0; vector < group_.vectors; ++vector) {
          Vec& sum = sums[row * group_.vectors + vector];
          sum = sum + add_pairs(multiply_pairs(first[vector], a) + multiply_pairs(second[vector], b));
        }
      }
    }
    return sums;
  }

  std::vector<Vec> nibbles() {
    std::vector<Vec> shorts(count());
    for (int step = 0; step < group_.steps / 2; ++step) {
      for (const int own : {step, step + group_.steps / 2}) accumulate(shorts, weights(own), own);
    }
    std::vector<Vec> sums = offsets();
    for (size_t k = 0; k < count(); ++k) sums[k] = sums[k] + add_pairs(shorts[k]);
    return sums;
  }

  // A code takes the upper byte of its 16 bits, where it has its sign, so the sums come out 256 times too large.
  std::vector<Vec> words() {
    std::vector<Vec> scaled(count());
    for (int step = 0; step < group_.steps; ++step) {
      std::vector<std::array<Vec, 2>> vectors;
      for (const Vec& bytes : weights(step)) {
        const Vec pairs = reinterpret(bytes, DType::I16);
        vectors.push_back({pairs & 255, unsigned_shr(pairs, like(pairs, 8))});
      }
      auto sum = scaled.begin();
      for (int row = 0; row < group_.rows; ++row) {
        const Vec codes = reinterpret(broadcast(reinterpret(group_.codes(row, step), DType::I32), lanes_), DType::I16);
        for (const auto& [even, odd] : vectors) {
          const Vec products = multiply_words(even, codes << 8) + multiply_words(odd, codes & -256);
          *sum = pinned(*sum ? *sum + products : products);
          ++sum;
        }
      }
    }
    std::vector<Vec> sums = offsets();
    for (size_t k = 0; k < count(); ++k) sums[k] = sums[k] + (scaled[k] >> 8);
    return sums;
  }

 private:
  size_t count() const { return static_cast<size_t>(group_.rows) * group_.vectors; }
  static Vec nibble(const Vec& bytes, bool high) { return high ? bytes >> 4 : bytes & 15; }

  // What the sums start from: the products of the codes with the weights' offset.
  std::vector<Vec> offsets() const {
    std::vector<Vec> sums;
    for (int row = 0; row < group_.rows; ++row) {
      const Vec codes = broadcast(group_.sum_of_codes(row), lanes_);
      sums.insert(sums.end(), group_.vectors,
                  signs_weights_ ? broadcast(like(codes, 0), lanes_) : -codes << (bits_ - 1));
    }
    return sums;
  }

  std::vector<Vec> weights(int step) const {
    std::vector<Vec> vectors;
    for (int vector = 0; vector < group_.vectors; ++vector) {
      const Vec bytes = group_.weights(vector, step);
      vectors.push_back(bits_ == 4 ? nibble(bytes, step >= group_.steps / 2) : (signs_weights_ ? bytes ^ 128 : bytes));
    }
    return vectors;
  }

  template <class Visit>
  void for_each(const std::vector<Vec>& vectors, int step, const Visit& visit) const {
    size_t k = 0;
    for (int row = 0; row < group_.rows; ++row) {
      const Vec codes = group_.codes(row, step);
      for (const Vec& bytes : vectors) visit(k++, bytes, codes);
    }
  }

  void accumulate(std::vector<Vec>& shorts, const std::vector<Vec>& vectors, int step) const {
    for_each(vectors, step, [&](size_t k, const Vec& bytes, const Vec& codes) {
      const Vec pairs = multiply_pairs(bytes, codes);
      // LLVM would otherwise finish one row before the next, and keep the unpacked weights on the stack meanwhile.
      shorts[k] = pinned(shorts[k] ? shorts[k] + pairs : pairs);
    });
  }

  int bits_;
  const GroupOperands& group_;
  bool signs_weights_;
  int lanes_;
};

// Of the tile for many rows. With 32 registers it leaves room for its totals, which on Zen 5 beats any larger tile.
op::Tile full_tile(MicroKernel kernel, const Target& target) {
  if (target.isa == Isa::Avx512) return {kWideRows, 32};
  switch (kernel) {
    case MicroKernel::DotProduct: return {target.isa == Isa::Neon ? 3 : 6, 16};
    case MicroKernel::Quads: return {3, 16};
    case MicroKernel::Nibbles:
    case MicroKernel::Words: break;
  }
  return {4, 16};
}

}  // namespace

MicroKernel choose_micro_kernel(const loops::ins::ByteProduct& product, const Target& target) {
  if (target.dot_product) return MicroKernel::DotProduct;
  if (target.isa == Isa::Neon)
    fail(ErrorKind::Unsupported, "quantize= needs Arm's dot product instructions, which this processor lacks");
  if (product.bits == 4) return MicroKernel::Nibbles;
  return product.limited ? MicroKernel::Quads : MicroKernel::Words;
}

std::string_view name_of(MicroKernel kernel) {
  static constexpr std::array kNames = {"dot products", "16-bit sums of quads", "16-bit sums of nibbles",
                                        "16-bit products"};
  return kNames.at(static_cast<size_t>(kernel));
}

op::Tile tile_for(const loops::ins::ByteProduct& product, int64_t rows, int64_t columns, const Target& target) {
  op::Tile tile = target.amx && rows >= min_amx_rows(product.bits)
                      ? op::Tile{Amx::kSide, Amx::kSide}
                      : full_tile(choose_micro_kernel(product, target), target);
  // One row runs at the memory's speed. On Zen 3, one prefetched stream of weights reads 1.3 times as fast as four.
  if (rows == 1) tile.lanes = op::kStripColumns;
  // A last tile of few rows has too few sums to hide the instruction's latency.
  if (tile.rows == kWideRows && target.isa == Isa::Avx512 && rows <= kFewRows) {
    const auto leaves_enough = [&](int height) { return rows % height == 0 || rows % height >= kLeastRows; };
    static constexpr std::array kHeights = {kWideRows, kWideRows - 1, kWideRows + 1, kLeastRows};
    if (const auto* found = std::ranges::find_if(kHeights, leaves_enough); found != kHeights.end()) tile.rows = *found;
  }
  tile.rows = static_cast<int>(std::min<int64_t>(tile.rows, rows));
  tile.lanes =
      static_cast<int>(std::min<int64_t>(tile.lanes, ceil_div(columns, op::kStripColumns).value() * op::kStripColumns));
  return tile;
}

bool is_for_amx(const op::Tile& tile, const Target& target) { return target.amx && tile.rows >= min_amx_rows(8); }

std::vector<Vec> multiply_group(const loops::ins::ByteProduct& product, const GroupOperands& group,
                                const Target& target) {
  GroupMultiplier multiplier(product, group, target);
  switch (choose_micro_kernel(product, target)) {
    case MicroKernel::DotProduct: return multiplier.dot_products();
    case MicroKernel::Quads: return multiplier.quads();
    case MicroKernel::Nibbles: return multiplier.nibbles();
    case MicroKernel::Words: break;
  }
  return multiplier.words();
}

}  // namespace spotweld::cpu
