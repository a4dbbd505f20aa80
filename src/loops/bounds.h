// Bounds on a body's integer values. They remove index checks, and let back ends narrow index arithmetic.
#pragma once

#include "loops/body.h"

namespace spotweld::loops {

// `body` holds the instruction's inputs. For a float the result means nothing.
Range bounds_of(const Instr& instr, const Body& body);

}  // namespace spotweld::loops
