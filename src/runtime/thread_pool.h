// Divides the processors among the callers that have parallel work.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/openmp.h"
#include "runtime/team_body.h"

namespace spotweld::runtime {

// Each caller opens a team, which has a seat for each thread that it asks for. If the teams ask for more than there are
// processors, each gets an equal part, or what it asks for if that is less. Workers move whenever a team opens or
// closes. A team may have more threads than there are processors if it asks for them, but several teams together never
// have more than the largest asks for, unless they are all down to their callers.
class ThreadPool {
 public:
  using Clock = std::chrono::steady_clock;

  // OpenMP's idle threads spin for milliseconds, so alternating between them and the workers would keep both busy. Once
  // teams have competed, they all use the workers for `truce`.
  explicit ThreadPool(int processors, Clock::duration truce = std::chrono::milliseconds(100));
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();  // No team may be open.

  // Returns when every thread has left the body. While there are enough processors, the team starts with the threads
  // of `openmp`, unless that is null. They give way to other teams as workers do.
  void fork_join(const OpenMp* openmp, int threads, TeamBody body, void* context);

 private:
  struct Team;
  struct Worker;

  bool open(Team& team, bool has_openmp);
  void close(Team& team);
  void run_on_openmp(const OpenMp& openmp, Team& team);
  void serve(Worker& worker, int number);
  bool move_on(Worker& worker, int number);

  // These need the mutex.
  void divide_processors();
  void fill_seats(int first_choice);
  int find_idle_worker(int from);
  void vacate(Team& team, int seat);

  const int processors_;
  const Clock::duration truce_;
  std::mutex mutex_;
  std::vector<Team*> teams_;  // Oldest first.
  std::vector<std::unique_ptr<Worker>> workers_;
  std::vector<bool> seated_;  // For each worker.
  std::vector<int> offered_;  // Workers that fill_seats has yet to wake.
  int capacity_ = 0;          // Threads that may work at once.
  int busy_ = 0;              // Seats that are taken, callers' included.
  Clock::time_point truce_end_;
};

}  // namespace spotweld::runtime
