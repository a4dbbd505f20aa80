// The two products of BF16 attention, by AMX or by dot products of pairs. Lanes run along a panel of queries.
#pragma once

#include "cpu/pairs.h"

namespace spotweld::cpu {

class PairAttention {
 public:
  // Whether the plan has left the queries in BF16, which it does only for this purpose.
  static bool suits(const loops::Kernel& kernel, const Target& target);

  // For blocks of at most `block` keys, a multiple of kPairStep.
  PairAttention(Emitter& emitter, int64_t block);
  void release() const { multiplier_.release(); }

  void start_panel(const Coords& vars, const std::vector<Step>& vectors);
  // `scores` is [key - first, query].
  void multiply_keys(const Expr& first, const Expr& end, const Pointer& scores) const;
  // Rounds the `weights`, which lie as the scores did, to BF16 as eager does. Then it scales the sums in `mixed`, which
  // is [feature, query], by the `factors` and adds the weighted values.
  void mix_values(const Expr& first, const Expr& end, const Pointer& weights, const std::vector<Vec>& factors,
                  const Pointer& mixed) const;

 private:
  Id operand(Id instr, int position) const;
  Expr length_of(const Expr& step, const Expr& total) const;
  Vec copy_values(const Expr& first, const Expr& keys, const Step& features) const;

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  Id product_;
  Id attend_;
  int key_var_;
  int64_t width_;
  int64_t depth_steps_;
  PairMultiplier multiplier_;
  Pointer tile_;     // Of keys or of values.
  Pointer queries_;  // Strips.
  Pointer weights_;  //
  Pointer sums_;     // [feature in tile, query]

  Coords vars_;  // Of the panel that is being emitted.
  int64_t count_ = 0;
  Vec query_exponent_;
};

}  // namespace spotweld::cpu
