// Tests of the x86 features that are not taken on the processor's word alone. Each multiplies small matrices with the
// real instructions, and compares the sums with those of plain code. All are false on other architectures.
#pragma once

namespace spotweld {

bool bfloat16_dot_product_works();
// It first asks Linux to let the process use the tile registers. That holds for all threads, and for forked children.
bool amx_works();

}  // namespace spotweld
