// Chooses which kernels to merge: each, in program order, joins the neighbours that save it the most bytes.
#include <algorithm>
#include <map>
#include <memory>

#include "loops/analysis.h"
#include "loops/body_builder.h"
#include "loops/merge_kernels.h"
#include "loops/task_graph.h"
#include "loops/unroll_pairs.h"

namespace spotweld::loops {
namespace {

constexpr size_t kSiblingsTried = 4;   // Readers of each buffer: older ones have left the cache anyway.
constexpr size_t kMaxCandidates = 16;  // For each kernel, so that fusion stays linear.
// Siblings must share at least this fraction of the bytes that the later one reads.
constexpr int64_t kSharedFraction = 4;

std::string describe(const Kernel& kernel) {
  const std::vector<int> written = buffers_written(kernel);
  return fmt::format("the kernel for b{} at {}", written.empty() ? -1 : written.front(),
                     to_string(kernel.locations.empty() ? Location{} : kernel.locations.front()));
}

class Fuser {
 public:
  explicit Fuser(Program& program) : program_(program), readers_(program.buffers.size()) {
    for (const Task& task : program.tasks) count_reads(task, 1);
  }

  void run() {
    std::vector<Task> tasks;
    for (auto task = program_.tasks.begin(); task != program_.tasks.end();) {
      graph_ = std::make_unique<TaskGraph>(program_.buffers);
      for (; task != program_.tasks.end() && !is_fusion_barrier(*task); ++task) {
        absorb_neighbours(graph_->add(std::move(*task)));
      }
      std::ranges::move(std::move(*graph_).schedule(), std::back_inserter(tasks));
      if (task != program_.tasks.end()) tasks.push_back(std::move(*task++));
    }
    program_.tasks = std::move(tasks);
    remove_unread_stores();
  }

 private:
  const Kernel* kernel(int id) const { return std::get_if<Kernel>(&graph_->task(id)); }

  // The host sees it, or the next iteration does.
  bool outlives_its_readers(int buffer) const {
    return program_.buffers[buffer].origin != Origin::Temporary || program_.buffers[buffer].updated;
  }

  void count_reads(const Task& task, int change) {
    for (const int buffer : buffers_read(task)) readers_[buffer] += change;
  }

  // Neighbours, by the bytes that need not be read again. A contraction comes first, as its epilogue is nearly free.
  std::vector<int> candidates(int id) const {
    std::map<int, int64_t> read;
    int64_t total = 0;
    for (const Access& access : accesses(*kernel(id))) {
      if (!access.writes) total += read[access.buffer] = access.bytes;
    }
    std::map<int, int64_t> saved;
    for (const int before : graph_->predecessors(id)) {
      if (kernel(before) == nullptr) continue;
      for (const int buffer : buffers_written(*kernel(before))) {
        if (read.contains(buffer)) saved[before] += 2 * read[buffer] + (kernel(before)->tile ? total : 0);
      }
    }
    for (const auto& [buffer, bytes] : read) {
      if (bytes * kSharedFraction < total) continue;
      for (const int reader : graph_->latest_readers(buffer, kSiblingsTried + 1)) {
        const int sibling = graph_->current(reader);
        if (sibling != id && kernel(sibling) != nullptr && !kernel(sibling)->tile) saved[sibling] += bytes;
      }
    }
    std::vector<int> ids;
    ids.reserve(saved.size());
    for (const auto& entry : saved) ids.push_back(entry.first);
    std::ranges::sort(ids, std::greater(), [&](int other) { return std::pair(saved[other], other); });
    ids.resize(std::min(ids.size(), kMaxCandidates));
    return ids;
  }

  void absorb_neighbours(int id) {
    if (kernel(id) == nullptr) return;
    std::vector<std::string> refusals;
    for (bool merged = true; merged;) {
      merged = false;
      refusals.clear();
      for (const int other : candidates(id)) {
        const std::optional<Refusal> refusal = try_merge(other, id);
        if (!refusal) {
          merged = true;
          break;
        }
        refusals.push_back(fmt::format("{} and {}: {}", describe(*kernel(other)), describe(*kernel(id)), *refusal));
      }
    }
    program_.refusals.insert(program_.refusals.end(), refusals.begin(), refusals.end());
  }

  std::optional<Refusal> try_merge(int first, int second) {
    if (!graph_->can_adjoin(first, second)) return "another step must run between them";
    const std::vector<int> written = buffers_written(*kernel(first));
    std::vector<int> internal;
    std::ranges::set_intersection(written, buffers_read(*kernel(second)), std::back_inserter(internal));
    std::erase_if(internal, [&](int buffer) { return readers_[buffer] > 1 || outlives_its_readers(buffer); });
    auto result = merge_kernels(*kernel(first), *kernel(second), program_.buffers, internal);
    if (const auto* refusal = std::get_if<Refusal>(&result)) return *refusal;
    count_reads(graph_->task(first), -1);
    count_reads(graph_->task(second), -1);
    count_reads(graph_->task(graph_->merge(first, second, std::get<Kernel>(std::move(result)))), 1);
    return std::nullopt;
  }

  // Index arithmetic can show that a stored value is never read, as when a slice takes only padding.
  void remove_unread_stores() {
    const auto needed = [&](const Instr& store) {
      return readers_[store.buffer] > 0 || outlives_its_readers(store.buffer);
    };
    for (auto task = program_.tasks.rbegin(); task != program_.tasks.rend(); ++task) {
      auto* kernel = std::get_if<Kernel>(&*task);
      if (kernel == nullptr) continue;
      count_reads(*task, -1);
      kernel->body = without_dead_code(kernel->body, needed);
      count_reads(*task, 1);
      if (!contains<ins::Reduce>(*kernel) && !contains<ins::Attend>(*kernel)) kernel->tile.reset();
    }
    std::erase_if(program_.tasks, [](const Task& task) {
      return std::holds_alternative<Kernel>(task) && std::get<Kernel>(task).body.empty();
    });
  }

  Program& program_;
  std::unique_ptr<TaskGraph> graph_;  // Of the tasks since the last barrier.
  std::vector<int> readers_;          // For each buffer, how many tasks read it, added to the graph or not.
};

}  // namespace

bool is_fusion_barrier(const Task& task) {
  return std::holds_alternative<ControlStep>(task) || std::holds_alternative<SizeStep>(task) ||
         std::holds_alternative<CollectiveStep>(task);
}

Program fuse(Program program) {
  Fuser(program).run();
  for (Task& task : program.tasks) {  // Only now, since an unrolled loop would line up with no other.
    if (auto* kernel = std::get_if<Kernel>(&task)) *kernel = unroll_pairs(std::move(*kernel));
  }
  return program;
}

}  // namespace spotweld::loops
