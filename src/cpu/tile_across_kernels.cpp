// Chooses which kernels become the stages of one, so that what passes between them stays in one core's cache.
#include <algorithm>
#include <map>
#include <queue>

#include "cpu/backend.h"
#include "cpu/emit_stages.h"
#include "cpu/winograd.h"
#include "loops/analysis.h"
#include "loops/stages.h"

namespace spotweld::cpu {
namespace {

using loops::Kernel;
using loops::Window;

constexpr int64_t kMinTiles = 4;
constexpr int64_t kMinWholeTiles = 14;  // If threads cannot share a tile. Images often have a multiple of 14 rows.
constexpr int64_t kMaxTiles = 2048;
constexpr int64_t kMinTileBytes = 8 << 10;        // Of the largest buffer between stages. Less is all loop overhead.
constexpr int64_t kMinBufferBytes = 1 << 17;      // A smaller one saves less than a launch takes.
constexpr int kReach = 32;                        // How many steps back a stage may lie.
constexpr size_t kMaxStages = 8;                  // They are one function, which one thread compiles.
constexpr double kSharedCacheBytesPerCycle = 16;  // To a core from the last-level cache. The best of 8 to 32 on Zen 5.
constexpr double kMemoryBytesPerCycle = 8;        // Of the wait for an argument that a contraction fetches ahead.
constexpr double kMissCycles = 20;                // Of a few misses that overlap.
constexpr double kIdleTiles = 0.5;                // What threads wait for at the end of a launch, in tiles.
constexpr double kMinGain = 0.02;                 // As a share of the stages' time, since the estimates are rough.

struct Choice {
  double gain = 0;         // Cycles.
  std::vector<int> tasks;  // The last first.
  loops::Stages stages;
  bool operator<(const Choice& other) const { return gain < other.gain; }
};

class Tiler {
 public:
  Tiler(loops::Program& program, const Target& target)
      : program_(program),
        target_(target),
        readers_(program.buffers.size()),
        writers_(program.buffers.size()),
        taken_(program.tasks.size()) {
    for (int task = 0; task < std::ssize(program.tasks); ++task) {
      reads_.push_back(buffers_read(program.tasks[task]));
      writes_.push_back(buffers_written(program.tasks[task]));
      for (const int buffer : reads_.back()) readers_[buffer].push_back(task);
      for (const int buffer : writes_.back()) writers_[buffer].push_back(task);
    }
  }

  // The best choice first. One that has lost a stage to a better one is made again.
  void run() {
    std::priority_queue<Choice> choices;
    const auto offer = [&](int last) {
      if (std::optional<Choice> choice = choose(last)) choices.push(std::move(*choice));
    };
    for (int task = 0; task < std::ssize(taken_); ++task) offer(task);
    std::vector<Choice> made;
    while (!choices.empty()) {
      const Choice choice = choices.top();
      choices.pop();
      if (std::ranges::any_of(choice.tasks, [&](int task) { return taken_[task]; })) {
        offer(choice.tasks[0]);
        continue;
      }
      for (const int task : choice.tasks) taken_[task] = true;
      made.push_back(choice);
    }
    for (const Choice& choice : made) {
      program_.tasks[choice.tasks[0]] = choice.stages.build(program_.buffers);
      taken_[choice.tasks[0]] = false;
    }
    std::vector<loops::Task> kept;
    for (size_t task = 0; task < taken_.size(); ++task) {
      if (!taken_[task]) kept.push_back(std::move(program_.tasks[task]));
    }
    program_.tasks = std::move(kept);
  }

 private:
  const Kernel& kernel(int task) const { return std::get<Kernel>(program_.tasks[task]); }

  int64_t bytes_of(int id) const {
    return estimate(program_.buffers[id].length) * byte_size(program_.buffers[id].type.dtype);
  }
  int64_t bytes_written(int task) const {
    int64_t bytes = 0;
    for (const int buffer : writes_[task]) bytes += bytes_of(buffer);
    return bytes;
  }

  const Schedule& schedule(int task) {
    auto known = schedules_.find(task);
    if (known == schedules_.end())
      known = schedules_.emplace(task, choose_schedule(kernel(task), program_.buffers, target_)).first;
    return known->second;
  }

  // AMX is set up once for each call of a kernel.
  bool is_free(int task) {
    return !taken_[task] && std::holds_alternative<Kernel>(program_.tasks[task]) &&
           can_be_stage(kernel(task), program_.buffers) &&
           !(target_.amx && schedule(task).blocking && schedule(task).blocking->pairs != Pairs::None);
  }

  // Whether `task` can wait for the last of `members`, which alone read its results.
  bool feeds_only(int task, const std::vector<int>& members) const {
    const auto is_member = [&](int other) { return std::ranges::count(members, other) != 0; };
    const auto is_private = [&](int id) {
      const loops::Buffer& buffer = program_.buffers[id];
      return buffer.origin == loops::Origin::Temporary && !buffer.constant && writers_[id].size() == 1 &&
             std::ranges::count(program_.outputs, id) == 0 && std::ranges::all_of(readers_[id], is_member);
    };
    const auto stays = [&](int id) {
      return std::ranges::none_of(writers_[id], [&](int writer) { return task < writer && writer <= members[0]; });
    };
    return std::ranges::all_of(writes_[task], is_private) && std::ranges::all_of(reads_[task], stays);
  }

  // The kernels that could be stages before `last`, latest first.
  std::vector<int> producers_of(int last) {
    std::vector<int> members = {last};
    for (int task = last - 1; task >= std::max(last - kReach, 0) && members.size() < kMaxStages; --task) {
      // A write to an input may reach others that share its memory.
      const auto is_input = [&](int id) { return program_.buffers[id].origin == loops::Origin::Input; };
      if (!std::holds_alternative<Kernel>(program_.tasks[task]) || std::ranges::any_of(writes_[task], is_input)) break;
      if (bytes_written(task) >= kMinBufferBytes && feeds_only(task, members) && is_free(task)) members.push_back(task);
    }
    members.erase(members.begin());
    return members;
  }

  // How many more cycles the kernel takes when it is cut up.
  double loss(int task, const Window& window, int64_t tiles) {
    const Kernel& whole = kernel(task);
    const Schedule& usual = schedule(task);
    const Shape extents = window.extents(whole);
    const auto count = [](const Shape& shape) { return static_cast<double>(element_count(shape).value()); };
    const double share = count(extents) / count(whole.extents);
    double cycles = usual.cycles * share;
    if (usual.family == Family::Winograd) {
      Kernel part = whole;
      part.extents = extents;
      const std::optional<Winograd> plan = plan_winograd(part, target_);
      cycles = plan ? plan->cycles : count(extents) / usual.lanes / 2;
    } else if (usual.lane_var >= 0) {
      // Lanes and a tile's rows may go unused.
      const auto padding = [&](int var, int64_t unit) {
        const auto filled = [&](const Expr& extent) {
          return static_cast<double>(ceil_div(extent, unit).value() * unit) / static_cast<double>(extent.value());
        };
        return filled(extents[var]) / filled(whole.extents[var]);
      };
      cycles *= padding(usual.lane_var, usual.lanes);
      if (usual.cross_var >= 0) cycles *= padding(usual.cross_var, usual.lanes);
      if (whole.tile) cycles *= padding(whole.parallel - 2, whole.tile->rows);
    }
    return cycles * static_cast<double>(tiles) - usual.cycles;
  }

  // A window along an inner variable breaks a long access to a large buffer into runs that no prefetcher follows.
  // A contraction works on panels anyway, and what the `producers` write is laid out anew.
  double fragmentation(int task, const Window& window, const std::vector<int>& producers) const {
    if (kernel(task).tile) return 0;
    const auto is_producer = [&](int writer) { return std::ranges::count(producers, writer) != 0; };
    std::map<int, int64_t> runs;
    for (const loops::Access& access : accesses(kernel(task))) {
      const int64_t run = access.strides[window.var] * window.length * byte_size(kernel(task).body[access.id].dtype);
      if (run > 0 && access.bytes > target_.l2_bytes && std::ranges::none_of(writers_[access.buffer], is_producer))
        runs[access.buffer] = access.bytes / run;
    }
    double cycles = 0;
    for (const auto& entry : runs) cycles += kMissCycles * static_cast<double>(entry.second);
    return cycles;
  }

  // What every tile reads again, such as the weights, if tiles divide the pixels.
  int64_t shared_bytes(int task, const Window& window) const {
    std::map<int, int64_t> bytes;
    for (const loops::Instr& load : kernel(task).body) {
      if (load.buffer >= 0 && !load.index.uses(VarKind::Loop, window.var)) bytes[load.buffer] = bytes_of(load.buffer);
    }
    int64_t total = 0;
    for (const auto& entry : bytes) total += entry.second;
    return total;
  }

  // Adds one producer after another, and keeps the best that it sees.
  void grow(int last, const Window& cut, const std::vector<int>& producers, std::optional<Choice>& best) {
    Choice choice{0, {last}, {kernel(last), cut, program_.buffers}};
    const int64_t tiles = choice.stages.tiles();
    std::optional<double> lost;
    double cycles = schedule(last).cycles;
    int64_t saved = 0;
    int64_t hidden = 0;
    int64_t shared = shared_bytes(last, cut);
    for (const int task : producers) {
      const std::optional<Window> window =
          feeds_only(task, choice.tasks) ? choice.stages.prepend(kernel(task)) : std::nullopt;
      if (!window) continue;
      const int64_t local = choice.stages.local_bytes();
      if (local > target_.l2_bytes * 3 / 4) return;
      choice.tasks.push_back(task);
      if (!lost) lost = loss(last, cut, tiles) + fragmentation(last, cut, producers);
      *lost += loss(task, *window, tiles) + fragmentation(task, *window, producers);
      cycles += schedule(task).cycles;
      saved += 2 * bytes_written(task);
      if (schedule(last).multiplies() && is_copy(kernel(task)) &&
          program_.buffers[reads_[task][0]].origin == loops::Origin::Input)
        hidden += bytes_written(task);
      shared += shared_bytes(task, *window);
      // A contraction hides about half of the wait for what the cache has lost.
      const int64_t reread = std::clamp<int64_t>(local + shared - target_.l2_bytes * 3 / 4, 0, shared) * tiles / 2;
      const bool divisible = is_divisible(schedule(last).cycles, cycles);
      if (!divisible && tiles < kMinWholeTiles) continue;
      // An odd tile leaves one of two threads idle.
      const double idle =
          (divisible ? kIdleTiles / 2 : kIdleTiles + static_cast<double>(tiles % 2)) / static_cast<double>(tiles);
      choice.gain = static_cast<double>(saved - reread) / kSharedCacheBytesPerCycle +
                    static_cast<double>(hidden) / kMemoryBytesPerCycle - *lost - idle * (cycles + *lost);
      if (choice.gain > kMinGain * cycles && (!best || choice.gain > best->gain)) best = choice;
    }
  }

  std::optional<Choice> choose(int last) {
    const auto is_large_temporary = [&](int id) {
      return program_.buffers[id].origin == loops::Origin::Temporary && bytes_of(id) >= kMinBufferBytes;
    };
    if (std::ranges::none_of(reads_[last], is_large_temporary) || !is_free(last)) return std::nullopt;
    const std::vector<int> producers = producers_of(last);
    if (producers.empty()) return std::nullopt;
    int64_t largest = 0;
    for (const int task : producers) largest = std::max(largest, bytes_written(task));
    std::optional<Choice> best;
    for (const Window& cut : windows_of(kernel(last), {kMinTiles, std::min(largest / kMinTileBytes, kMaxTiles)})) {
      grow(last, cut, producers, best);
    }
    return best;
  }

  loops::Program& program_;
  const Target& target_;
  std::vector<std::vector<int>> reads_;  // By task.
  std::vector<std::vector<int>> writes_;
  std::vector<std::vector<int>> readers_;  // By buffer.
  std::vector<std::vector<int>> writers_;
  std::vector<bool> taken_;
  std::map<int, Schedule> schedules_;
};

}  // namespace

loops::Program tile_across_kernels(loops::Program program, const Target& target) {
  Tiler(program, target).run();
  return program;
}

}  // namespace spotweld::cpu
