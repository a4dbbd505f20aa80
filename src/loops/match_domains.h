// Lines up the domains of two kernels, so that their accesses to shared buffers fall in the same iteration.
#pragma once

#include <optional>

#include "loops/body.h"

namespace spotweld::loops {

struct SharedDomain {
  Shape extents;
  int parallel = 0;
  Coords first;  // Each kernel's variables, in terms of the shared ones.
  Coords second;
};

// Any result visits each kernel's domain once and keeps its reductions' rows whole. That the accesses do coincide is
// for the caller to check. If `first` is a contraction, its domain is the shared one.
std::optional<SharedDomain> match_domains(const Kernel& first, const Kernel& second);

}  // namespace spotweld::loops
