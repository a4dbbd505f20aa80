// Emits a kernel's instructions at a point of its domain, as scalars or vectors. Schedules supply the points.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>
#include <vector>

#include "cpu/function.h"
#include "loops/program.h"

namespace spotweld::cpu {

using loops::Id;

// One iteration of a kernel or, where a variable uses the lane, as many as there are active lanes.
struct Point {
  Coords vars;  // Each Loop variable, in Step variables.
  int lanes = 1;
  int active = 1;
  std::vector<Vec> values = {};   // Those emitted so far. One that is the same in every lane is a scalar.
  std::map<Id, bool> known = {};  // Conditions that the variables' ranges settle.
  Expr missing = 0;  // How many of the last active lanes turn out, at run time, to lie past the end. Never all.
};

// The Step variable that counts the active lanes of a vector.
inline Expr lane(int active) { return Expr::counter(VarKind::Step, 0, active); }

class Emitter {
 public:
  Emitter(Function& function, const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers);
  // Some of a stage's tasks: [first, end) of `count` equal parts. The first two are in the variables of the whole.
  struct Part {
    Expr first = 0;
    Expr end = 1;
    int64_t count = 1;
  };
  // For a stage of the kernel of `whole`, in one outer tile. Its scratch memory follows that of the whole.
  Emitter(Emitter& whole, const loops::Kernel& stage, const Expr& tile, const Part& part);

  Function& function() const { return function_; }
  const loops::Kernel& kernel() const { return kernel_; }

  // Runs `body` for each value in [begin, end), which is never empty and lies in `range`.
  void loop(const Expr& begin, const Expr& end, Range range, const std::function<void(const Expr&)>& body);
  void loop(const Expr& count, const std::function<void(const Expr&)>& body);  // It may be zero.
  // The kernel's own loop, over the tasks that it is given.
  void for_each_task(const Expr& tasks, const std::function<void(const Expr&)>& body);
  // Likewise for a grid of grains with `grain` tasks each. It returns the number of tasks. `body` takes the tasks
  // [first, end) of one grain together, so that they can share work.
  using GrainBody = std::function<void(const Coords& at, const Expr& first, const Expr& end)>;
  Expr for_each_grain(const Shape& grid, const Expr& grain, const GrainBody& body);
  // For grains whose tasks share only what `body` puts in scratch memory inside `unless_kept`. That lasts from one of a
  // thread's calls to the next, so threads can steal single tasks.
  Expr for_each_keeping_grain(const Shape& grid, const Expr& grain, const GrainBody& body);
  void unless_kept(const std::function<void()>& fill);  // In other grains, it always fills.
  const Expr& grain() const { return grain_; }
  const Expr& first_task() const { return first_task_; }  // Within those two loops.
  void when_positive(const Expr& condition, const std::function<void()>& body);
  // A variable for the value of `e`, so that it is computed once and indices stay linear in it.
  Expr name(const Expr& e);
  Expr name(const Vec& value, Range range);  // For a scalar I64 that the kernel works out from data.
  Vec scalar(const Expr& e);                 // Of sizes, and of Step variables other than the lane.

  Pointer allocate_scratch(DType dtype, const Expr& elements);
  const Expr& scratch_bytes() const { return scratch_bytes_; }
  void keep_in_scratch(int buffer);  // One that passes between stages.

  Point point(Coords vars, int lanes = 1, int active = 1, const Expr& missing = 0) const;
  Vec active_lanes(const Point& point);  // Empty if all are.
  // Emits the instruction and what it needs, unless the point has it. The caller supplies Reduce, Scan and Sort.
  Vec value(Point& point, Id id);
  // Emits all of `ids`, with the stores last, so that none overtakes a load.
  void run(Point& point, std::span<const Id> ids);
  void supply(Point& point, Id id, std::span<const Vec> results) const;
  Vec index(Point& point, const Expr& index, DType dtype);
  // Where an access begins at `point`, or `ahead` elements on.
  Pointer pointer_to(Point& point, Id access, const Expr& ahead = 0);
  // Asks the cache for what an access will touch at `point`, or `ahead` elements on. Unless the address depends on
  // data, the point may lie outside the domain.
  void prefetch(Point& point, Id access, int cache_level, const Expr& ahead = 0);
  // A run of a buffer that is read after this kernel, which `prefetch_streams` brings into the cache.
  void add_stream(int buffer, const Expr& start, int64_t bytes);
  // Fetches the next `share` of each.
  void prefetch_streams(double share);

 private:
  struct Stream {
    Pointer buffer;
    Variable position;  // In bytes.
    int64_t bytes = 0;
  };

  struct Kept {
    Pointer held;  // The number of the grain that the scratch memory is filled for, or -1.
    Expr wanted;
  };

  // base + offsets, where the offsets change from lane to lane.
  struct Address {
    Pointer buffer;
    Expr base;
    Expr offsets;
  };

  Emitter(Function& function, const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers,
          std::map<int, Pointer> pointers);

  void emit(Point& point, Id id);
  void apply(Point& point, Id id, Arith arith);
  Vec mask_of(const Point& point, const loops::Instr& instr, int lanes);
  Vec indirect(Point& point, const loops::Instr& instr);
  Vec search(Point& point, const loops::Instr& instr);
  void report(const Point& point, const loops::Instr& instr, const Vec& failed);

  Expr in_steps(const Point& point, const Expr& index) const;
  bool varies(const Point& point, const Expr& e) const;
  Vec compute(const Point& point, const Expr& e, DType dtype);
  Vec size(const Expr& e);
  Vec expand(const Point& point, const Expr& e, DType dtype);
  Vec divide(const Point& point, const Expr& e);

  Address address(const Point& point, const loops::Instr& instr) const;
  Pointer pointer(const Point& point, const Pointer& buffer, const Expr& offset);
  Vec load(const Point& point, const loops::Instr& instr);
  std::optional<Vec> load_nearby(const Point& point, const loops::Instr& instr, const Address& from);
  Vec gather(const Point& point, const loops::Instr& instr, const Address& from, const Vec& offsets);
  void store(const Point& point, const loops::Instr& instr);
  bool store_interleaved(const Point& point, const loops::Instr& first, const loops::Instr& second);

  Function& function_;
  const loops::Kernel& kernel_;
  const std::vector<loops::Buffer>& buffers_;
  std::map<int, Pointer> pointers_;
  std::vector<Fault> faults_;
  std::multimap<Id, Id> extra_results_;
  std::vector<bool> short_nans_;
  std::map<Id, Id> paired_stores_;
  std::vector<Vec> steps_;               // The value of each Step variable.
  std::unordered_map<Expr, Vec> sizes_;  // Expressions of sizes alone, each computed once.
  Expr scratch_bytes_ = 0;
  Expr grain_ = 1;
  Expr first_task_ = 0;
  std::optional<Kept> kept_;
  std::optional<Part> part_;  // Of a stage.
  std::vector<Stream> streams_;
};

// The narrower of I32 and I64 that holds every value of `e`.
DType index_type(const Expr& e);

}  // namespace spotweld::cpu
