// Attention with few queries, as when a language model generates a token.
#pragma once

#include "cpu/packing.h"

namespace spotweld::cpu {

// Appends partial attention over pieces of the keys, and what joins them, in place of the op.
std::vector<Value> plan_decoding(Builder& builder, LayoutGuesser& layouts, const Op& op, std::vector<Value> operands,
                                 const Target& target);

}  // namespace spotweld::cpu
