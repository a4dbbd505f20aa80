// The running state of reductions and scans along a row.
#pragma once

#include <vector>

#include "cpu/emitter.h"

namespace spotweld::cpu {

// One chain of a reduction, with a partial result in each lane.
class Accumulator {
 public:
  // `length` is how many times `add` will run.
  Accumulator(Emitter& emitter, Id reduce, int lanes, int64_t length);

  // Takes in the row's elements at `point`, in the lanes of `mask` or all.
  void add(Point& point, const Vec& mask);
  // A long sum of floats is kept short by moving it to a wider total. Call `flush` every kFlushInterval steps.
  static constexpr int64_t kFlushInterval = 32;
  bool needs_flush() const { return total_.has_value(); }
  void flush();

  // The instruction's results for each lane.
  std::vector<Vec> finish() const;
  // The instruction's results, as scalars, over all lanes of all the chains.
  static std::vector<Vec> finish_together(std::span<const Accumulator> chains);

 private:
  std::vector<Vec> state() const;
  std::vector<Vec> combine(const std::vector<Vec>& a, const std::vector<Vec>& b) const;
  std::vector<Vec> results(std::vector<Vec> state) const;
  Vec beats(const Vec& challenger, const Vec& holder) const;

  Emitter* emitter_;
  const loops::Instr* instr_;
  op::Reduction kind_;
  Variable value_;
  std::optional<Variable> total_;
  std::optional<Variable> position_;
  bool positions_ascend_ = false;
};

// A scan's carry. `lanes` lie along the row if `along_lanes`, and are separate rows if not.
class Scanner {
 public:
  Scanner(Emitter& emitter, Id scan, int lanes, bool along_lanes);
  // Supplies the scan's results at `point`, the next place in the row.
  void advance(Point& point);

 private:
  std::vector<Vec> combine(const std::vector<Vec>& earlier, const std::vector<Vec>& later) const;
  std::vector<Vec> prefixes(std::vector<Vec> values, const Point& point) const;

  Emitter* emitter_;
  Id id_;
  int lanes_;
  bool along_lanes_;
  std::vector<Variable> carry_;
};

}  // namespace spotweld::cpu
