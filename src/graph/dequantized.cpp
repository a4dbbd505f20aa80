#include "graph/dequantized.h"

#include <algorithm>
#include <array>

namespace spotweld {
namespace {

constexpr int kMaxDequantizingOps = 48;    // Those on the scales and zero points included.
constexpr int64_t kMinWeightBytes = 1024;  // A float copy of fewer costs nothing.
constexpr int64_t kMinBytesPerScale = 4;

bool is_dequantizing_op(const Op& op) {
  static constexpr std::array kCheap = {Arith::Cast, Arith::Add, Arith::Sub, Arith::Mul, Arith::Fma,
                                        Arith::And,  Arith::Xor, Arith::Shl, Arith::Shr};
  const auto* elementwise = op.as<op::Elementwise>();
  return op.is<op::View>() || (elementwise != nullptr && std::ranges::count(kCheap, elementwise->arith) != 0);
}

// Follows a value back to the largest tensor that it is computed from.
class SourceFinder {
 public:
  explicit SourceFinder(const Graph& graph) : graph_(graph) {}

  struct Path {
    std::vector<Value> values;
    int64_t elements = 0;  // Of the first value.
    int64_t others = 0;    // The most elements of another source.
  };

  Path follow(Value value) {
    const Op* op = graph_.producer(value);
    const int64_t own = estimate(element_count(graph_.type(value).shape));
    if (op != nullptr && op->operands.empty() && !op->is<op::Random>()) return {{value}};
    if (op == nullptr || !is_dequantizing_op(*op) || ++visited_ > kMaxDequantizingOps) return {{value}, own};
    Path best;
    for (const Value operand : op->operands) {
      Path path = follow(operand);
      if (best.values.empty() || path.elements > best.elements) std::swap(best, path);
      best.others = std::max({best.others, path.elements, path.others});
    }
    best.values.push_back(value);
    best.elements = std::min(best.elements, own);
    return best;
  }

 private:
  const Graph& graph_;
  int visited_ = 0;
};

}  // namespace

std::vector<Value> dequantization_of(const Graph& graph, Value value) {
  if (!is_float(graph.type(value).dtype)) return {};
  SourceFinder::Path path = SourceFinder(graph).follow(value);
  const Type& bytes = graph.type(path.values[0]);
  const bool is_weight = graph.producer(path.values[0]) == nullptr &&
                         (bytes.dtype == DType::I8 || bytes.dtype == DType::U8) &&
                         std::ranges::all_of(bytes.shape, &Expr::is_constant) &&
                         path.elements >= std::max(kMinWeightBytes, kMinBytesPerScale * path.others);
  return is_weight ? std::move(path.values) : std::vector<Value>{};
}

std::vector<bool> find_dequantized_in_products(const Graph& graph) {
  std::vector<bool> found(graph.value_count());
  for (const Op& op : graph.ops()) {
    const auto* dot = op.as<op::Reduce>();
    if (dot == nullptr || dot->kind != op::Reduction::Dot) continue;
    for (const Value operand : op.operands) {
      const std::vector<Value> steps = dequantization_of(graph, operand);
      if (steps.empty()) continue;
      const auto count = [&](Value value) { return estimate(element_count(graph.type(value).shape)); };
      if (!dot->tile && count(operand) > 2 * kMaxUntiledRows * count(steps[0])) continue;  // A byte may hold two.
      for (const Value step : steps) found[step.id] = true;
    }
  }
  return found;
}

}  // namespace spotweld
