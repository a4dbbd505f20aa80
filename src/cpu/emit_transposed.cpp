// Pointwise kernels whose accesses are contiguous along two different variables. They run in square tiles: an access
// along the cross variable moves whole vectors too, and is turned in registers on its way to or from scratch memory.
#include <map>

#include "cpu/nest.h"
#include "cpu/schedule.h"
#include "cpu/vec.h"

namespace spotweld::cpu {
namespace {

class TileEmitter {
 public:
  TileEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter), function_(emitter.function()), kernel_(emitter.kernel()), schedule_(schedule) {
    for (const Id id : schedule.turned) {
      tiles_[id] = emitter.allocate_scratch(kernel_.body[id].dtype, int64_t{schedule.lanes} * schedule.lanes);
    }
    for (const Id id : outer_effects(kernel_)) {
      if (!tiles_.contains(id)) effects_.push_back(id);
    }
  }

  int64_t run() {
    std::vector<int> order;
    for (int var = 0; var < kernel_.rank(); ++var) {
      if (var != schedule_.lane_var && var != schedule_.cross_var) order.push_back(var);
    }
    order.insert(order.end(), {schedule_.cross_var, schedule_.lane_var});
    std::vector<Axis> axes;
    double steps = 1;
    for (const int var : order) {
      axes.push_back(uniform_axis(kernel_.extents[var].value(), axes.size() + 2 < order.size() ? 1 : schedule_.lanes));
      steps *= static_cast<double>(axes.back().steps());
    }
    return for_each_step_in_tasks(emitter_, axes, schedule_.cycles / steps, [&](const std::vector<Step>& at) {
      Coords corner(kernel_.rank());
      for (size_t k = 0; k < at.size(); ++k) corner[order[k]] = at[k].start;
      emit_tile(corner, static_cast<int>(at[at.size() - 2].width), static_cast<int>(at.back().width));
    });
  }

 private:
  bool is_store(Id id) const { return kernel_.body[id].is<loops::ins::Store>(); }
  Pointer line(Id id, const Expr& number) const { return tiles_.at(id) + emitter_.scalar(number * schedule_.lanes); }

  // The vector along `along` that is `offset` steps of `other` from the corner.
  Point point(Coords corner, int along, int active, int other, const Expr& offset) const {
    corner[along] = corner[along] + lane(active);
    corner[other] = corner[other] + offset;
    return emitter_.point(std::move(corner), schedule_.lanes, active);
  }

  // Transposes `count` vectors, padded to a square.
  std::vector<Vec> turn(int count, const std::function<Vec(int)>& vector) const {
    std::vector<Vec> vectors;
    vectors.reserve(schedule_.lanes);
    for (int k = 0; k < schedule_.lanes; ++k) {
      vectors.push_back(k < count ? broadcast(vector(k), schedule_.lanes) : vectors.back());
    }
    return transpose(vectors);
  }

  void emit_tile(const Coords& corner, int height, int width) {
    const auto column = [&](int k) { return point(corner, schedule_.cross_var, height, schedule_.lane_var, k); };
    for (const Id id : schedule_.turned) {
      if (is_store(id)) continue;
      const std::vector<Vec> lines = turn(width, [&](int k) {
        Point at = column(k);
        return emitter_.value(at, id);
      });
      for (int k = 0; k < height; ++k) function_.store(line(id, k), lines[k]);
    }
    emitter_.loop(height, [&](const Expr& number) {
      Point at = point(corner, schedule_.lane_var, width, schedule_.cross_var, number);
      for (const Id id : schedule_.turned) {
        if (!is_store(id)) at.values[id] = function_.load(line(id, number), schedule_.lanes);
      }
      for (const Id id : schedule_.turned) {
        if (!is_store(id)) continue;
        function_.store(line(id, number), broadcast(emitter_.value(at, kernel_.body[id].operands[0]), schedule_.lanes));
      }
      emitter_.run(at, effects_);
    });
    for (const Id id : schedule_.turned) {
      if (!is_store(id)) continue;
      const std::vector<Vec> columns =
          turn(height, [&](int k) { return function_.load(line(id, k), schedule_.lanes); });
      for (int k = 0; k < width; ++k) {
        Point at = column(k);
        at.values[kernel_.body[id].operands[0]] = columns[k];
        emitter_.value(at, id);
      }
    }
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const Schedule& schedule_;
  std::map<Id, Pointer> tiles_;
  std::vector<Id> effects_;  // All but the turned stores.
};

}  // namespace

int64_t emit_transposed(Emitter& emitter, const Schedule& schedule) { return TileEmitter(emitter, schedule).run(); }

}  // namespace spotweld::cpu
