// XXH3's 128-bit hash. It notices accidents, and is no defence against someone who means to forge it.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

namespace spotweld {

using Digest = std::array<std::byte, 16>;  // In xxHash's canonical order, the high byte first.

Digest digest_of(std::span<const std::byte> bytes);

inline std::span<const std::byte> bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace spotweld
