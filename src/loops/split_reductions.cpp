#include <algorithm>

#include "loops/analysis.h"
#include "loops/body_builder.h"
#include "loops/program.h"
#include "loops/reindex.h"

namespace spotweld::loops {
namespace {

constexpr int64_t kPieceElements = 1 << 16;  // Tens of microseconds of work, which hides the cost of combining.
constexpr int64_t kMaxPieces = 64;           // Enough for the threads of a large machine.
constexpr int64_t kFewRows = 16;
// Rows that lie side by side in memory are reduced a strip at a time, so many more of them count as few.
constexpr int64_t kFewAdjacentRows = 2048;
constexpr int64_t kPieceMultiple = 64;  // Elements: a whole number of unrolled vectors on every target.
constexpr int64_t kMaxShortSide = 8;    // Elements. It and its divisors fill a vector evenly.
constexpr int64_t kMinLongRow = 256;    // Elements. A shorter one does not repay a second kernel.

struct Cut {
  int var;
  int64_t length;
};

// The Reduce of a kernel that does nothing but store it, as lowering leaves them.
const Instr* sole_reduction(const Kernel& kernel) {
  const Body& body = kernel.body;
  if (kernel.tile || body.size() < 2 || !body.back().is<ins::Store>()) return nullptr;
  const Instr& reduce = body[body.size() - 2];
  if (!reduce.is<ins::Reduce>()) return nullptr;
  const op::Reduction kind = reduce.as<ins::Reduce>()->kind;
  return kind == op::Reduction::ArgMin || kind == op::Reduction::ArgMax ? nullptr : &reduce;
}

std::optional<Cut> choose_cut(const Kernel& kernel) {
  if (sole_reduction(kernel) == nullptr) return std::nullopt;
  const int64_t rows = estimate(kernel.parallel_count());
  const int64_t wanted = std::min(estimate(element_count(kernel.extents)) / kPieceElements, kMaxPieces);
  const bool adjacent = memory_order(kernel).back() < kernel.parallel;
  const bool few = rows < kFewRows || (adjacent && rows < kFewAdjacentRows && wanted >= kMaxPieces / 4);
  if (!few || wanted < 2) return std::nullopt;
  const auto longest = std::max_element(kernel.extents.begin() + kernel.parallel, kernel.extents.end(),
                                        [](const Expr& a, const Expr& b) { return estimate(a) < estimate(b); });
  const int64_t extent = estimate(*longest);
  int64_t length = ceil_div(extent, wanted).value();
  if (length * kMaxPieces > extent && extent >= 2 * kPieceMultiple) {
    length = ceil_div(length, kPieceMultiple).value() * kPieceMultiple;
  }
  if (length < 2 || length >= extent) return std::nullopt;
  return Cut{static_cast<int>(longest - kernel.extents.begin()), length};
}

// The kernel's body in other variables, with its result stored at `index` of `partial`.
Body storing_into(const Kernel& whole, const Coords& vars, int partial, const Expr& index) {
  BodyBuilder builder;
  builder.splice(whole.body, vars, [&](const Instr& instr) -> std::optional<Id> {
    if (!instr.is<ins::Store>()) return std::nullopt;
    builder.store(partial, index, instr.operands[0]);
    return instr.operands[0];
  });
  return without_dead_code(builder.body());
}

// Reduces `count` pieces of `length`, the first of which is piece number `first`, into partial[piece][row].
Kernel partial_kernel(const Kernel& whole, Cut cut, const Expr& first, const Expr& count, const Expr& length,
                      int partial) {
  Kernel kernel = whole;
  kernel.extents[cut.var] = length;
  const int shift = count != 1 ? 1 : 0;
  Coords vars = counters(VarKind::Loop, kernel.extents, shift);
  const Expr piece = Expr::counter(VarKind::Loop, 0, count) + first;
  vars[cut.var] = vars[cut.var] + piece * cut.length;
  const Expr row = linearize(std::span(vars).first(whole.parallel), std::span(whole.extents).first(whole.parallel));
  if (shift == 1) kernel.extents.insert(kernel.extents.begin(), count);
  kernel.parallel += shift;
  kernel.body = storing_into(whole, vars, partial, piece * whole.parallel_count() + row);
  return normalize_loops(std::move(kernel));
}

// A short run of the row that parallel neighbours continue in memory, as the channels of a group are in a channels-last
// image. Reducing it last leaves whole vectors for the rest of the row.
bool has_short_side(const Kernel& kernel) {
  if (sole_reduction(kernel) == nullptr || kernel.rank() < kernel.parallel + 2) return false;
  const Expr& side = kernel.extents.back();
  if (!side.is_constant() || side == 1 || kMaxShortSide % std::max<int64_t>(side.value(), 1) != 0) return false;
  const std::vector<Access> all = accesses(kernel);
  const std::vector<int64_t>& strides = std::ranges::max_element(all, {}, &Access::bytes)->strides;
  return estimate(kernel.row_length()) >= kMinLongRow && strides.back() == 1 &&
         std::count(strides.begin(), strides.begin() + kernel.parallel, side.value()) > 0;
}

// Reduces all but the last variable, into partial[row][last].
Kernel without_short_side(const Kernel& whole, int partial) {
  Kernel kernel = whole;
  std::rotate(kernel.extents.begin() + whole.parallel, kernel.extents.end() - 1, kernel.extents.end());
  ++kernel.parallel;
  Coords vars = counters(VarKind::Loop, kernel.extents);
  const Expr place =
      linearize(std::span(vars).first(kernel.parallel), std::span(kernel.extents).first(kernel.parallel));
  std::rotate(vars.begin() + whole.parallel, vars.begin() + kernel.parallel, vars.end());
  kernel.body = storing_into(whole, vars, partial, place);
  return normalize_loops(std::move(kernel));
}

// Reduces partial[piece][row], or partial[row][piece].
Kernel combining_kernel(const Kernel& whole, const Expr& pieces, int partial, bool pieces_last) {
  Kernel kernel = whole;
  kernel.extents.resize(whole.parallel);
  const Expr row = linearize(counters(VarKind::Loop, kernel.extents), kernel.extents);
  kernel.extents.emplace_back(pieces);
  const Instr& store = whole.body.back();
  const op::Reduction kind = sole_reduction(whole)->as<ins::Reduce>()->kind;
  BodyBuilder builder;
  const Expr piece = kernel.var(whole.parallel);
  const Id part =
      builder.load(partial, store.dtype, pieces_last ? row * pieces + piece : piece * whole.parallel_count() + row);
  builder.store(
      store.buffer, store.index,
      builder.add({ins::Reduce{kind == op::Reduction::Dot ? op::Reduction::Sum : kind}, store.dtype, {part}}));
  kernel.body = builder.body();
  return kernel;
}

void append_split(Kernel kernel, std::vector<Buffer>& buffers, std::vector<Task>& tasks) {
  const auto add_partial = [&](const Expr& pieces) {
    const Expr length = kernel.parallel_count() * pieces;
    buffers.push_back({Origin::Temporary, {kernel.body.back().dtype, {length}}, length, kernel.prepare});
    return static_cast<int>(buffers.size()) - 1;
  };
  if (has_short_side(kernel)) {
    const int partial = add_partial(kernel.extents.back());
    append_split(without_short_side(kernel, partial), buffers, tasks);
    tasks.emplace_back(combining_kernel(kernel, kernel.extents.back(), partial, /*pieces_last=*/true));
  } else if (const std::optional<Cut> cut = choose_cut(kernel)) {
    const Expr full = floor_div(kernel.extents[cut->var], cut->length);
    const Expr rest = mod(kernel.extents[cut->var], cut->length);
    const Expr pieces = full + (rest != 0 ? 1 : 0);
    const int partial = add_partial(pieces);
    tasks.emplace_back(partial_kernel(kernel, *cut, 0, full, cut->length, partial));
    if (rest != 0) tasks.emplace_back(partial_kernel(kernel, *cut, full, 1, rest, partial));
    tasks.emplace_back(combining_kernel(kernel, pieces, partial, /*pieces_last=*/false));
  } else {
    tasks.emplace_back(std::move(kernel));
  }
}

}  // namespace

Program split_reductions(Program program) {
  std::vector<Task> tasks;
  for (Task& task : program.tasks) {
    if (auto* kernel = std::get_if<Kernel>(&task)) {
      append_split(std::move(*kernel), program.buffers, tasks);
    } else {
      tasks.push_back(std::move(task));
    }
  }
  program.tasks = std::move(tasks);
  return program;
}

}  // namespace spotweld::loops
