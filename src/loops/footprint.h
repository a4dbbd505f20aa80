// The addresses that an access touches in a part of its kernel's domain, by interval arithmetic.
#pragma once

#include <optional>
#include <vector>

#include "loops/body.h"

namespace spotweld::loops {

using Box = std::vector<Range>;  // For each Loop variable.
Box whole_domain(const Kernel& kernel);

// For kernels whose sizes are fixed.
class Footprint {
 public:
  Footprint(const Body& body, Id mask, Expr index);

  // Bounds on the index wherever in the box the mask may hold. Nothing, if it cannot.
  std::optional<Range> over(Box box) const;

 private:
  struct Limit {
    int var = 0;
    Range range;
  };

  void add_limits(const Body& body, Id mask);

  Expr index_;
  std::vector<Limit> limits_;  // Those of the mask's conditions that have one variable.
};

}  // namespace spotweld::loops
