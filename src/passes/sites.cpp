#include "passes/sites.h"

#include <algorithm>

namespace spotweld {

Site site_at(const Graph& graph, Value value, Coords coords) {
  for (const Op* op = graph.producer(value); op != nullptr && op->is<op::View>(); op = graph.producer(value)) {
    coords = substitute(op->as<op::View>()->map, VarKind::Dim, coords);
    value = op->operands[0];
  }
  return {value, std::move(coords)};
}

Site operand_of(const Graph& graph, const Site& site, size_t position) {
  return site_at(graph, graph.producer(site.value)->operands[position], site.coords);
}

bool applies(const Graph& graph, const Site& site, Arith arith) {
  const auto* elementwise = kind_of<op::Elementwise>(graph, site);
  return elementwise != nullptr && elementwise->arith == arith;
}

bool changes_along(const Graph& graph, const Site& site, int dim) {
  if (kind_of<op::Constant>(graph, site) != nullptr) return false;
  if (const auto* iota = kind_of<op::Iota>(graph, site))
    return substitute(iota->value, VarKind::Dim, site.coords).uses(VarKind::Dim, dim);
  return std::ranges::any_of(site.coords, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); });
}

}  // namespace spotweld
