// The inner loops that multiply a group of quantised activations by quantised weights. All give the exact sums.
//
// Each 32-bit lane is one column of the result, and holds four consecutive bytes of that column's weights. Four codes
// of one row are broadcast against them, so no sum crosses lanes.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "cpu/vec.h"
#include "loops/body.h"

namespace spotweld::cpu {

enum class MicroKernel : uint8_t {
  DotProduct,  // VNNI or Arm's sdot, with one instruction for four products in each lane.
  // The next two use vpmaddubsw, which saturates at 16 bits, and keep their sums in 16 bits for as long as that is
  // safe.
  Quads,    // For 8 bits and limited codes: four products, so three multiplications do the work of four.
  Nibbles,  // For 4 bits and limited codes: a whole group.
  Words,    // For 8 bits and any codes: both are widened to 16 bits, for vpmaddwd.
};

MicroKernel choose_micro_kernel(const loops::ins::ByteProduct& product, const Target& target);
std::string_view name_of(MicroKernel kernel);
// The tile that fills the registers best, for a result of `rows` by `columns`.
op::Tile tile_for(const loops::ins::ByteProduct& product, int64_t rows, int64_t columns, const Target& target);
// With AMX that is a tile for its registers, unless it has fewer rows than this. The micro-kernel then only takes what
// is left over. Four bits must be unpacked first. Both are where the two tie on Emerald Rapids.
constexpr int min_amx_rows(int bits) { return bits == 4 ? 12 : 8; }
bool is_for_amx(const op::Tile& tile, const Target& target);

// The operands of one group, for a tile. A step is four of the group's elements.
struct GroupOperands {
  int rows = 0;
  int vectors = 0;
  int steps = 0;
  std::function<Vec(int row, int step)> codes;       // Four I8s.
  std::function<Vec(int vector, int step)> weights;  // A register of U8s.
  std::function<Vec(int row)> sum_of_codes;
};

// The tile's I32 sums, row after row.
std::vector<Vec> multiply_group(const loops::ins::ByteProduct& product, const GroupOperands& group,
                                const Target& target);

}  // namespace spotweld::cpu
