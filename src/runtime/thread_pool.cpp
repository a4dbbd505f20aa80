#include "runtime/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <thread>
#include <utility>

#include "runtime/waiting.h"

namespace spotweld::runtime {
namespace {

// How long a worker polls before it sleeps: several times what waking it costs, so that calls in a row never pay that.
constexpr std::chrono::microseconds kIdlePatience(200);
// How long a caller polls for the last tasks: long enough that waking it adds little to the wait.
constexpr std::chrono::microseconds kJoinPatience(2'000);

// Signals are for the application's own threads.
void block_signals() {
  sigset_t all;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

}  // namespace

// A worker takes the mutex only to leave a team early, so a lone caller's workers never contend for anything.
struct alignas(kIsolation) ThreadPool::Worker {
  // An offer that the worker has not taken can be withdrawn, so no caller waits for one that is still waking up.
  enum class State : uint8_t { Idle, Offered, Running, Stopped };

  std::atomic<State> state = State::Idle;
  std::atomic<bool> asleep = false;
  int seat = 0;
  Team* team = nullptr;
  EventCount left;               // For the caller, while it closes the team.
  EventCount* offers = nullptr;  // Its group's, which the group's first worker holds.
  std::thread thread;
  alignas(kIsolation) EventCount group_offers;
};

struct ThreadPool::Team {
  struct Seat {
    bool taken = false;
    int number = -1;           // Of the worker.
    Worker* worker = nullptr;  // Null for the caller and for OpenMP's threads.
  };

  // What its threads read.
  alignas(kIsolation) TeamSize size = 1;
  TeamBody body;
  void* context = nullptr;

  // Under the mutex. Once the team is closing, its seats change no more.
  alignas(kIsolation) int threads = 1;  // As asked for.
  int wanted = 1;                       // Those that it can use.
  int share = 1;
  bool closing = false;
  std::vector<Seat> seats;
};

ThreadPool::ThreadPool(int processors, Clock::duration truce) : processors_(processors), truce_(truce) {}

ThreadPool::~ThreadPool() {
  for (const auto& worker : workers_) {
    worker->state = Worker::State::Stopped;
    worker->offers->notify();
  }
  for (const auto& worker : workers_) worker->thread.join();
}

void ThreadPool::fork_join(const OpenMp* openmp, int threads, TeamBody body, void* context) {
  const int wanted = std::min(threads, body.most_threads);
  Team team{.body = body, .context = context, .threads = threads, .wanted = wanted};
  team.seats.resize(wanted);
  if (open(team, openmp != nullptr)) {
    run_on_openmp(*openmp, team);
  } else {
    body.run(context, 0, team.size);
  }
  close(team);
}

// True if OpenMP's threads have the seats.
bool ThreadPool::open(Team& team, bool has_openmp) {
  const std::scoped_lock lock(mutex_);
  teams_.push_back(&team);
  divide_processors();
  int asked = 0;
  for (const Team* other : teams_) asked += other->threads;
  if (asked > capacity_) {
    truce_end_ = Clock::now() + truce_;
  } else if (has_openmp && truce_end_ != Clock::time_point() && Clock::now() >= truce_end_) {
    truce_end_ = {};
  }
  const bool on_openmp = has_openmp && truce_end_ == Clock::time_point();
  const int present = on_openmp ? team.wanted : 1;
  for (int seat = 0; seat < present; ++seat) team.seats[seat].taken = true;
  busy_ += present;
  fill_seats(0);
  return on_openmp;
}

void ThreadPool::close(Team& team) {
  using enum Worker::State;
  std::unique_lock lock(mutex_);
  team.closing = true;
  lock.unlock();
  for (const Team::Seat& seat : team.seats) {
    Worker::State offered = Offered;
    if (seat.worker != nullptr && seat.worker->state == Offered)
      seat.worker->state.compare_exchange_strong(offered, Idle);
  }
  for (const Team::Seat& seat : team.seats) {
    if (seat.worker != nullptr) seat.worker->left.wait_until([&] { return seat.worker->state == Idle; }, kJoinPatience);
  }
  lock.lock();
  for (int seat = 0; seat < std::ssize(team.seats); ++seat) vacate(team, seat);
  std::erase(teams_, &team);
  divide_processors();
  fill_seats(0);
}

// OpenMP gets the number of threads asked for, even if fewer are of use, since it ends those that a region leaves out.
void ThreadPool::run_on_openmp(const OpenMp& openmp, Team& team) {
  const int seats = static_cast<int>(team.seats.size());
  openmp.fork_join(team.threads, [&](int thread, int granted) {
    if (thread == 0 && granted < seats) {  // As in a nested region.
      const std::scoped_lock lock(mutex_);
      team.wanted = granted;
      for (int seat = granted; seat < seats; ++seat) vacate(team, seat);
      divide_processors();
      fill_seats(0);
    }
    if (thread >= seats || team.body.run(team.context, thread, team.size)) return;
    const std::scoped_lock lock(mutex_);
    vacate(team, thread);
    fill_seats(0);
  });
}

void ThreadPool::serve(Worker& worker, int number) {
  using enum Worker::State;
  block_signals();
  pthread_setname_np(pthread_self(), "spotweld");
  const auto is_called = [&] { return worker.state != Idle; };
  while (true) {
    if (!poll_until(is_called, kIdlePatience)) {
      worker.asleep = true;
      worker.offers->sleep_until([&] { return !worker.asleep || is_called(); });
      worker.asleep = false;
    }
    if (Worker::State state = Offered; !worker.state.compare_exchange_strong(state, Running)) {
      if (state == Stopped) return;
      continue;
    }
    Team& team = *worker.team;
    if (!team.body.run(team.context, worker.seat, team.size) && move_on(worker, number)) continue;
    worker.state = Idle;  // The team may be gone from here on.
    worker.left.notify();
  }
}

// Gives up the worker's seat for one in a team that is short of its share. False if its caller is waiting for it.
bool ThreadPool::move_on(Worker& worker, int number) {
  const std::scoped_lock lock(mutex_);
  if (worker.team->closing) return false;
  vacate(*worker.team, worker.seat);
  worker.state = Worker::State::Idle;
  fill_seats(number);
  return true;
}

// Max-min fairness: deals the processors out one at a time, to each team that can use another.
void ThreadPool::divide_processors() {
  capacity_ = processors_;
  for (Team* team : teams_) {
    capacity_ = std::max(capacity_, team->threads);
    team->share = 1;
  }
  for (int left = capacity_ - static_cast<int>(teams_.size()), before = 0; left > 0 && left != before;) {
    before = left;
    for (Team* team : teams_) {
      if (left == 0 || team->share == team->wanted) continue;
      ++team->share;
      --left;
    }
  }
  for (Team* team : teams_) {
    const int before = team->size.load(std::memory_order_relaxed);
    if (team->share != before) team->size = team->share;
    if (team->share < before && team->body.shrunk != nullptr) team->body.shrunk(team->context);
  }
}

// A seat stays empty until a thread has left another team, so that the two never compete for a core. Workers are taken
// in order, which gives a lone caller the same one in each seat, with the same data in its cache.
void ThreadPool::fill_seats(int first_choice) {
  int number = first_choice;
  for (Team* team : teams_) {
    for (int seat = 1; !team->closing && seat < team->share && busy_ < capacity_ && number >= 0; ++seat) {
      if (team->seats[seat].taken) continue;
      number = find_idle_worker(number);
      if (number < 0) break;
      Worker& worker = *workers_[number];
      team->seats[seat] = {true, number, &worker};
      seated_[number] = true;
      ++busy_;
      worker.team = team;
      worker.seat = seat;
      worker.state.store(Worker::State::Offered, std::memory_order_release);
      offered_.push_back(number);
    }
  }
  if (offered_.empty()) return;
  // One fence for all the offers, so that their cache misses overlap.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  // Clearing the flag rouses a worker even if its offer is withdrawn first. It is then awake for the next call.
  std::erase_if(offered_, [&](int one) { return !workers_[one]->asleep || !workers_[one]->asleep.exchange(false); });
  const EventCount* last = nullptr;
  for (const int sleeper : offered_) {
    EventCount* offers = workers_[sleeper]->offers;
    if (std::exchange(last, offers) != offers) offers->notify();
  }
  offered_.clear();
}

// The first from that number on, or else any, or else a new one. -1 if no thread can be started.
int ThreadPool::find_idle_worker(int from) {
  const int count = static_cast<int>(workers_.size());
  for (int step = 0; step < count; ++step) {
    const int number = from + step < count ? from + step : from + step - count;
    if (!seated_[number]) return number;
  }
  try {
    seated_.resize(count + 1);
    offered_.reserve(count + 1);
    workers_.reserve(count + 1);
    auto worker = std::make_unique<Worker>();
    worker->offers = count % kGroupSize == 0 ? &worker->group_offers : workers_.back()->offers;
    worker->thread = std::thread(&ThreadPool::serve, this, std::ref(*worker), count);
    workers_.push_back(std::move(worker));
    return count;
  } catch (const std::exception&) {  // A smaller team gives the same results.
    return -1;
  }
}

void ThreadPool::vacate(Team& team, int seat) {
  const Team::Seat old = std::exchange(team.seats[seat], {});
  if (old.taken) --busy_;
  if (old.worker != nullptr) seated_[old.number] = false;
}

}  // namespace spotweld::runtime
