// How kernels configure AMX's eight tile registers. The probe of the processor uses the same configurations.
#pragma once

#include <array>
#include <cstdint>

namespace spotweld::amx {

constexpr int kRows = 16;      // Of a register.
constexpr int kRowBytes = 64;  //
// Registers 0 to 3 hold two by two blocks of sums, and two more hold blocks of each operand.
constexpr int kFirstOperand = 4;
constexpr int kSecondOperand = 6;
constexpr int kRegisters = 8;

// The operand of ldtilecfg.
struct Configuration {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved = {};
  std::array<uint16_t, 16> row_bytes = {};
  std::array<uint8_t, 16> rows = {};
};
static_assert(sizeof(Configuration) == 64);

// For products that sum `depth_bytes` of each row of the first operand. The second has a row for each four of those.
constexpr Configuration configuration(int depth_bytes) {
  Configuration chosen;
  for (int tile = 0; tile < kRegisters; ++tile) {
    chosen.row_bytes[tile] = tile >= kFirstOperand && tile < kSecondOperand ? depth_bytes : kRowBytes;
    chosen.rows[tile] = tile >= kSecondOperand ? depth_bytes / 4 : kRows;
  }
  return chosen;
}

}  // namespace spotweld::amx
