// How a kernel's domain is laid over vectors and tasks, and the emitters for each family of schedules.
#pragma once

#include <optional>
#include <vector>

#include "cpu/blocking.h"
#include "cpu/emitter.h"

namespace spotweld::cpu {

enum class Family : uint8_t {
  AcrossRows,            // Lanes run along a parallel variable: pointwise kernels, outer reductions and scatters.
  AlongRow,              // Lanes run along the last row variable, and the row stays in cache between passes.
  Transposed,            // Pointwise, in square tiles, some of whose accesses are transposed in registers.
  Contraction,           // A tile of sums in registers, with an epilogue.
  Winograd,              // A 3 by 3 convolution or its weights' gradient, as sixteen matrix products.
  Attention,             // Two contractions around an online softmax, for a panel of queries.
  Quantize,              // A group of activations in registers.
  QuantizedContraction,  // A tile of integer sums, which are scaled after each group.
};

struct Schedule {
  Family family = Family::AcrossRows;
  int lanes = 1;
  int lane_var = -1;                                // None for scalar code.
  int cross_var = -1;                               // The other side of a transposed tile...
  std::vector<Id> turned = {};                      // ...and the accesses that are contiguous along it.
  double cycles = 0;                                // An estimate for the whole kernel.
  std::optional<Blocking> blocking = std::nullopt;  // Of a Contraction.
  bool decoding = false;  // Attention over one piece of the keys, for the few queries that share them.

  bool multiplies() const { return family == Family::Contraction || family == Family::Winograd; }
};

Schedule choose_schedule(const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers, const Target& target);
double total_cycles(std::span<const Schedule> schedules);
std::string to_string(const Schedule& schedule);

// Each emits a whole kernel and returns its number of tasks.
Expr emit_schedule(Emitter& emitter, const Schedule& schedule);  // Of any family.
Expr emit_rows(Emitter& emitter, const Schedule& schedule);      // AcrossRows and AlongRow.
Expr emit_transposed(Emitter& emitter, const Schedule& schedule);
Expr emit_contraction(Emitter& emitter, const Schedule& schedule);
Expr emit_winograd(Emitter& emitter, const Schedule& schedule);
Expr emit_attention(Emitter& emitter, const Schedule& schedule);
Expr emit_decoding(Emitter& emitter, const Schedule& schedule);  // For emit_attention.
Expr emit_quantize(Emitter& emitter, const Schedule& schedule);
Expr emit_quantized_contraction(Emitter& emitter, const Schedule& schedule);

// A kernel's stores and checks that do not depend on its row.
std::vector<Id> outer_effects(const loops::Kernel& kernel);

}  // namespace spotweld::cpu
