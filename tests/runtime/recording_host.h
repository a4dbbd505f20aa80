// A host made of plain threads and vectors, which notes what it is asked to do.
#pragma once

#include <fmt/format.h>

#include <map>
#include <string>
#include <thread>
#include <vector>

#include "runtime/host.h"
#include "runtime/thread_pool.h"

namespace spotweld::runtime {

class RecordingHost : public Host {
 public:
  int threads = 1;
  bool others_are_late = false;  // They start once the first thread has returned.
  int team_limit = 64;
  ThreadPool* shared_pool = nullptr;  // In place of threads of its own.
  std::vector<std::string> events;
  std::map<int, std::vector<int64_t>> tensors;  // Each holds four I64.

  void* allocate(const step::Allocate& allocate) override {
    events.push_back(fmt::format("allocate {}", allocate.buffer));
    return (tensors[allocate.buffer] = std::vector<int64_t>(4)).data();
  }
  void* alias(const step::Alias& alias) override {
    return tensors.at(alias.base).data() + alias.byte_offset.value() / 8;
  }
  void call(const step::Opaque& call, std::span<void*> addresses) override {
    events.push_back(call.name);
    addresses[call.results[0]] = (tensors[call.results[0]] = tensors.at(call.operands[0])).data();
  }
  void release(const step::Release& release) override {
    events.push_back(fmt::format("release {}", release.buffer));
    tensors.erase(release.buffer);
  }
  int64_t draw_seed() override {
    events.emplace_back("seed");
    return 77;
  }
  WorkspacePool& workspaces() override { return pool_; }
  int thread_count() override { return threads; }
  void fork_join(int wanted, TeamBody body, void* context) override {
    events.emplace_back("fork");
    if (shared_pool != nullptr) return shared_pool->fork_join(nullptr, wanted, body, context);
    const TeamSize size = std::min(wanted, team_limit);
    std::vector<std::jthread> team;
    if (others_are_late) body.run(context, 0, size);
    for (int thread = 1; thread < size; ++thread) team.emplace_back(body.run, context, thread, std::cref(size));
    if (!others_are_late) body.run(context, 0, size);
  }
  void enter_kernels(int64_t /*cycles*/) override { events.emplace_back("enter"); }
  void leave_kernels() override { events.emplace_back("leave"); }

 private:
  WorkspacePool pool_;
};

}  // namespace spotweld::runtime
