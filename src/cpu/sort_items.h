// The pairs of a key and a position that the runtime's routines sort, a vector of them at a time.
#pragma once

#include "cpu/function.h"

namespace spotweld::cpu {

// For `lanes` elements of a row, from `first_position` on.
void store_sort_items(const Pointer& items, const Vec& elements, bool descending, const Vec& first_position, int lanes);
Vec load_sorted_positions(const Pointer& items, int lanes);

}  // namespace spotweld::cpu
