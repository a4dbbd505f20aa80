// Sliding windows, whose neighbouring results share most of their loads if they are computed together.
#pragma once

#include <optional>

#include "cpu/schedule.h"

namespace spotweld::cpu {

struct Sliding {
  int var = 0;       // The parallel variable along which the window slides.
  int steps = 1;     // How many of its values to take together.
  int tap_var = -1;  // If the window is the kernel's row: its variable that runs the same way,
  int taps = 1;      // and how many of that one's values to unroll.
};

// Of a kernel with a row that is vectorised across rows. A window that stands still counts too: neighbours then share
// all of one operand.
std::optional<Sliding> find_sliding_row(const loops::Kernel& kernel, const Schedule& schedule, const Target& target);
// Of a kernel whose window is written out in its body, if that slides along `var`.
std::optional<Sliding> find_sliding_body(const loops::Kernel& kernel, int var);

}  // namespace spotweld::cpu
