// AMX's tile registers, as up to 32 by 32 sums. With Target::emulated they lie in scratch memory instead.
#pragma once

#include <optional>
#include <span>

#include "cpu/emitter.h"
#include "plan/amx.h"

namespace spotweld::cpu {

class Amx {
 public:
  static constexpr int kSide = 2 * amx::kRows;  // The most rows, and columns.

  // An operand that passes through the first-level cache is loaded so that it does not push the other one out.
  enum class Passing : uint8_t { Neither, First, Second };

  // Configures the registers. A step sums `depth_bytes` of each row: 16, 32 or 64.
  Amx(Emitter& emitter, int depth_bytes, Passing passing = Passing::Neither);
  // The kernel must end with it, so that the system need not save the registers.
  void release() const;

  // The sums have `rows` rows, which are rounded up to 16 or 32, and one or two `strips` of 16 columns.
  struct Extent {
    Expr rows;
    int strips = 1;
  };
  void clear(const Extent& extent) const;
  // Adds a step's products: I8 by U8, or BF16 by BF16. The rows of `first` follow each other. In each strip of
  // `second`, a row of 64 bytes holds four bytes of each column. As on the hardware, BF16 denormals count as zero.
  void multiply(const Extent& extent, const Pointer& first, std::span<const Pointer> second) const;
  void store(const Extent& extent, const Pointer& sums, int64_t row_length) const;

 private:
  void for_each_block(const Extent& extent, const std::function<void(int half, int strip)>& visit) const;
  void move(int tile, const Pointer& memory, int64_t stride_bytes, bool stores) const;
  void emulate_product(DType dtype, int sums, int first, int second) const;
  Pointer emulated_row(int tile, const Vec& row) const;
  void for_each_row(int tile, const std::function<void(const Vec&)>& visit) const;

  Emitter& emitter_;
  Function& function_;
  amx::Configuration configuration_;
  Passing passing_;
  std::optional<Pointer> emulated_;
};

// The instructions themselves. Strides are in bytes.
namespace tile_instructions {

void configure(const Pointer& configuration);
void release(Function& function);
void zero(Function& function, int tile);
void load(int tile, const Pointer& from, int64_t stride, bool passes);
void store(int tile, const Pointer& to, int64_t stride);
void multiply(Function& function, DType first_dtype, int sums, int first, int second);

}  // namespace tile_instructions
}  // namespace spotweld::cpu
