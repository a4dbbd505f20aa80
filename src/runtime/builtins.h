// The functions that a CPU plan calls by name, for work that is too long to generate.
//
// Each tensor is a batch of matrices, and a vector is a matrix of one column. Results are stored transposed, as
// [batch, columns, rows], which makes them column-major. docs/format.md lists the functions.
#pragma once

#include <span>

#include "linalg/matrix.h"
#include "plan/plan.h"
#include "runtime/sizes.h"

namespace spotweld::runtime {

// Raises Unsupported for a name that this runtime lacks, and Value for operands that the function does not take.
void check_builtin(const CompiledKernel& kernel);

// `buffers` has the address of each of the launch's buffers.
void call_builtin(const CompiledKernel& kernel, std::span<void* const> buffers, const Sizes& sizes,
                  linalg::Threads& threads);

}  // namespace spotweld::runtime
