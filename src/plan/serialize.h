// A plan as bytes, by the schema in plan.fbs.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace spotweld {

// Counts the changes to abi.h that old machine code would not survive. Appending a routine is one, for old runtimes.
// Version 2 adds builtins and LinAlg faults. A plan without them is written as version 1.
constexpr uint32_t kKernelAbi = 2;

std::vector<std::byte> serialize(const Plan& plan);
// The plan is verified. Bytes that hold none are a Value error, and another ABI or dtype is Unsupported.
Plan deserialize(std::span<const std::byte> bytes);

}  // namespace spotweld
