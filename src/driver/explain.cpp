#include "driver/explain.h"

#include <algorithm>
#include <set>

#include "driver/backend.h"
#include "graph/attributes.h"
#include "loops/merge_kernels.h"
#include "loops/work.h"

namespace spotweld {
namespace {

using Kind = StepAccount::Kind;

int64_t total(const std::map<int, int64_t>& traffic) {
  int64_t sum = 0;
  for (const auto& entry : traffic) sum += entry.second;
  return sum;
}

class Accountant {
 public:
  Accountant(const loops::Program& program, const Backend& backend)
      : program_(program), backend_(backend), writers_(program.buffers.size(), -1), readers_(writers_) {}

  std::vector<StepAccount> run() && {
    for (const loops::Task& task : program_.tasks) {
      if (is_fusion_barrier(task)) first_after_barrier_ = static_cast<int>(steps_.size());
      if (const auto* alias = std::get_if<loops::AliasStep>(&task)) writers_[alias->buffer] = writers_[alias->base];
      loops::Work work;
      if (std::optional<StepAccount> step = describe(task, work)) add(task, std::move(*step), work);
    }
    return std::move(steps_);
  }

 private:
  std::optional<StepAccount> describe(const loops::Task& task, loops::Work& work) const {
    if (const auto* kernel = std::get_if<loops::Kernel>(&task); kernel != nullptr && !kernel->prepare) {
      work = work_of(*kernel, program_.buffers);
      return StepAccount{.schedule = backend_.describe_schedule(*kernel, program_.buffers),
                         .locations = kernel->locations,
                         .body = to_string(*kernel)};
    }
    if (const auto* call = std::get_if<loops::LibraryStep>(&task)) {
      work = work_of(*call, program_.buffers);
      return StepAccount{.schedule = "a library call", .locations = {call->location}};
    }
    if (const auto* call = std::get_if<loops::OpaqueStep>(&task)) {
      return StepAccount{.kind = Kind::Eager, .name = call->name, .locations = {call->location}};
    }
    const auto* collective = std::get_if<loops::CollectiveStep>(&task);
    if (collective == nullptr || collective->waits) return std::nullopt;
    const auto pattern = collective->start.pattern;
    return StepAccount{.kind = Kind::Collective,
                       .name = std::string(op::names_of(pattern)[static_cast<size_t>(pattern)])};
  }

  void add(const loops::Task& task, StepAccount step, const loops::Work& work) {
    const int number = static_cast<int>(steps_.size());
    step.bytes_read = total(work.read);
    step.bytes_written = total(work.written);
    step.flops = work.flops;
    std::erase_if(step.locations, [](const Location& location) { return location.file.empty(); });
    steps_.push_back(std::move(step));
    tasks_.push_back(&task);

    std::map<int, bool> neighbours;
    for (const auto& [buffer, bytes] : work.read) {
      if (readers_[buffer] >= 0 && 2 * bytes >= steps_.back().bytes_read) neighbours[readers_[buffer]] = false;
      readers_[buffer] = number;
    }
    for (const int buffer : buffers_read(task)) {
      if (writers_[buffer] >= 0) neighbours[writers_[buffer]] = true;
    }
    for (const int buffer : buffers_written(task)) writers_[buffer] = number;
    for (const auto& [other, feeds] : neighbours) steps_.back().neighbours.push_back({other, feeds});
    for (StepAccount::Neighbour& neighbour : steps_.back().neighbours) {
      neighbour.obstacle = obstacle(neighbour.step, number);
    }
  }

  // The fuser's rules, put to the kernels as they ended up.
  std::string obstacle(int first, int second) const {
    const auto* a = std::get_if<loops::Kernel>(tasks_[first]);
    const auto* b = std::get_if<loops::Kernel>(tasks_[second]);
    if (a == nullptr || b == nullptr) {
      const Kind kind = steps_[a == nullptr ? first : second].kind;
      if (kind == Kind::Launch) return "one is a library call";
      return kind == Kind::Eager ? "one runs in eager" : "one is a collective";
    }
    if (first < first_after_barrier_) return "control flow, a check of a size or a collective lies between them";
    const auto merged = merge_kernels(*a, *b, program_.buffers, {});
    if (const auto* refusal = std::get_if<loops::Refusal>(&merged)) return std::string(*refusal);
    if (const std::optional<int> between = step_between(first, second)) {
      return fmt::format("step {} must run between them", *between + 1);
    }
    return "they could be, but were not next to each other when fusion came to them";
  }

  // A step that needs `first`, and that `second` needs.
  std::optional<int> step_between(int first, int second) const {
    for (std::set<int> needed{second}; !needed.empty();) {
      const int step = needed.extract(std::prev(needed.end())).value();
      for (const StepAccount::Neighbour& neighbour : steps_[step].neighbours) {
        if (neighbour.feeds && neighbour.step == first && step != second) return step;
        if (neighbour.feeds && neighbour.step > first) needed.insert(neighbour.step);
      }
    }
    return std::nullopt;
  }

  const loops::Program& program_;
  const Backend& backend_;
  std::vector<int> writers_;  // For each buffer, the latest step.
  std::vector<int> readers_;
  std::vector<StepAccount> steps_;
  std::vector<const loops::Task*> tasks_;  // For each step.
  int first_after_barrier_ = 0;
};

}  // namespace

std::vector<StepAccount> explain(const Graph& graph, const Target& target, const Options& options) {
  const loops::Program program = fused_kernels(graph, target, options);
  return Accountant(program, *backend_for(target, options)).run();
}

}  // namespace spotweld
