// AMX as the micro-kernel of a quantised contraction. One instruction sums a whole group for 16 rows by 16 columns.
#pragma once

#include "cpu/amx.h"
#include "cpu/nest.h"

namespace spotweld::cpu {

class AmxGroups {
 public:
  AmxGroups(Emitter& emitter, Id product);  // Of the kernel's ByteProduct.
  void release() const { amx_.release(); }

  // Copies a tile's codes to scratch memory, where a tile register can load 16 rows even if there are fewer.
  void copy_codes(const Expr& height, const std::function<Coords(const Expr& row)>& at_row);

  // Takes the exact I32 sums of a row and a strip for the group at `vars`, or for all groups if they have no scales.
  using Take = std::function<void(const Coords& vars, const Expr& row, int64_t strip, const Vec& sums)>;
  // Multiplies those codes by the weights of the `strips`. It calls `prefetch` for each group.
  void multiply(const Coords& corner, const Expr& height, const std::vector<Step>& strips,
                const std::function<void(const Coords& vars)>& prefetch, const Take& take);

 private:
  Coords at_group(Coords vars, const Expr& group) const;
  bool lies_in_strips() const;
  Pointer weights_of(Coords vars, const Step& strip, int64_t position);

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const loops::Instr& product_;
  int bits_;
  bool is_scaled_;
  int group_;  // Elements.
  Shape groups_;
  Amx amx_;
  Pointer codes_;    // [group, row, element]
  Pointer offsets_;  // [group, row], or [row] without scales: the products of the codes with the weights' offset.
  Pointer weights_;  // [strip, element / 4, column, 4], if they must be unpacked.
  Pointer sums_;     // [row, column]
};

}  // namespace spotweld::cpu
