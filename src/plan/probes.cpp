#include "plan/probes.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>

#include "plan/amx.h"

namespace spotweld {
namespace {

constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
constexpr int kTileData = 18;               // The tile registers' number among the parts of the processor's state.
constexpr int kLanes = amx::kRowBytes / 4;

template <class Element>
using Block = std::array<std::array<Element, amx::kRowBytes / sizeof(Element)>, amx::kRows>;

template <class Element, class Convert>
Block<Element> varied_block(uint32_t seed, const Convert& convert) {
  Block<Element> block{};
  for (auto& row : block) {
    for (Element& element : row) element = convert((seed = seed * 1664525 + 1013904223) >> 24);
  }
  return block;
}

// Small whole numbers, whose sums are exact in any order.
Block<uint16_t> bfloat16_block(uint32_t seed) {
  return varied_block<uint16_t>(
      seed, [](uint32_t byte) { return std::bit_cast<uint32_t>(static_cast<float>(byte) - 128) >> 16; });
}

float number_in(uint16_t bfloat16) { return std::bit_cast<float>(uint32_t{bfloat16} << 16); }
int number_in(int8_t code) { return code; }
int number_in(uint8_t weight) { return weight; }

// Each 32-bit lane of `second` holds consecutive elements of one column.
template <class Sum, class First, class Second>
Block<Sum> plain_product(const Block<First>& first, const Block<Second>& second, int depth_bytes) {
  constexpr size_t kInLane = 4 / sizeof(First);
  Block<Sum> sums{};
  for (size_t row = 0; row < amx::kRows; ++row) {
    for (size_t column = 0; column < kLanes; ++column) {
      for (size_t k = 0; k < depth_bytes / sizeof(First); ++k) {
        sums[row][column] += number_in(first[row][k]) * number_in(second[k / kInLane][column * kInLane + k % kInLane]);
      }
    }
  }
  return sums;
}

template <class Sum, class First, class Second>
bool tiles_agree(const Block<First>& first, const Block<Second>& second, int depth_bytes) {
  const amx::Configuration configuration = amx::configuration(depth_bytes);
  const int64_t stride = amx::kRowBytes;
  asm volatile("ldtilecfg %0; tilezero %%tmm0; tileloadd (%1,%3), %%tmm4; tileloadd (%2,%3), %%tmm6"
               :
               : "m"(configuration), "r"(&first), "r"(&second), "r"(stride)
               : "memory");
  if constexpr (sizeof(First) == 1) {
    asm volatile("tdpbsud %tmm6, %tmm4, %tmm0");
  } else {
    asm volatile("tdpbf16ps %tmm6, %tmm4, %tmm0");
  }
  Block<Sum> sums{};
  asm volatile("tilestored %%tmm0, (%0,%1); tilerelease" : : "r"(&sums), "r"(stride) : "memory");
  return sums == plain_product<Sum>(first, second, depth_bytes);
}

bool has_amx() {
  constexpr unsigned kBfloat16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0 || (~edx & kBfloat16TileAndInt8) != 0) return false;
  // Palette 1 must have registers of the size that kernels configure. Some hypervisors leave it empty.
  return __get_cpuid_count(0x1d, 1, &eax, &ebx, &ecx, &edx) != 0 && (ebx & 0xffff) >= amx::kRowBytes &&
         ebx >> 16 >= amx::kRegisters && (ecx & 0xffff) >= amx::kRows;
}

}  // namespace

bool bfloat16_dot_product_works() {
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vl")) return false;
  using Register = float __attribute__((vector_size(16)));
  const Block<uint16_t> first = bfloat16_block(1);
  const Block<uint16_t> second = bfloat16_block(2);
  const auto pair = std::bit_cast<Block<float>>(first)[0][0];
  const auto columns = std::bit_cast<Block<float>>(second)[0];
  Register sums = {};
  asm volatile("vdpbf16ps %2, %1, %0"
               : "+x"(sums)
               : "x"(Register{pair, pair, pair, pair}), "x"(Register{columns[0], columns[1], columns[2], columns[3]}));
  const auto want = plain_product<float>(first, second, 4)[0];
  return sums[0] == want[0] && sums[1] == want[1] && sums[2] == want[2] && sums[3] == want[3];
}

bool amx_works() {
  if (!has_amx() || syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return false;
  const auto codes = varied_block<int8_t>(1, [](uint32_t byte) { return static_cast<int8_t>(byte); });
  const auto weights = varied_block<uint8_t>(2, [](uint32_t byte) { return static_cast<uint8_t>(byte); });
  return tiles_agree<int32_t>(codes, weights, 16) && tiles_agree<int32_t>(codes, weights, 32) &&
         tiles_agree<int32_t>(codes, weights, 64) && tiles_agree<float>(bfloat16_block(1), bfloat16_block(2), 64);
}

}  // namespace spotweld

#else

namespace spotweld {

bool bfloat16_dot_product_works() { return false; }
bool amx_works() { return false; }

}  // namespace spotweld

#endif
