#include "loops/reindex.h"

#include <algorithm>
#include <numeric>

#include "loops/analysis.h"
#include "loops/body_builder.h"

namespace spotweld::loops {
namespace {

struct Split {
  int var;
  Expr inner;
};

bool may_split(const Kernel& kernel, int var) {
  return var < kernel.parallel ? !kernel.tile : !has_ordered_row(kernel);
}

// How many values of a variable fill one step of (coefficient*variable + ...)//divisor.
std::optional<Expr> period(const Expr& dividend, int var, const Expr& divisor) {
  for (const Term& term : dividend.terms()) {
    if (divisor.is_constant() && term.factor.kind() == ExprKind::Var && term.factor.uses(VarKind::Loop, var)) {
      return divisor.value() / std::gcd(divisor.value(), term.coefficient);
    }
  }
  const std::optional<Expr> step = slope(dividend, VarKind::Loop, var);
  return step && step->range().lo >= 0 && divisor.is_size() ? exact_quotient(divisor, *step) : std::nullopt;
}

std::optional<Split> find_split(const Kernel& kernel, const Expr& index) {
  for (const Term& term : index.terms()) {
    const Expr& factor = term.factor;
    const bool divides = factor.kind() == ExprKind::FloorDiv || factor.kind() == ExprKind::Mod;
    for (const Var& var : divides ? factor.vars() : std::vector<Var>{}) {
      if (var.kind != VarKind::Loop || !may_split(kernel, var.id)) continue;
      const std::optional<Expr> inner = period(factor.operands()[0], var.id, factor.operands()[1]);
      if (!inner || *inner == 1) continue;
      const std::optional<Expr> outer = exact_quotient(kernel.extents[var.id], *inner);
      if (outer && *outer != 1 && outer->range().lo >= 0) return Split{var.id, *inner};
    }
    for (const Expr& operand : factor.operands()) {
      if (const auto split = find_split(kernel, operand)) return split;
    }
  }
  return std::nullopt;
}

// Whether every index depends on two neighbouring variables only through their position in row-major order.
bool contiguous(const Kernel& kernel, int outer) {
  const Expr& extent = kernel.extents[outer + 1];
  Coords joined = counters(VarKind::Loop, kernel.extents);
  joined[outer + 1] = joined[outer] * extent + joined[outer + 1];
  Coords alone = joined;
  alone[outer] = 0;
  alone[outer + 1] = Expr::counter(VarKind::Step, 0, kernel.extents[outer] * extent);
  return std::ranges::all_of(kernel.body, [&](const Instr& instr) {
    const auto wide = slope(instr.index, VarKind::Loop, outer);
    const auto narrow = slope(instr.index, VarKind::Loop, outer + 1);
    if (wide && narrow) return extent * *narrow == *wide;
    // A run of unknown length straddles packed panels, which only the merged loop can follow a vector at a time.
    return !extent.is_constant() && substitute(substitute(instr.index, VarKind::Loop, alone), VarKind::Step,
                                               {&joined[outer + 1], 1}) == instr.index;
  });
}

// A step that follows data counts as one along the dimension that is looked up, so that its place carries through.
std::vector<Access> accesses_by_source_layout(const Kernel& kernel) {
  std::vector<Access> all = accesses(kernel);
  const std::vector<VarSet> depends = dependences(kernel);
  for (Access& access : all) {
    for (int var = 0; var < kernel.rank(); ++var) {
      if (access.strides[var] != kFarStride) continue;
      int64_t stride = 0;
      for (const Var& value : access.index.vars()) {
        if (value.kind != VarKind::Value || (depends[value.id] & var_bit(var)) == 0) continue;
        const std::optional<Expr> step = slope(access.index, VarKind::Value, value.id);
        stride = std::max(stride, step ? std::abs(estimate(*step)) : kFarStride);
      }
      const std::optional<Expr> own = slope(access.index, VarKind::Loop, var);
      access.strides[var] = std::max(stride, own ? std::abs(estimate(*own)) : kFarStride);
    }
  }
  return all;
}

}  // namespace

Kernel reindex(const Kernel& kernel, Shape extents, int parallel, std::span<const Expr> vars) {
  BodyBuilder builder;
  builder.splice(kernel.body, vars);
  return {std::move(extents), parallel,        without_dead_code(builder.body()), kernel.tile, kernel.scatters,
          kernel.prepare,     kernel.locations};
}

std::vector<int> memory_order(const Kernel& kernel) {
  const std::vector<Access> all = accesses_by_source_layout(kernel);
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
    extents[var] = exact_quotient(extents[var], inner).value();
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
    // Every index follows the pair as one, so the inner variable can take on the whole range.
    Coords vars = counters(VarKind::Loop, extents);
    vars.insert(vars.begin() + outer, 0);
    kernel = reindex(kernel, std::move(extents), kernel.parallel - (outer < kernel.parallel ? 1 : 0), vars);
  }
  return kernel;
}

Kernel normalize_loops(Kernel kernel) {
  if (contains<ins::Attend>(kernel) || contains<ins::ByteProduct>(kernel)) return kernel;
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
