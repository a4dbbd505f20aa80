#include "plan/solutions.h"

#include <algorithm>
#include <set>

namespace spotweld {
namespace {

std::vector<std::pair<Source, Expr>> sized_sources(const Plan& plan) {
  std::vector<std::pair<Source, Expr>> sources;
  for (size_t input = 0; input < plan.inputs.size(); ++input) {
    const Buffer& buffer = plan.buffers[plan.inputs[input]];
    const auto add = [&](Source::Part part, std::span<const Expr> list) {
      for (size_t dim = 0; dim < list.size(); ++dim) {
        if (!list[dim].is_constant()) sources.emplace_back(Source{input, part, dim}, list[dim]);
      }
    };
    if (buffer.storage == Storage::Number && buffer.value) add(Source::Part::Value, {&*buffer.value, 1});
    if (buffer.storage != Storage::Tensor || buffer.shape.size() != buffer.strides.size()) continue;
    add(Source::Part::Shape, buffer.shape);
    add(Source::Part::Stride, buffer.strides);
  }
  // A size that stands alone gives the clearest errors.
  std::ranges::stable_sort(sources, {}, [](const auto& source) {
    return std::pair(source.first.part, source.second.kind() != ExprKind::Var);
  });
  return sources;
}

}  // namespace

bool is_sized(const Buffer& buffer) {
  return !std::ranges::all_of(buffer.shape, &Expr::is_constant) ||
         !std::ranges::all_of(buffer.strides, &Expr::is_constant) || buffer.value.has_value();
}

std::vector<Solution> solve_sizes(const Plan& plan) {
  const std::vector<std::pair<Source, Expr>> sources = sized_sources(plan);
  std::vector<Solution> solutions;
  std::set<int> known;
  const auto is_unknown = [&](const Var& var) { return !known.contains(var.id); };
  const auto solve = [&](const std::pair<Source, Expr>& source) {
    const Expr& e = source.second;
    if (std::ranges::count_if(e.vars(), is_unknown) != 1) return false;
    const Var& size = *std::ranges::find_if(e.vars(), is_unknown);
    const int64_t scale = coefficient(e, VarKind::Size, size.id).value_or(0);
    if (scale <= 0) return false;
    solutions.push_back({size.id, source.first, scale, e - Expr(size) * scale});
    known.insert(size.id);
    return true;
  };
  while (std::ranges::any_of(sources, solve)) {
  }
  return solutions;
}

}  // namespace spotweld
