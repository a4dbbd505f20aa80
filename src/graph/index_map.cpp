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
  if (element_count(domain).range().lo <= 0) return;
  const auto refuse = [&](const Expr& index) {
    fail(ErrorKind::Internal, "broken invariant: the index {} reaches {} in a dimension of size {}", to_string(e),
         to_string(index), to_string(extent));
  };
  // Sizes may obey conditions that their ranges do not show, so only an index that is wrong for all of them is.
  if (depends_on_sizes(e) || !extent.is_constant()) {
    const auto is_linear = [](const Term& term) { return term.factor.kind() == ExprKind::Var; };
    if (std::ranges::all_of(e.terms(), is_linear) && always_at_most(extent, greatest(e))) refuse(greatest(e));
    return;
  }
  for (const bool largest : {false, true}) {
    const int64_t index = at_corner(e, domain, largest);
    if (index < 0 || index >= extent.value()) refuse(index);
  }
}

}  // namespace spotweld
