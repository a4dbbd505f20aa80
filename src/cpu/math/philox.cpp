#include "cpu/math/philox.h"

#include "cpu/instructions.h"

namespace spotweld::cpu {
namespace {

constexpr int kRounds = 10;
constexpr std::array<double, 2> kMultipliers = {0xd2511f53, 0xcd9e8d57};
constexpr std::array<double, 2> kKeySteps = {0x9e3779b9, 0xbb67ae85};

Vec low(const Vec& a) { return a & 0xffffffff; }
Vec high(const Vec& a) { return unsigned_shr(a, like(a, 32)); }

}  // namespace

std::array<Vec, 2> philox(const Vec& key, const std::array<Vec, 2>& counter) {
  // A word lives in the low half of a 64-bit lane. The widening multiply ignores the rest, so nothing clears it.
  std::array<Vec, 4> words = {counter[0], high(counter[0]), counter[1], high(counter[1])};
  for (int round = 0; round < kRounds; ++round) {
    const Vec first = low(words[0]) * kMultipliers[0];
    const Vec second = low(words[2]) * kMultipliers[1];
    words = {high(second) ^ words[1] ^ (key + round * kKeySteps[0]), second,
             high(first) ^ words[3] ^ (high(key) + round * kKeySteps[1]), first};
  }
  return {low(words[0]) | (words[1] << 32), low(words[2]) | (words[3] << 32)};
}

}  // namespace spotweld::cpu
