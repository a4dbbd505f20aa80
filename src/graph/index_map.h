// Checks on expressions of an op's coordinates. They raise no false alarm: each Internal error has a witness.
#pragma once

#include "index/shape.h"

namespace spotweld {

// `e` may use only sizes and the variables in dims_of(domain).
void check_variables(const Expr& e, const Shape& domain);
// Besides, it must stay in [0, extent). This finds every violation by an affine map over constant sizes, and for
// other maps those at the corners that it tries.
void check_index(const Expr& e, const Shape& domain, const Expr& extent);

}  // namespace spotweld
