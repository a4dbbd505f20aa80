// Reads index expressions back from their text.
#pragma once

#include <functional>

#include "index/expr.h"
#include "support/scanner.h"

namespace spotweld {

// Parses the expression that comes next. `variable` supplies each variable, with its
// range. Malformed text, and parentheses nested deeper than 64, are Value errors.
Expr parse_expr(Scanner& in, const std::function<Expr(VarKind, int)>& variable);

}  // namespace spotweld
