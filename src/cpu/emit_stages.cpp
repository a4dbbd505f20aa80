#include "cpu/emit_stages.h"

#include <algorithm>

#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

using loops::Kernel;

constexpr size_t kMaxFetchedRuns = 2;         // Each takes a register in a contraction's inner loop.
constexpr int64_t kMinStreamBytes = 4 << 10;  // For one tile.
constexpr int64_t kParts = 8;                 // Of a divisible tile.
constexpr double kMinDivisibleShare = 0.7;

// A run of memory that one tile reads nearly all of, and its neighbours do not.
struct Run {
  int buffer = 0;
  Expr start;  // In the tile's number.
  int64_t bytes = 0;
};

// The longest, of those that no contraction streams by itself.
std::vector<Run> runs_read(const Kernel& kernel, std::span<const Schedule> schedules) {
  const std::vector<int> outside = buffers_read(kernel);
  std::vector<Run> runs;
  for (const Kernel& stage : kernel.stages) {
    for (const loops::Access& access : accesses(stage)) {
      const Expr start = substitute(access.index, VarKind::Loop, Coords(stage.rank(), 0));
      const Range reach = (access.index - start).range();
      const int64_t bytes = (reach.hi - reach.lo + 1) * byte_size(stage.body[access.id].dtype);
      if (std::ranges::binary_search(outside, access.buffer) && !start.is_constant() && !start.uses(VarKind::Value) &&
          bytes >= kMinStreamBytes && bytes <= access.bytes + access.bytes / 4 &&
          std::ranges::count(runs, access.buffer, &Run::buffer) == 0) {
        runs.push_back({access.buffer, start + reach.lo, bytes});
      }
    }
  }
  for (const Schedule& schedule : schedules) {
    if (!schedule.blocking || !schedule.blocking->streamed) continue;
    std::erase_if(runs, [&](const Run& run) { return run.buffer == schedule.blocking->streamed->buffer; });
  }
  std::ranges::stable_sort(runs, std::greater(), &Run::bytes);
  runs.resize(std::min(runs.size(), kMaxFetchedRuns));
  return runs;
}

}  // namespace

bool is_divisible(double last_cycles, double all_cycles) { return last_cycles >= kMinDivisibleShare * all_cycles; }

Expr emit_stages(Emitter& whole, std::span<const Schedule> schedules) {
  const Kernel& kernel = whole.kernel();
  for (const int id : buffers_between_stages(kernel)) whole.keep_in_scratch(id);
  // The longest contraction has the time to fetch what the next tile reads.
  const auto time = [](const Schedule& schedule) { return schedule.multiplies() ? schedule.cycles : 0; };
  const Schedule& fetcher = *std::ranges::max_element(schedules, {}, time);
  const int64_t parts = is_divisible(schedules.back().cycles, total_cycles(schedules)) ? kParts : 1;
  const Expr& tiles = kernel.extents[0];
  Expr scratch_bytes = 0;
  const Expr tasks = whole.for_each_grain({tiles}, parts, [&](const Coords& at, const Expr& first, const Expr& end) {
    for (size_t k = 0; k < schedules.size(); ++k) {
      const Emitter::Part part = k + 1 == schedules.size() ? Emitter::Part{first, end, parts} : Emitter::Part{};
      Emitter emitter(whole, kernel.stages[k], at[0], part);
      for (const Run& run :
           &schedules[k] == &fetcher && fetcher.multiplies() ? runs_read(kernel, schedules) : std::vector<Run>{}) {
        const Coords next = {0, min(loops::outer_tile(tiles) + 1, tiles - 1)};
        emitter.add_stream(run.buffer, substitute(run.start, VarKind::Step, next), run.bytes);
      }
      emit_schedule(emitter, schedules[k]);
      scratch_bytes = max(scratch_bytes, emitter.scratch_bytes());
    }
  });
  whole.allocate_scratch(DType::U8, scratch_bytes - whole.scratch_bytes());
  return tasks;
}

}  // namespace spotweld::cpu
