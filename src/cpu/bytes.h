// The machine's instructions for products of bytes and of BF16s. In each, `four` holds four I8s, which are repeated for
// every 32-bit lane of one full register of U8s.
#pragma once

#include "cpu/vec.h"

namespace spotweld::cpu {

// The same bytes as a vector of another dtype, with as many lanes as they fill.
Vec reinterpret(const Vec& a, DType to);

// On x86: the I16 sums of neighbouring pairs of products. The caller must know that none saturates.
Vec multiply_pairs(const Vec& bytes, const Vec& four);
// On x86: the I32 sums of neighbouring pairs of products, for two registers of I16s.
Vec multiply_words(const Vec& a, const Vec& b);
// On x86: the I32 sums of neighbouring pairs of I16s.
inline Vec add_pairs(const Vec& shorts) { return multiply_words(shorts, broadcast(like(shorts, 1), shorts.lanes)); }
// The same register, which is computed before any that is pinned later. It emits no code.
Vec pinned(const Vec& a);
// With Target::dot_product: adds four products to each I32 of `sums`. On Arm, `bytes` is read as signed.
Vec dot_product(const Vec& sums, const Vec& bytes, const Vec& four);

// The first or second of the BF16s in each I32, as an F32.
Vec widen_from_pair(const Vec& pairs, int which);
// A multiply-add that takes denormal operands and results for zero, as the instructions for BF16 do.
Vec flushing_fma(const Vec& a, const Vec& b, const Vec& c);
// With Target::bfloat16: adds two such products to each F32 of `sums`. `pair` is one I32, and `pairs` a register.
Vec pair_product(const Vec& sums, const Vec& pairs, const Vec& pair);

}  // namespace spotweld::cpu
