// How each kind of op becomes kernels and steps. Each function gives the op's stored results their homes.
#pragma once

#include "loops/lowering/lowering.h"

namespace spotweld::loops {

// Every op of the graph, in order.
void lower_ops(Lowering& lowering);

// kernels.cpp
void lower_inlinable(Lowering& lowering, const Op& op);  // An op that needs a kernel only if its result is stored.
void lower_concat(Lowering& lowering, const Op& op);
void lower_copy(Lowering& lowering, const Op& op);       // Place and Pack.
void lower_along_row(Lowering& lowering, const Op& op);  // Reduce, Scan and Sort.
void lower_codelet(Lowering& lowering, const Op& op);
void lower_scatter(Lowering& lowering, const Op& op);
void lower_attention(Lowering& lowering, const Op& op);

// quantized.cpp
void lower_quantize(Lowering& lowering, const Op& op);
void lower_quantized_dot(Lowering& lowering, const Op& op);

// control_flow.cpp
void lower_branch(Lowering& lowering, const Op& op);
void lower_loop(Lowering& lowering, const Op& op);

// library_calls.cpp
void lower_library(Lowering& lowering, const Op& op);

// host_steps.cpp
void lower_call(Lowering& lowering, const Op& op);
void lower_alias(Lowering& lowering, const Op& op);
void lower_write(Lowering& lowering, const Op& op);
void lower_read_size(Lowering& lowering, const Op& op);
void lower_require(Lowering& lowering, const Op& op);
void lower_start(Lowering& lowering, const Op& op);
void lower_wait(Lowering& lowering, const Op& op);

}  // namespace spotweld::loops
