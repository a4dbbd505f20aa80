#include "cpu/blocking.h"

#include <algorithm>
#include <array>

#include "cpu/pairs.h"
#include "cpu/panels.h"
#include "cpu/register_tile.h"
#include "cpu/tile.h"

namespace spotweld::cpu {
namespace {

using loops::Access;
using loops::Kernel;
namespace ins = loops::ins;

// Elements of K that are summed in one run. It bounds the growth of rounding error as well as a panel's size.
constexpr int64_t kMaxDepth = 1024;
// The same where there are several runs, whose sums take room in the cache too. The best of 384 to 1,024 on Zen 5.
constexpr int64_t kSplitDepth = 768;
// The same when each step along K lands on another page: the pages of one run then fit in the TLB.
constexpr int64_t kStridedDepth = 64;
// The same where that is the second operand, whose next run is prefetched. The best of 8 to 64 on Zen 5.
constexpr int64_t kUnpackedDepth = 32;
// The same where a tile's rows are copied first. The best of 64 to 256 on Zen 3.
constexpr int64_t kGatheredDepth = 128;
// A larger operand is prefetched even if the cache could hold it: other layers' weights have passed through since.
constexpr int64_t kMaxResidentBytes = 512 << 10;
constexpr int64_t kMinTasks = 8;
constexpr int64_t kMinTaskProducts = 4096;  // Vector multiply-adds.
// Of a task that widens its panels. Converting an element costs about as much as three of its products.
constexpr int64_t kMaxWidenedColumns = 128;
constexpr int64_t kMaxWidenedRows = 192;
constexpr int64_t kMinPairedSide = 8;  // Fewer rows or columns would not repay copying the operands.
// In a run. On Emerald Rapids, AMX is a seventh faster on 16, but adding up the runs costs more than that.
constexpr int64_t kMaxAmxSteps = 64;
constexpr int64_t kMaxDotProductSteps = 32;
// Rows or columns that a task keeps. The other operand is copied once for this many.
constexpr int64_t kMaxAmxKept = 512;
constexpr int64_t kMaxDotProductKept = 256;
constexpr int64_t kMinKept = 64;

class Blocker {
 public:
  Blocker(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        dot_(kernel.body[loops::find<ins::Reduce>(kernel).value()]),
        row_var_(kernel.parallel - 2),
        rows_(kernel.extents[row_var_]),
        columns_(kernel.extents[row_var_ + 1]),
        element_(byte_size(dot_.dtype)),
        lanes_(target.vector_bytes() / element_),
        cache_(target.l2_bytes / 2),
        target_(target),
        first_(source(0)),
        second_(source(1)) {}

  Blocking choose() {
    find_tiles();
    if (choose_paired()) return std::move(chosen_);
    unroll_depth();
    chosen_.widens_panels = second_ && byte_size(kernel_.body[second_->id].dtype) < element_ &&
                            kernel_.row_length().is_constant() &&
                            ample_extent(element_count(chosen_.tiles_shape)) >= kMinTilesToWidenPanels;
    choose_prefetches();
    choose_row_copy();
    choose_runs();
    choose_tasks();
    return std::move(chosen_);
  }

 private:
  // The largest load behind an operand. Only quantised weights have others, for their scales and zero points.
  std::optional<Access> source(int operand) const {
    std::vector<bool> behind(kernel_.body.size());
    behind[dot_.operands[operand]] = true;
    for (Id id = dot_.operands[operand]; id >= 0; --id) {
      if (!behind[id] || !kernel_.body[id].is<ins::Apply>()) continue;
      for (const Id input : kernel_.body[id].operands) behind[input] = true;
    }
    std::optional<Access> largest;
    for (Access& access : accesses(kernel_)) {
      // Data may choose a whole matrix, but not the elements within one.
      const bool is_regular =
          !access.index.uses(VarKind::Value) ||
          std::count(access.strides.begin() + row_var_, access.strides.end(), loops::kFarStride) == 0;
      if (behind[access.id] && is_regular && (!largest || access.bytes > largest->bytes)) largest = std::move(access);
    }
    return largest;
  }

  bool is_quantized(const std::optional<Access>& access) const {
    return access && byte_size(kernel_.body[access->id].dtype) == 1;
  }

  bool choose_paired() {
    if (!first_ || !second_ || first_->strides.back() != 1 ||
        (second_->strides[row_var_ + 1] > 1 && second_->strides.back() != 1) ||
        !std::ranges::all_of(dot_.operands, [&](Id id) { return bfloat16_behind(kernel_, id).has_value(); })) {
      return false;
    }
    const Shape& shared = chosen_.tiles_shape;
    const Expr rows = element_count(std::span(shared).first(shared.size() - 1)) * rows_;
    const int64_t columns = ample_extent(columns_);
    const bool transposes = second_->strides[row_var_ + 1] > 1;
    chosen_.pairs = choose_pairs(DType::BF16, ample_extent(rows), columns, ample_extent(kernel_.extents.back()),
                                 target_, transposes);
    if (chosen_.pairs == Pairs::None) return false;
    const bool amx = chosen_.pairs == Pairs::Amx;
    chosen_.width = std::min<int64_t>(amx ? Amx::kSide : 4 * lanes_, ceil_div(columns, lanes_).value() * lanes_);
    chosen_.rows = amx ? Amx::kSide : (chosen_.width > 2 * lanes_ ? 6 : 12);
    chosen_.panels = ragged_axis(columns_, chosen_.width);
    chosen_.tiles_shape = {ceil_div(rows, chosen_.rows)};
    chosen_.depth_shape.assign(kernel_.extents.begin() + kernel_.parallel, kernel_.extents.end());
    chosen_.depth_shape.back() = ceil_div(chosen_.depth_shape.back(), kPairStep);
    const Expr steps = element_count(chosen_.depth_shape);
    // One run is best if the smaller operand fits, since a thread then copies it only once.
    const int64_t least_side = std::min(columns, likely_extent(rows));
    const bool fits = steps.is_constant() && steps.value() <= 2 * kMaxAmxSteps &&
                      2 * kPairStep * steps.value() * least_side <= cache_;
    const int64_t most = amx ? (fits ? 2 : 1) * kMaxAmxSteps : kMaxDotProductSteps;
    chosen_.runs = max(ceil_div(steps, most), 1);
    chosen_.run_steps = steps.is_constant() ? ceil_div(steps, chosen_.runs).value() : most;
    chosen_.run_depth = chosen_.run_steps * kPairStep;
    chosen_.transposes_panels = transposes;
    // The larger operand streams, unless its panels would be a cache line from each of many pages.
    chosen_.streams_panels = columns > likely_extent(rows) && second_->strides.back() <= chosen_.width;
    if (chosen_.streams_panels) {
      chosen_.cold = second_;
    } else if (first_->bytes > kMaxResidentBytes && chosen_.depth_shape.size() == 1) {
      chosen_.streamed = first_;
    }
    choose_paired_tasks();
    return true;
  }

  // The streamed tiles or panels of a task are a grain. Where they are too few to share out, it keeps fewer.
  void choose_paired_tasks() {
    struct Side {
      Expr count;
      int64_t unit;
      Expr* in_task;
    };
    Side streamed{max(chosen_.tiles_shape[0], 1), chosen_.rows, &chosen_.task_tiles};
    Side kept{max(chosen_.panels.steps(), 1), chosen_.width, &chosen_.task_panels};
    if (chosen_.streams_panels) std::swap(streamed, kept);
    const auto divide = [](const Side& side, int64_t length) {
      const int64_t most = std::max<int64_t>(length / side.unit, 1);
      *side.in_task = clamp(ceil_div(side.count, ceil_div(side.count, most)), 1, most);
      return likely_extent(ceil_div(side.count, most));
    };
    int64_t length =
        std::min(chosen_.pairs == Pairs::Amx ? kMaxAmxKept : kMaxDotProductKept, cache_ / (2 * chosen_.run_depth));
    const int64_t batch = likely_extent(element_count(chosen_.batch_shape));
    while (batch * divide(kept, length) < kMinTasks && length >= 2 * kMinKept &&
           likely_extent(streamed.count) * streamed.unit < std::max(length, kMinTasks * streamed.unit)) {
      length /= 2;
    }
    const int64_t sums_bytes = likely_extent(*kept.in_task) * kept.unit * element_;  // For each streamed row or column.
    divide(streamed, cache_ / 2 / sums_bytes);
    if (chosen_.runs == 1) *streamed.in_task = streamed.count;
  }

  bool is_strided(const std::optional<Access>& access) const {
    return access && access->bytes > cache_ && access->strides.back() * element_ >= kPageBytes / 4;
  }

  void find_tiles() {
    chosen_.rows = std::min<int64_t>(kernel_.tile.value().rows, rows_.range().hi);
    chosen_.width = kernel_.tile.value().lanes;
    chosen_.panels = ragged_axis(columns_, chosen_.width);
    const loops::VarSet second = dependences(kernel_)[dot_.operands[1]];
    for (int var = 0; var < row_var_; ++var) {
      const bool batch = (second & loops::var_bit(var)) != 0;
      (batch ? chosen_.batch_vars : chosen_.shared_vars).push_back(var);
      (batch ? chosen_.batch_shape : chosen_.tiles_shape).push_back(kernel_.extents[var]);
    }
    chosen_.tiles_shape.push_back(ceil_div(rows_, chosen_.rows));
  }

  void unroll_depth() {
    const int64_t unroll = depth_unroll(chosen_.rows, chosen_.width / lanes_);
    Shape& shape = chosen_.depth_shape;
    shape.assign(kernel_.extents.begin() + kernel_.parallel, kernel_.extents.end());
    while (shape.size() > 2 && likely_extent(element_count(std::span(shape).subspan(1))) > 2 * kMaxDepth) {
      shape[1] = shape[0] * shape[1];
      shape.erase(shape.begin());
    }
    for (const Expr& length : shape)
      chosen_.depth.push_back(uniform_axis(length, &length == &shape.back() ? unroll : 1));
    chosen_.overlaps = first_ && first_->strides.back() > 0 && first_->strides[row_var_] >= first_->strides.back() &&
                       first_->strides[row_var_] < unroll * first_->strides.back();
  }

  void choose_prefetches() {
    // A stage's operands are in the cache, or are fetched a whole outer tile ahead if they fit there.
    if (std::ranges::any_of(kernel_.body,
                            [](const loops::Instr& instr) { return loops::uses_outer_tile(instr.index); })) {
      if (first_ && loops::uses_outer_tile(first_->index) && first_->bytes > cache_) chosen_.streamed = first_;
      return;
    }
    const int64_t resident = std::min(cache_, kMaxResidentBytes);
    if (first_ && first_->bytes > resident) chosen_.streamed = first_;
    if (!second_ || chosen_.widens_panels || !columns_.is_constant() || !kernel_.row_length().is_constant()) return;
    if (is_strided(second_) && second_->strides[row_var_ + 1] == 1 && chosen_.depth.size() == 1) {
      chosen_.unpacked = second_;
      return;
    }
    const bool is_larger = !first_ || !rows_.is_constant() || second_->bytes > first_->bytes;
    const int64_t step = second_->strides.back();
    // A lone tile of rows measured faster without: the hardware follows its several streams.
    const bool spans_stored_panels = step == stored_panel_width(kernel_.body[second_->id].dtype) &&
                                     chosen_.width % step == 0 && rows_ != chosen_.rows;
    if (second_->bytes > resident / 2 && is_larger && (step == chosen_.width || spans_stored_panels))
      chosen_.cold = second_;
  }

  void choose_row_copy() {
    if (!first_ || chosen_.depth.size() != 1 || !kernel_.row_length().is_constant()) return;
    if ((is_half(kernel_.body[first_->id].dtype) || is_quantized(first_)) && first_->strides.back() == 1) {
      chosen_.row_copy = RowCopy::Widen;
    } else if (is_strided(first_) && first_->strides[row_var_] == 1 && second_ && first_->bytes >= second_->bytes &&
               chosen_.rows <= lanes_ && std::ranges::all_of(kernel_.extents, &Expr::is_constant) &&
               columns_.value() > 2 * chosen_.width) {
      chosen_.row_copy = RowCopy::Gather;
    }
  }

  // Cuts K along its first axis, into runs of equal length if it can.
  void choose_runs() {
    const int64_t strided_depth =
        chosen_.row_copy == RowCopy::Gather ? kGatheredDepth : (chosen_.unpacked ? kUnpackedDepth : kStridedDepth);
    const int64_t deepest = is_strided(first_) || is_strided(second_)
                                ? strided_depth
                                : std::min(likely_extent(kernel_.row_length()) > kMaxDepth ? kSplitDepth : kMaxDepth,
                                           cache_ / (chosen_.width * element_));
    const Expr steps = chosen_.depth[0].steps();
    const int64_t total = likely_extent(kernel_.row_length());
    const int64_t step_depth =
        std::max<int64_t>(chosen_.depth[0].stretches[0].width * total / likely_extent(chosen_.depth_shape[0]), 1);
    int64_t& run_steps = chosen_.run_steps;
    run_steps = steps.is_constant() ? ceil_div(steps, min(ceil_div(total, deepest), steps)).value()
                                    : std::max<int64_t>(deepest / step_depth, 1);
    // Runs then begin at whole vectors.
    if (chosen_.row_copy == RowCopy::Widen) run_steps = ceil_div(run_steps, lanes_).value() * lanes_;
    chosen_.runs = max(ceil_div(steps, run_steps), 1);
    chosen_.run_depth = std::min(total, run_steps * step_depth);
  }

  // Whichever operand is larger passes through the cache once, and tasks divide it.
  void choose_tasks() {
    const Expr tiles = max(element_count(chosen_.tiles_shape), 1);
    const Expr panels = max(chosen_.panels.steps(), 1);
    Expr rows_larger = !first_ || !second_ || first_->bytes >= second_->bytes ? 1 : 0;
    if (const Expr lead = tiles * chosen_.rows - columns_; first_ && second_ && !lead.is_constant()) {
      rows_larger = clamp(lead + 1, 0, 1);
    }
    // Each task converts its rows again, so it should meet many panels.
    if (is_quantized(first_) || chosen_.widens_panels) rows_larger = 1;
    Expr most = 1 + rows_larger * (clamp(cache_ / (chosen_.run_depth * chosen_.width * element_), 1, panels) - 1);
    // Each row of memory is another page, so a task reads much of it.
    if (chosen_.unpacked)
      most = max(most, clamp(floor_div(panels, kMinTasks), 1, kPageBytes / (chosen_.width * element_)));
    if (chosen_.widens_panels) most = min(most, kMaxWidenedColumns / chosen_.width);
    chosen_.task_panels = max(ceil_div(panels, max(ceil_div(panels, most), 1)), 1);
    const Expr sums = chosen_.task_panels * chosen_.rows * chosen_.width;  // For each tile of the task.
    if (chosen_.runs == 1) {
      chosen_.task_tiles = ceil_div(kMinTaskProducts, floor_div(sums, lanes_) * chosen_.run_depth);
    } else {
      const Expr others = max(element_count(chosen_.batch_shape) * ceil_div(panels, chosen_.task_panels), 1);
      const Expr fitting = max(floor_div(cache_ / 2, sums * element_), 1);
      chosen_.task_tiles = ceil_div(tiles, max(max(ceil_div(tiles, fitting), ceil_div(kMinTasks, others)), 1));
    }
    if (chosen_.widens_panels) {
      const Expr tasks = ceil_div(tiles, kMaxWidenedRows / chosen_.rows);
      chosen_.task_tiles = ceil_div(tiles, max(tasks, 1));
    }
    chosen_.task_tiles = clamp(chosen_.task_tiles, 1, tiles);
  }

  const Kernel& kernel_;
  const loops::Instr& dot_;
  int row_var_;
  Expr rows_;
  Expr columns_;
  int64_t element_;  // Bytes.
  int64_t lanes_;
  int64_t cache_;  // The bytes that a task may fill.
  const Target& target_;
  std::optional<Access> first_;
  std::optional<Access> second_;
  Blocking chosen_;
};

}  // namespace

std::string_view name_of(Pairs pairs) {
  static constexpr std::array kNames = {"multiply-adds", "dot products of pairs", "AMX"};
  return kNames.at(static_cast<size_t>(pairs));
}

// Padding K must not undo the gain, which is twofold for the dot product and many times that for AMX.
Pairs choose_pairs(DType dtype, int64_t rows, int64_t columns, int64_t inner, const Target& target, bool along_depth) {
  if (dtype != DType::BF16 || std::min(rows, columns) < (target.amx && along_depth ? 2 : kMinPairedSide))
    return Pairs::None;
  const int64_t padded = ceil_div(inner, kPairStep).value() * kPairStep;
  if (target.amx) return 2 * inner >= padded ? Pairs::Amx : Pairs::None;
  return target.bfloat16 && 4 * inner >= 3 * padded ? Pairs::DotProduct : Pairs::None;
}

Blocking choose_blocking(const Kernel& kernel, const Target& target) { return Blocker(kernel, target).choose(); }

std::string to_string(const Blocking& blocking) {
  std::string text = fmt::format("tasks of {} tiles by {} panels, K in {} runs of {}", to_string(blocking.task_tiles),
                                 to_string(blocking.task_panels), to_string(blocking.runs), blocking.run_depth);
  if (blocking.pairs != Pairs::None) text += fmt::format(", by {}", name_of(blocking.pairs));
  if (blocking.row_copy != RowCopy::None)
    text += blocking.row_copy == RowCopy::Widen ? ", widens rows" : ", gathers rows";
  if (blocking.widens_panels) text += ", widens panels";
  if (blocking.streamed) text += ", prefetches rows";
  if (blocking.cold || blocking.unpacked) text += ", prefetches panels";
  return text;
}

}  // namespace spotweld::cpu
