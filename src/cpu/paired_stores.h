// Stores that fill neighbouring elements, as the two parts of a complex number do. Where each alone would scatter to
// every second element, together they interleave their vectors and store those whole.
#pragma once

#include <map>

#include "loops/body.h"

namespace spotweld::cpu {

// For the first store of each pair, the second.
std::map<loops::Id, loops::Id> paired_stores(const loops::Kernel& kernel);

}  // namespace spotweld::cpu
