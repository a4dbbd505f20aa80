// Cache blocking for a contraction: how its K, rows and columns are cut into tasks, and what is copied or prefetched.
//
// A tile is the block of sums that stays in registers, and a panel is a tile's width of the second operand. A task
// takes some tiles and some panels, which stay in the second-level cache. It sums K in runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cpu/nest.h"
#include "loops/analysis.h"

namespace spotweld::cpu {

constexpr int64_t kPageBytes = 4096;

// What a task does with a tile's rows of the first operand before it multiplies them.
enum class RowCopy : uint8_t {
  None,
  Widen,   // They are of a half type or quantised, and converting whole vectors is cheaper than each element.
  Gather,  // They are strided along K, and several panels meet them, so a dense copy pays.
};

// The instructions that multiply pairs of BF16s, if a contraction uses any.
enum class Pairs : uint8_t { None, DotProduct, Amx };
constexpr int kPairStep = 32;  // The elements of K in one of their steps. K's last variable is padded to whole steps.

std::string_view name_of(Pairs pairs);
// For operands of `dtype`. `inner` is the extent of K's last variable. If the second operand is read where it lies,
// `along_depth`, it must be copied in any case, so few rows repay that.
Pairs choose_pairs(DType dtype, int64_t rows, int64_t columns, int64_t inner, const Target& target,
                   bool along_depth = false);

constexpr int64_t kMinTilesToWidenPanels = 3;

struct Blocking {
  // With pairs, `tiles_shape` is one count for all row variables, and `depth_shape` counts steps. K has no axes.
  Pairs pairs = Pairs::None;
  // With pairs, a task keeps its part of one operand, and the other streams past it a tile or a panel at a time.
  bool streams_panels = false;
  bool transposes_panels = false;  // The second operand runs along K.
  int64_t rows = 1;                // Of a tile.
  int64_t width = 1;               // Of a tile, and a panel.
  Axis panels;

  std::vector<int> batch_vars;   // Outer variables with a second operand of their own.
  std::vector<int> shared_vars;  // Those without, which only add more tiles.
  Shape batch_shape;
  Shape tiles_shape;  // The shared variables, and then the tiles along the rows.

  Shape depth_shape;  // The variables of K, the first ones joined where one step of the first would overfill a run.
  std::vector<Axis> depth;
  Expr runs = 1;
  int64_t run_steps = 1;  // Steps of K's first axis in each run.
  int64_t run_depth = 1;  // And elements.
  Expr task_panels = 1;
  Expr task_tiles = 1;

  std::optional<loops::Access> streamed;  // The first operand, if it is too large to be in the cache already.
  std::optional<loops::Access> cold;      // Likewise the second. Both are prefetched.
  // The second operand, if it is large and read where it lies, a row of memory for each step of K.
  std::optional<loops::Access> unpacked;
  // Neighbouring rows read the same elements a few steps apart. Keeping those in registers would spill the sums.
  bool overlaps = false;
  RowCopy row_copy = RowCopy::None;
  // The second operand is of a half type or quantised, and enough tiles read it that a task converts its panels once.
  bool widens_panels = false;

  // Whether the `task_tiles` are a grain of tasks, which many threads may share out.
  bool is_divisible() const { return runs != 1 || widens_panels; }
};

// For a kernel with a tile and a Dot.
Blocking choose_blocking(const loops::Kernel& kernel, const Target& target);
std::string to_string(const Blocking& blocking);

}  // namespace spotweld::cpu
