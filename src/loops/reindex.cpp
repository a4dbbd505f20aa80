#include "loops/reindex.h"

#include <algorithm>
#include <numeric>

#include "loops/analysis.h"
#include "loops/body_builder.h"

namespace spotweld::loops {
namespace {

struct Split {
  int var;
  int64_t inner;
};

bool may_split(const Kernel& kernel, int var) {
  return var < kernel.parallel ? !kernel.tile : !has_ordered_row(kernel);
}

std::optional<Split> find_split(const Kernel& kernel, const Expr& index) {
  for (const Term& term : index.terms()) {
    const Expr& factor = term.factor;
    if ((factor.kind() == ExprKind::FloorDiv || factor.kind() == ExprKind::Mod) && factor.operands()[1].is_constant()) {
      const int64_t divisor = factor.operands()[1].value();
      for (const Term& part : factor.operands()[0].terms()) {
        if (part.factor.kind() != ExprKind::Var || part.factor.var().kind != VarKind::Loop) continue;
        const int var = part.factor.var().id;
        const Expr& extent = kernel.extents[var];
        const int64_t inner = divisor / std::gcd(divisor, part.coefficient);
        if (may_split(kernel, var) && inner > 1 && extent.is_constant() && extent.value() > inner &&
            extent.value() % inner == 0) {
          return Split{var, inner};
        }
      }
    }
    for (const Expr& operand : factor.operands()) {
      if (const auto split = find_split(kernel, operand)) return split;
    }
  }
  return std::nullopt;
}

bool contiguous(const Kernel& kernel, int outer) {
  return std::ranges::all_of(kernel.body, [&](const Instr& instr) {
    const auto wide = coefficient(instr.index, VarKind::Loop, outer);
    const auto narrow = coefficient(instr.index, VarKind::Loop, outer + 1);
    return wide && narrow && kernel.extents[outer + 1] * *narrow == *wide;
  });
}

}  // namespace

Kernel reindex(const Kernel& kernel, Shape extents, int parallel, std::span<const Expr> vars) {
  BodyBuilder builder;
  builder.splice(kernel.body, vars);
  return {std::move(extents), parallel,        without_dead_code(builder.body()), kernel.tile, kernel.scatters,
          kernel.prepare,     kernel.locations};
}

std::vector<int> memory_order(const Kernel& kernel) {
  const std::vector<Access> all = accesses(kernel);
  // Positive if `a` belongs outside `b`, and zero if no access moves along both.
  const auto vote = [&](int a, int b) {
    int64_t balance = 0;
    for (const Access& access : all) {
      if (access.strides[a] == 0 || access.strides[b] == 0 || access.strides[a] == access.strides[b]) continue;
      const int64_t weight = access.bytes + (access.writes ? access.bytes / 2 : 0);  // A store also reads its line.
      balance += access.strides[a] > access.strides[b] ? weight : -weight;
    }
    return balance;
  };
  // Votes are no strict order, so this is an insertion sort that passes over variables with no opinion.
  std::vector<int> order;
  for (int var = 0; var < kernel.rank(); ++var) {
    size_t place = order.size();
    for (size_t k = order.size(); k-- > 0;) {
      const int64_t balance = vote(var, order[k]);
      if (balance < 0) break;
      if (balance > 0) place = k;
    }
    order.insert(order.begin() + static_cast<ptrdiff_t>(place), var);
  }
  return order;
}

Kernel reorder_loops(const Kernel& kernel, const std::vector<int>& order) {
  if (std::ranges::is_sorted(order)) return kernel;
  Shape extents;
  Coords vars(order.size());
  for (const int var : order) {
    const int position = static_cast<int>(extents.size());
    ensure((var < kernel.parallel) == (position < kernel.parallel), "reordering keeps each variable's role");
    vars[var] = Expr::counter(VarKind::Loop, position, kernel.extents[var]);
    extents.push_back(kernel.extents[var]);
  }
  return reindex(kernel, std::move(extents), kernel.parallel, vars);
}

Kernel split_loops(Kernel kernel) {
  while (true) {
    std::optional<Split> split;
    for (size_t id = 0; id < kernel.body.size() && !split; ++id) split = find_split(kernel, kernel.body[id].index);
    if (!split) return kernel;
    const auto [var, inner] = *split;
    Shape extents = kernel.extents;
    extents[var] = floor_div(extents[var], inner);
    extents.insert(extents.begin() + var + 1, inner);
    Coords vars = counters(VarKind::Loop, extents);
    vars[var] = vars[var] * inner + vars[var + 1];
    vars.erase(vars.begin() + var + 1);
    kernel = reindex(kernel, std::move(extents), kernel.parallel + (var < kernel.parallel ? 1 : 0), vars);
  }
}

Kernel merge_loops(Kernel kernel) {
  for (int outer = kernel.rank() - 2; outer >= (kernel.tile ? kernel.parallel : 0); --outer) {
    if (outer + 1 == kernel.parallel || !contiguous(kernel, outer)) continue;
    Shape extents = kernel.extents;
    extents[outer + 1] = extents[outer] * extents[outer + 1];
    extents.erase(extents.begin() + outer);
    // Every index is linear in the pair, so the inner variable can take on the whole range.
    Coords vars = counters(VarKind::Loop, extents);
    vars.insert(vars.begin() + outer, 0);
    kernel = reindex(kernel, std::move(extents), kernel.parallel - (outer < kernel.parallel ? 1 : 0), vars);
  }
  return kernel;
}

Kernel normalize_loops(Kernel kernel) {
  if (contains<ins::Attend>(kernel)) return kernel;
  if (kernel.tile) return merge_loops(std::move(kernel));
  kernel = split_loops(std::move(kernel));
  const std::vector<int> by_memory = memory_order(kernel);
  std::vector<int> order;
  std::ranges::copy_if(by_memory, std::back_inserter(order), [&](int var) { return var < kernel.parallel; });
  std::ranges::copy_if(by_memory, std::back_inserter(order), [&](int var) { return var >= kernel.parallel; });
  if (has_ordered_row(kernel)) std::sort(order.begin() + kernel.parallel, order.end());
  return merge_loops(reorder_loops(kernel, order));
}

}  // namespace spotweld::loops
