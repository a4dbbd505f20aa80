// Pointwise kernels whose accesses are contiguous along two different variables. They run in bands, one vector high:
// an access along the cross variable moves whole vectors too, and is turned in registers, a square at a time, on its
// way to or from scratch memory.
#include <algorithm>
#include <map>
#include <set>

#include "cpu/nest.h"
#include "cpu/schedule.h"
#include "cpu/tile.h"
#include "cpu/vec.h"
#include "loops/analysis.h"

namespace spotweld::cpu {
namespace {

// A band's share of L2. Long lines measured faster than a band that stays in L1.
constexpr int64_t kBandsInL2 = 16;
// The same if its lines share few sets of the cache. Such bands run down, so that a prefetched line is used soon.
constexpr int64_t kCrowdedBandsInL2 = 64;
constexpr int64_t kLinesAhead = 2;  // Each line starts another stream, which the hardware is slow to pick up.

class TileEmitter {
 public:
  TileEmitter(Emitter& emitter, const Schedule& schedule)
      : emitter_(emitter), function_(emitter.function()), kernel_(emitter.kernel()), schedule_(schedule) {
    const int64_t vectors = ceil_div(ample_extent(kernel_.extents[schedule.lane_var]), schedule.lanes).value();
    int64_t square_bytes = 0;
    for (const Id id : schedule.turned)
      square_bytes += byte_size(kernel_.body[id].dtype) * schedule.lanes * schedule.lanes;
    crowds_sets_ = std::ranges::any_of(accesses(kernel_), [&](const loops::Access& access) {
      const int64_t stride = access.strides[schedule.lane_var] * byte_size(kernel_.body[access.id].dtype);
      return std::ranges::count(schedule.turned, access.id) != 0 && stride % (kCacheWayBytes / 2) == 0 &&
             access.bytes > function_.target().l2_bytes;
    });
    const int64_t band_bytes = function_.target().l2_bytes / (crowds_sets_ ? kCrowdedBandsInL2 : kBandsInL2);
    const int64_t widest = std::max<int64_t>(band_bytes / square_bytes, 1);
    band_ = ceil_div(vectors, ceil_div(vectors, widest)).value() * schedule.lanes;
    for (const Id id : schedule.turned) {
      tiles_[id] = emitter.allocate_scratch(kernel_.body[id].dtype, schedule.lanes * line_stride());
    }
    for (const Id id : outer_effects(kernel_)) {
      if (!tiles_.contains(id)) effects_.push_back(id);
    }
    for (const loops::Access& access : accesses(kernel_)) {
      const bool is_part = loops::uses_outer_tile(access.index);  // Of a larger buffer.
      if ((access.bytes <= function_.target().l2_bytes && !is_part) || access.index.uses(VarKind::Value)) continue;
      if (access.strides[schedule.lane_var] == 1 && access.strides[schedule.cross_var] > 1)
        streams_.push_back(access.id);
      if (tiles_.contains(access.id)) turned_streams_.insert(access.id);
    }
  }

  Expr run() {
    std::vector<int> order;
    for (int var = 0; var < kernel_.rank(); ++var) {
      if (var != schedule_.lane_var && var != schedule_.cross_var) order.push_back(var);
    }
    const size_t down = order.size() + (crowds_sets_ ? 1 : 0);
    const size_t across = order.size() + (crowds_sets_ ? 0 : 1);
    order.resize(kernel_.rank());
    order[down] = schedule_.cross_var;
    order[across] = schedule_.lane_var;
    std::vector<Axis> axes;
    double steps = 1;
    for (const int var : order) {
      const int64_t step = var == schedule_.lane_var ? band_ : (var == schedule_.cross_var ? schedule_.lanes : 1);
      const Expr& extent = kernel_.extents[var];
      axes.push_back(var == schedule_.lane_var ? ragged_axis(extent, step)
                                               : uniform_axis(extent, step, static_cast<int>(step)));
      steps *= static_cast<double>(likely_extent(axes.back().steps()));
    }
    return for_each_step_in_tasks(emitter_, axes, schedule_.cycles / steps, [&](const std::vector<Step>& at) {
      Coords corner(kernel_.rank());
      for (size_t k = 0; k < at.size(); ++k) corner[order[k]] = at[k].start;
      emit_band(corner, at[down], uniform_axis(named_count(at[across]), schedule_.lanes, schedule_.lanes));
    });
  }

 private:
  Expr named_count(const Step& step) { return emitter_.name(max(step.count(), 1)); }
  bool is_store(Id id) const { return kernel_.body[id].is<loops::ins::Store>(); }
  // Padded, so that lines fall in different cache sets.
  int64_t line_stride() const { return band_ + schedule_.lanes; }
  Pointer slot(Id id, const Expr& line, const Step& square) const {
    return tiles_.at(id) + emitter_.scalar(line * line_stride() + square.start);
  }

  // A vector along `along`, `down` and `across` from the corner.
  Point point(Coords corner, const Expr& down, const Expr& across, int along, const Step& vector) const {
    const auto active = static_cast<int>(vector.width);
    corner[schedule_.cross_var] = corner[schedule_.cross_var] + down;
    corner[schedule_.lane_var] = corner[schedule_.lane_var] + across;
    corner[along] = corner[along] + lane(active);
    return emitter_.point(std::move(corner), schedule_.lanes, active, vector.missing);
  }

  // Transposes `count` vectors, padded to a square.
  std::vector<Vec> turn(int64_t count, const std::function<Vec(int)>& vector) const {
    std::vector<Vec> vectors;
    vectors.reserve(schedule_.lanes);
    for (int k = 0; k < schedule_.lanes; ++k) {
      vectors.push_back(k < count ? broadcast(vector(k), schedule_.lanes) : vectors.back());
    }
    return transpose(vectors);
  }

  void emit_band(const Coords& corner, const Step& height, const Axis& squares) {
    const auto for_each_square = [&](const std::function<void(const Step&)>& body) {
      for_each_step(emitter_, squares, 0, squares.steps(), body);
    };
    // Columns past the end repeat the last one.
    const auto column = [&](const Step& square, int k) {
      return point(corner, 0, square.start + min(k, square.count() - 1), schedule_.cross_var, height);
    };
    for (const Id id : schedule_.turned) {
      if (is_store(id)) continue;
      for_each_square([&](const Step& square) {
        const std::vector<Vec> lines = turn(square.width, [&](int k) {
          Point at = column(square, k);
          if (turned_streams_.contains(id))
            emitter_.prefetch(at, id, 2,
                              (loops::uses_outer_tile(kernel_.body[id].index) ? kLinesAhead : 1) * kBufferAlignment /
                                  byte_size(kernel_.body[id].dtype));
          return emitter_.value(at, id);
        });
        for (int k = 0; k < height.width; ++k) function_.store(slot(id, k, square), lines[k]);
      });
    }
    emitter_.loop(named_count(height), [&](const Expr& line) {
      for_each_square([&](const Step& square) {
        Point ahead = point(corner, line + kLinesAhead, square.start, schedule_.lane_var, square);
        for (const Id id : streams_) emitter_.prefetch(ahead, id, 1);
        emit_vector(point(corner, line, square.start, schedule_.lane_var, square), line, square);
      });
    });
    for (const Id id : schedule_.turned) {
      if (!is_store(id)) continue;
      for_each_square([&](const Step& square) {
        const std::vector<Vec> columns =
            turn(height.width, [&](int k) { return function_.load(slot(id, k, square), schedule_.lanes); });
        // The true last column goes after its repeats.
        for (int n = 0; n < square.width; ++n) {
          const int k = square.missing == 0 ? n : static_cast<int>(square.width) - 1 - n;
          Point at = column(square, k);
          at.values[kernel_.body[id].operands[0]] = columns[k];
          emitter_.value(at, id);
        }
      });
    }
  }

  void emit_vector(Point at, const Expr& line, const Step& square) {
    for (const Id id : schedule_.turned) {
      if (!is_store(id)) at.values[id] = function_.load(slot(id, line, square), schedule_.lanes);
    }
    for (const Id id : schedule_.turned) {
      if (!is_store(id)) continue;
      function_.store(slot(id, line, square),
                      broadcast(emitter_.value(at, kernel_.body[id].operands[0]), schedule_.lanes));
    }
    emitter_.run(at, effects_);
  }

  Emitter& emitter_;
  Function& function_;
  const loops::Kernel& kernel_;
  const Schedule& schedule_;
  bool crowds_sets_ = false;
  int64_t band_ = 0;  // Its width, in elements.
  std::map<Id, Pointer> tiles_;
  std::vector<Id> effects_;      // All but the turned stores.
  std::vector<Id> streams_;      // The large accesses that are not turned.
  std::set<Id> turned_streams_;  // And those that are, whose loads fetch the line that the band below will read.
};

}  // namespace

Expr emit_transposed(Emitter& emitter, const Schedule& schedule) { return TileEmitter(emitter, schedule).run(); }

}  // namespace spotweld::cpu
