// A kernel with stages: for each outer tile, one thread runs them in turn.
#pragma once

#include "cpu/schedule.h"

namespace spotweld::cpu {

// Whether threads may share a tile's last stage, for which each must repeat the others.
bool is_divisible(double last_cycles, double all_cycles);

// `schedules` has one for each stage. Returns the number of tasks.
Expr emit_stages(Emitter& whole, std::span<const Schedule> schedules);

}  // namespace spotweld::cpu
