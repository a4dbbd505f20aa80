// Hashing for in-memory tables. The results are the same in every run, so orders derived from them are too.
#pragma once

#include <cstdint>

namespace spotweld {

constexpr uint64_t hash_combine(uint64_t seed, uint64_t value) {
  const uint64_t mixed = (seed ^ (seed >> 29) ^ value) * 0x9e3779b97f4a7c15 + 0x632be59bd9b4e019;
  return mixed ^ (mixed >> 32);
}

}  // namespace spotweld
