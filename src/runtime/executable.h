// A plan that is loaded and ready to run. It never changes, so any number of threads may run it at once.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "runtime/backend.h"

namespace spotweld::runtime {

class Executable {
 public:
  explicit Executable(Plan plan, GuardPages guard = GuardPages::None);

  const Plan& plan() const { return plan_; }
  const Binder& binder() const { return binder_; }
  const std::vector<step::Launch>& launches() const { return call_.launches; }
  // The input buffers that the prepare steps read.
  const std::vector<int>& prepare_inputs() const { return prepare_inputs_; }
  // Executables with the same recipe make the same Prepared from the same prepare_inputs, so they can share it.
  std::string prepare_recipe() const;

  // Does on a GPU what the first call would have to. An Unsupported error says why the plan cannot run there.
  void load_on_gpu(const GpuPlace& place) const { backend_->load(plan_, place); }

  // `addresses` has one entry for each buffer. The caller sets those of the inputs, and the rest is working space.
  // A kernel's fault is thrown as an Error; on a GPU, as a rule, by a later call.
  Prepared prepare(std::span<void*> addresses, Host& host) const;
  // `sizes` come from binder(), and are empty for a plan that has none. ReadSize steps change them, so a host that
  // keeps a reference can evaluate the shapes that it is asked for. If `nanoseconds` is not empty, it receives the time
  // of each of launches().
  void run(std::span<void*> addresses, Sizes& sizes, const Prepared& prepared, Host& host,
           std::span<int64_t> nanoseconds = {}) const;

 private:
  Plan plan_;
  Binder binder_;
  std::shared_ptr<const Backend> backend_;
  Schedule preparation_;
  Schedule call_;
  std::vector<int> prepare_inputs_;
  std::vector<Slot> prepared_slots_;
};

}  // namespace spotweld::runtime
