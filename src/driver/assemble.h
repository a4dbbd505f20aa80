// Puts a program's kernels, their code and the memory plan together as a plan.
#pragma once

#include "cpu/backend.h"

namespace spotweld {

Plan assemble(const loops::Program& program, cpu::Code code);

}  // namespace spotweld
