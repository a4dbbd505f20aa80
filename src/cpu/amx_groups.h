// AMX as the micro-kernel of a quantised contraction. One instruction sums a whole group for 16 rows by 16 columns.
#pragma once

#include "cpu/amx.h"
#include "cpu/nest.h"

namespace spotweld::cpu {

class AmxGroups {
 public:
  // For the kernel's ByteProduct, in tiles of at most `rows`, a multiple of Amx::kSide.
  AmxGroups(Emitter& emitter, Id product, int64_t rows);
  void release() const { amx_.release(); }

  // Copies a tile's codes and their scales to scratch memory, in whole blocks of 16 rows.
  void copy_codes(const Expr& height, const std::function<Coords(const Expr& row)>& at_row);

  // Runs for each group, at `vars`, in each of the `turns` that it takes to multiply a panel.
  using Prefetch = std::function<void(const Coords& vars, const Expr& turn, const Expr& turns)>;
  // Multiplies those codes by the weights of the `strips`. The `totals` are [row, column], in rows of Amx::kSide.
  void multiply(const Coords& corner, const Expr& height, const std::vector<Step>& strips, const Prefetch& prefetch,
                const Pointer& totals);

 private:
  using Fetch = std::function<void(const Coords& vars)>;  // A Prefetch in one turn.

  Coords at_group(Coords vars, const Expr& group) const;
  Expr place_of(const Expr& row, const Expr& group);
  bool lies_in_strips() const;
  void unpack(const Coords& corner, const Step& strip, int64_t position, const Fetch& prefetch);
  Pointer weights_of(const Coords& corner, const Expr& group, const Step& strip, int64_t position);
  void sum_exactly(const Coords& corner, const Expr& top, const Expr& height, const std::vector<Step>& strips,
                   const Fetch& prefetch, const Pointer& totals);
  void sum_scaled(const Coords& corner, const Expr& top, const Step& strip, int64_t position, const Fetch& prefetch,
                  const Pointer& totals);

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const loops::Instr& product_;
  int bits_;
  const loops::Instr& total_;  // The reduction over the groups.
  bool is_scaled_;
  int group_;  // Elements.
  Shape groups_;
  Amx amx_;
  Pointer codes_;    // [row / 32, group, row % 32, element]
  Pointer scales_;   // The same without the elements.
  Pointer offsets_;  // Likewise, or [row] without scales: the products of the codes with the weights' offset.
  Pointer weights_;  // [strip, group, element / 4, column, 4], if they must be unpacked.
  Pointer sums_;     // [row, column] of one block.
};

}  // namespace spotweld::cpu
