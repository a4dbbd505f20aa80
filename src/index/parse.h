// Reads index expressions back from their text.
#pragma once

#include <functional>
#include <string_view>

#include "index/expr.h"

namespace spotweld {

// Parses the expression at the front of `text` and moves `text` past it. `variable` supplies each variable, with its
// range. Malformed text, and parentheses nested deeper than 64, are Value errors.
Expr parse_expr(std::string_view& text, const std::function<Expr(VarKind, int)>& variable);

}  // namespace spotweld
