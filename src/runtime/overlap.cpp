#include "runtime/overlap.h"

#include <algorithm>
#include <vector>

namespace spotweld::runtime {

// In order of their starts, a use overlaps an earlier one exactly if it starts before the furthest end so far.
std::optional<OverlappingUses> find_overlap(std::span<const MemoryUse> uses) {
  const auto start_of = [&](size_t k) { return __int128{reinterpret_cast<uintptr_t>(uses[k].start)}; };
  const auto end_of = [&](std::optional<size_t> k) { return k ? start_of(*k) + uses[*k].bytes : 0; };
  std::vector<size_t> order;
  order.reserve(uses.size());
  for (size_t k = 0; k < uses.size(); ++k) {
    if (uses[k].bytes > 0) order.push_back(k);
  }
  std::ranges::sort(order, {}, [&](size_t k) { return std::pair(start_of(k), k); });
  std::optional<size_t> furthest;
  std::optional<size_t> furthest_written;
  for (const size_t k : order) {
    if (furthest_written && start_of(k) < end_of(furthest_written)) return OverlappingUses{*furthest_written, k};
    if (furthest && uses[k].is_written && start_of(k) < end_of(furthest)) return OverlappingUses{k, *furthest};
    if (end_of(k) > end_of(furthest)) furthest = k;
    if (uses[k].is_written) furthest_written = k;
  }
  return std::nullopt;
}

bool may_overlap_itself(std::span<const int64_t> shape, std::span<const int64_t> strides) {
  std::vector<std::pair<__int128, int64_t>> dims;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const __int128 stride = strides[dim];
    if (shape[dim] == 0) return false;
    if (shape[dim] > 1) dims.emplace_back(std::max(stride, -stride), shape[dim]);
  }
  std::ranges::sort(dims);
  __int128 reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= reach) return true;
    reach += (size - 1) * stride;
  }
  return false;
}

}  // namespace spotweld::runtime
