#include "graph/index_map.h"

#include <algorithm>

#include "support/error.h"

namespace spotweld {
namespace {

// The value of `e` at the corner of the domain where, if it is affine, it is largest or smallest.
int64_t at_corner(const Expr& e, const Shape& domain, bool largest) {
  return evaluate(e, [&](const Var& var) -> int64_t {
    const bool rises = coefficient(e, VarKind::Dim, var.id).value_or(1) > 0;
    return rises == largest ? domain[var.id].value() - 1 : 0;
  });
}

}  // namespace

void check_variables(const Expr& e, const Shape& domain) {
  for (const Var& var : e.vars()) {
    if (var.kind == VarKind::Size) continue;
    ensure(var.kind == VarKind::Dim && static_cast<size_t>(var.id) < domain.size(),
           "an expression uses a variable that is neither a size nor one of its coordinates");
    ensure(Expr(var) == Expr::counter(VarKind::Dim, var.id, domain[var.id]),
           "a coordinate's range is not that of its dimension");
  }
}

void check_index(const Expr& e, const Shape& domain, const Expr& extent) {
  check_variables(e, domain);
  if (e.range().within(0, extent.range().lo - 1)) return;
  // Sizes may obey conditions that their ranges do not show, so no corner proves such an index wrong.
  if (depends_on_sizes(e) || !extent.is_constant() || element_count(domain).range().lo <= 0) return;
  for (const bool largest : {false, true}) {
    const int64_t index = at_corner(e, domain, largest);
    if (index < 0 || index >= extent.value()) {
      fail(ErrorKind::Internal, "broken invariant: the index {} reaches {} in a dimension of size {}", to_string(e),
           index, to_string(extent));
    }
  }
}

}  // namespace spotweld
