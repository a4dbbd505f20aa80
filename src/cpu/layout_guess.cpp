#include "cpu/layout_guess.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace spotweld::cpu {
namespace {

constexpr int64_t kMaxComplexity = 64;  // Nodes. A more involved address says nothing useful about strides.

// Dense, with the dimensions that are kept in the order of their strides.
std::optional<LayoutGuess> after_reduction(const LayoutGuess& source, const std::vector<int>& axes,
                                           const Shape& shape) {
  std::vector<int64_t> strides;
  for (int dim = 0; strides.size() < shape.size(); ++dim) {
    if (std::ranges::count(axes, dim) != 0) continue;
    const int64_t stride = shape[strides.size()] == 1 ? 1 : source.stride(dim).value_or(0);
    if (stride <= 0) return std::nullopt;
    strides.push_back(stride);
  }
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int dim) { return strides[dim]; });
  return LayoutGuess{dot(dims_of(shape), dense_strides(shape, order))};
}

}  // namespace

LayoutGuess LayoutGuesser::guess(const Graph& graph, Value value) {
  while (std::ssize(guesses_) <= value.id) guesses_.push_back(next(graph, {static_cast<int>(guesses_.size())}));
  return guesses_[value.id];
}

LayoutGuess LayoutGuesser::next(const Graph& graph, Value value) const {
  const Type& type = graph.type(value);
  const Coords dims = dims_of(type.shape);
  const Op* op = graph.producer(value);
  if (type.layout) {
    return {dot(dims, type.layout->strides), true,
            op == nullptr && std::ranges::find(graph.inputs(), value, &Input::value)->constant};
  }
  LayoutGuess row_major{linearize(dims, type.shape)};
  if (op == nullptr) return row_major;
  if (const auto* pack = op->as<op::Pack>()) return {pack->address};
  if (const auto* view = op->as<op::View>()) {
    LayoutGuess seen = guesses_[op->operands[0].id];
    seen.address = substitute(seen.address, VarKind::Dim, view->map);
    return seen.address.complexity() <= kMaxComplexity ? seen : row_major;
  }
  if (op->is<op::Elementwise>() || op->is<op::Check>() || op->is<op::Pad>() || op->is<op::Concat>()) {
    const auto largest = std::ranges::max_element(op->operands, {}, [&](Value operand) {
      const bool fills = graph.producer(operand) != nullptr && graph.producer(operand)->is<op::Constant>();
      return fills ? 0 : guesses_[operand.id].address.vars().size();
    });
    return {guesses_[largest->id].address};
  }
  if (const auto* reduce = op->as<op::Reduce>(); reduce != nullptr && !reduce->tile)
    return after_reduction(guesses_[op->operands[0].id], reduce->axes, type.shape).value_or(row_major);
  return row_major;
}

std::vector<bool> returned_along_rows(const Graph& graph) {
  std::vector<bool> returned(graph.value_count(), true);
  for (const Op& op : graph.ops() | std::views::reverse) {
    const auto passes_on = [&] {
      const Type& type = graph.type(op.results[0]);
      if (type.rank() == 0 || !returned[op.results[0].id]) return false;
      if (const auto* view = op.as<op::View>()) {
        return !view->map.empty() && view->map.back() == dims_of(type.shape).back();
      }
      return !type.layout || type.layout->strides.back() == 1;
    };
    if ((op.is<op::Place>() || op.is<op::Elementwise>() || op.is<op::View>()) && passes_on()) continue;
    for (const Value operand : op.operands) returned[operand.id] = false;
  }
  return returned;
}

}  // namespace spotweld::cpu
