// Products of BF16 matrices, by instructions that multiply a pair of neighbours along K in each 32-bit lane.
//
// Both operands are first copied to scratch memory, in steps of kPairStep elements along K. So they may lie in any
// layout, and K may have any length. The instructions take denormals for zero. The copies therefore note the smallest
// magnitudes, and a tile in which a denormal could arise is summed with ordinary multiply-adds.
#pragma once

#include "cpu/amx.h"
#include "cpu/blocking.h"

namespace spotweld::cpu {

constexpr int kPairLanes = kPairStep / 2;  // The pairs in a step of one row. Also the columns of a strip.

// Finds the least biased exponent of BF16s that are not zero.
class LeastExponent {
 public:
  explicit LeastExponent(Function& function);
  void note(const Vec& pairs) const;
  Vec get() const;

 private:
  Variable least_;
};

// The BF16 value that the instruction widens, if it does.
std::optional<Id> bfloat16_behind(const loops::Kernel& kernel, Id id);

class PairMultiplier {
 public:
  // For tiles of at most `rows` rows and `steps` steps.
  PairMultiplier(Emitter& emitter, Pairs pairs, int64_t rows, int64_t steps, Amx::Passing passing);
  void release() const;  // The kernel must end with it.

  // The first operand is one tile's rows, as [step, row, pair]. Both operands are in memory of the caller's.
  int64_t tile_length() const { return steps_ * rows_ * kPairLanes; }  // In I32s.
  void store_row(const Pointer& tile, const Expr& row, const Expr& step, const Vec& pairs,
                 const LeastExponent& least) const;
  // The value `id` at a point whose lanes are a step along K, with zeros past its end.
  Vec pairs_along(Point& point, Id id) const;

  // The second operand is strips of 16 columns, each as [pair along K, column].
  int64_t strip_length() const;  // In I32s.
  // Fills a step of each strip. `bits` gives element k of the step's `length`, in the lower half of each I32.
  void store_strips(const Pointer& strips, int64_t count, const Expr& step, const Expr& length,
                    const std::function<Vec(int64_t strip, const Expr& k)>& bits, const LeastExponent& least) const;
  // Fills a step of one strip from each column's `pairs`.
  void store_columns(const Pointer& strip, const Expr& step, const std::function<Vec(int column)>& pairs,
                     const LeastExponent& least) const;
  Vec bits_of(Point& point, Id id) const;  // Of a BF16 value at a point of 16 lanes.

  struct Product {
    Expr height;
    Expr steps;
    Pointer tile;
    Pointer strips;
    int64_t count = 1;  // Of the strips.
    Pointer sums;
    int64_t row_length = 0;  // Of the sums.
    Expr run = 0;            // If it is positive, the product is added to the sums.
    std::function<void(const Expr& step)> prefetch = [](const Expr&) {};  // Runs once for each step.
  };
  // The sums must have room for a whole tile. Those past its height are arbitrary.
  void multiply(const Product& product, const Vec& first_exponent, const Vec& second_exponent) const;

 private:
  void multiply_tiles(const Product& product) const;
  void multiply_vectors(const Product& product, bool in_pairs) const;

  Emitter& emitter_;
  Function& function_;
  int64_t rows_;
  int64_t steps_;
  std::optional<Amx> amx_;
  Pointer run_sums_;
};

}  // namespace spotweld::cpu
