#include "support/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>

namespace spotweld {

Digest digest_of(std::span<const std::byte> bytes) {
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes.data(), bytes.size()));
  return std::bit_cast<Digest>(canonical);
}

}  // namespace spotweld
