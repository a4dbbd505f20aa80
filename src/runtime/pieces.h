// Cuts a job's tasks into the pieces that threads claim.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/team.h"

namespace spotweld::runtime {

// The tasks of one grain share work if one call runs them, such as a copy of an operand. So a piece is a whole grain,
// unless that would leave threads idle for long. Then each thread gets one piece, of equal size.
class Pieces {
 public:
  Pieces(const Job& job, int threads) : tasks_(job.tasks), count_(job.tasks) {
    if (job.grain <= 1 || job.tasks % job.grain != 0) return;
    const int64_t grains = job.tasks / job.grain;
    const int64_t idle = (threads - grains % threads) % threads;
    is_uneven_ = idle > grains / kGrainsPerIdleThread;
    count_ = is_uneven_ ? std::min<int64_t>(threads, tasks_) : grains;
    size_ = tasks_ / std::max<int64_t>(count_, 1);
  }

  int64_t count() const { return count_; }
  // Of any piece up to `count`.
  int64_t first_task(int64_t piece) const {
    return piece * size_ + (is_uneven_ ? tasks_ % count_ * piece / count_ : 0);
  }

 private:
  static constexpr int64_t kGrainsPerIdleThread = 8;  // Dividing a grain costs about an eighth of it.

  int64_t tasks_;
  int64_t count_;
  int64_t size_ = 1;
  bool is_uneven_ = false;
};

}  // namespace spotweld::runtime
