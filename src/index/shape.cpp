#include "index/shape.h"

#include <numeric>

#include "support/error.h"

namespace spotweld {

Expr element_count(std::span<const Expr> shape) {
  return std::accumulate(shape.begin(), shape.end(), Expr(1), std::multiplies());
}

Coords counters(VarKind kind, std::span<const Expr> shape, int first) {
  Coords coords;
  for (const Expr& extent : shape) coords.push_back(Expr::counter(kind, first++, extent));
  return coords;
}

std::vector<Expr> row_major_strides(std::span<const Expr> shape) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  return dense_strides(shape, order);
}

std::vector<Expr> dense_strides(std::span<const Expr> shape, std::span<const int> order) {
  std::vector<Expr> strides(shape.size());
  Expr stride = 1;
  for (size_t k = order.size(); k-- > 0;) {
    strides[order[k]] = stride;
    if (shape[order[k]] != 0) stride = stride * shape[order[k]];
  }
  return strides;
}

Expr dot(std::span<const Expr> coords, std::span<const Expr> strides) {
  ensure(coords.size() == strides.size(), "there is one coordinate for each dimension");
  return std::inner_product(coords.begin(), coords.end(), strides.begin(), Expr(0));
}

Expr linearize(std::span<const Expr> coords, std::span<const Expr> shape) {
  return dot(coords, row_major_strides(shape));
}

Coords delinearize(const Expr& position, std::span<const Expr> shape) {
  const std::vector<Expr> strides = row_major_strides(shape);
  Coords coords;
  bool outermost = true;
  for (size_t k = 0; k < shape.size(); ++k) {
    if (shape[k].range().hi <= 1) {
      coords.emplace_back(0);
      continue;
    }
    const Expr quotient = floor_div(position, strides[k]);
    coords.push_back(outermost ? quotient : mod(quotient, shape[k]));
    outermost = false;
  }
  return coords;
}

std::string to_string(std::span<const Expr> list) {
  std::string text;
  for (const Expr& e : list) text += (text.empty() ? "" : ", ") + to_string(e);
  return "[" + text + "]";
}

}  // namespace spotweld
