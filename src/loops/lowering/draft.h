// A kernel under construction: its loops, and the body that the inliner writes.
#pragma once

#include <set>

#include "loops/inliner.h"

namespace spotweld::loops {

class Draft : public Inliner {
 public:
  using Inliner::Inliner;

  // Each adds a variable for every dimension longer than 1, and returns coordinates over `shape`.
  Coords parallel_loops(const Shape& shape);
  Coords row_loops(const Shape& shape);                         // After the parallel ones.
  Coords loops(const Shape& shape, std::span<const int> axes);  // The row runs along `axes`.

  // The dimensions behind `coords`, outermost first, in the order in which the loads so far run through memory. Loads
  // of a contraction's result overrule the rest, since only a kernel that follows them can be its epilogue.
  std::vector<int> dimension_order(const Coords& coords, const std::set<int>& tiled);

  Kernel kernel;
};

}  // namespace spotweld::loops
