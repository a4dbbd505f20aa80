// Contractions by AMX or by AVX-512's dot product of BF16 pairs.
#pragma once

#include "cpu/blocking.h"

namespace spotweld::cpu {

// Emits a whole kernel whose blocking has `pairs`, and returns its number of tasks.
Expr emit_pairs(Emitter& emitter, const Blocking& blocking);

}  // namespace spotweld::cpu
