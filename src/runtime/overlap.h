// Whether memory that a call writes is also reached another way. Both hosts ask this of their arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace spotweld::runtime {

// The bytes from a tensor's lowest address to the end of its highest.
struct MemoryUse {
  const std::byte* start = nullptr;
  int64_t bytes = 0;
  bool is_written = false;
};

struct OverlappingUses {
  size_t written = 0;
  size_t other = 0;
};

// The positions of a use that is written and of another that shares a byte with it, if there are such.
std::optional<OverlappingUses> find_overlap(std::span<const MemoryUse> uses);

// False only if no two of a tensor's elements share an address. Strides may have any sign.
bool may_overlap_itself(std::span<const int64_t> shape, std::span<const int64_t> strides);

}  // namespace spotweld::runtime
