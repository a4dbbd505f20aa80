#include "cpu/cuts.h"

#include <set>

#include "loops/analysis.h"
#include "loops/reindex.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kMaxCopies = 5;  // Enough for two borders, each of which may lie within a vector.
constexpr int64_t kMaxCutBodyCost = 200;
constexpr int kMaxBendDepth = 3;  // A reflection bends twice.

// The first value of `var` for which `condition >= 0` differs from that for the one before, if nothing else decides.
std::optional<int64_t> change_of(const Expr& condition, int var) {
  const int64_t slope = coefficient(condition, VarKind::Loop, var).value_or(0);
  if (condition.vars().size() != 1 || slope == 0) return std::nullopt;
  return (slope > 0 ? ceil_div(-condition.offset(), slope) : floor_div(condition.offset(), -slope) + 1).value();
}

// Where a minimum or maximum in `index` turns from one linear operand to the other.
std::optional<int64_t> first_bend(const Expr& index, int var) {
  for (const Term& term : index.terms()) {
    const Expr& factor = term.factor;
    if (factor.kind() != ExprKind::Min && factor.kind() != ExprKind::Max) continue;
    std::optional<int64_t> bend = change_of(factor.operands()[0] - factor.operands()[1], var);
    for (const Expr& operand : factor.operands()) bend = bend ? bend : first_bend(operand, var);
    if (bend) return bend;
  }
  return std::nullopt;
}

// The values [start, end) of one variable, as a kernel's variables.
Coords piece_of(const loops::Kernel& kernel, int var, int64_t start, int64_t end) {
  Coords vars = counters(VarKind::Loop, kernel.extents);
  vars[var] = Expr::counter(VarKind::Loop, var, end - start) + start;
  return vars;
}

void add_bends(const loops::Kernel& kernel, const Expr& index, int var, int64_t start, int64_t end, int depth,
               std::set<int64_t>& changes) {
  const std::optional<int64_t> bend =
      first_bend(depth == 0 ? index : substitute(index, VarKind::Loop, piece_of(kernel, var, start, end)), var);
  if (!bend || *bend <= 0 || *bend >= end - start || depth == kMaxBendDepth) return;
  changes.insert(start + *bend);
  add_bends(kernel, index, var, start, start + *bend, depth + 1, changes);
  add_bends(kernel, index, var, start + *bend, end, depth + 1, changes);
}

// Each piece of a concatenation keeps only its own part's code.
int64_t copies_in(const loops::Kernel& kernel, int var, const std::set<int64_t>& ends) {
  int64_t cost = 0;
  for (int64_t start = 0; const int64_t end : ends) {
    Shape extents = kernel.extents;
    extents[var] = end - start;
    cost += cost_of(reindex(kernel, std::move(extents), kernel.parallel, piece_of(kernel, var, start, end)).body);
    start = end;
  }
  return ceil_div(cost, cost_of(kernel.body)).value();
}

}  // namespace

Cuts find_cuts(const loops::Kernel& kernel, int var, int lanes) {
  const int64_t extent = kernel.extents[var].value();
  if (cost_of(kernel.body) > kMaxCutBodyCost) return {{extent}};
  std::set<int64_t> changes;
  for (const loops::Instr& instr : kernel.body) {
    if (instr.buffer >= 0 && lanes > 1) add_bends(kernel, instr.index, var, 0, extent, 0, changes);
    if (!instr.is<loops::ins::Holds>()) continue;
    if (const std::optional<int64_t> change = change_of(instr.index, var)) changes.insert(*change);
  }
  std::set<int64_t> ends;
  for (const int64_t change : changes)
    ends.insert({floor_div(change, lanes).value() * lanes, ceil_div(change, lanes).value() * lanes});
  std::erase_if(ends, [&](int64_t end) { return end <= 0 || end >= extent; });
  ends.insert(extent);
  const int64_t copies = std::ssize(ends) <= kMaxCopies ? std::ssize(ends) : copies_in(kernel, var, ends);
  return copies <= kMaxCopies ? Cuts{{ends.begin(), ends.end()}, copies} : Cuts{{extent}};
}

}  // namespace spotweld::cpu
