// Changes to a kernel's loops. Each is a substitution of index expressions, and none changes what is computed.
#pragma once

#include "loops/body.h"

namespace spotweld::loops {

// The kernel over another domain, in whose variables old variable n is vars[n].
Kernel reindex(const Kernel& kernel, Shape extents, int parallel, std::span<const Expr> vars);

// All the variables, outermost first, so that the bulk of the accesses move through memory in small steps.
std::vector<int> memory_order(const Kernel& kernel);

// Puts variable order[k] at position k. Parallel variables stay ahead of row variables.
Kernel reorder_loops(const Kernel& kernel, const std::vector<int>& order);

// Splits a variable that indices divide by a factor of its extent, which makes those indices linear.
Kernel split_loops(Kernel kernel);

// Joins neighbouring variables that are contiguous in every index.
Kernel merge_loops(Kernel kernel);

// Splits, reorders and merges. A contraction's parallel variables and the order of an ordered row stay as they are.
Kernel normalize_loops(Kernel kernel);

}  // namespace spotweld::loops
