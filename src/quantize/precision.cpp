#include "quantize/precision.h"

#include <map>

#include "graph/regions.h"

namespace spotweld::quantize {
namespace {

// The smallest matrices keep 8 bits while they hold at most one in so many of all weights. In a small language model
// those are the projections of keys and values, which at 4 bits caused half of its error.
constexpr int64_t kWeightsPerPreciseOne = 12;

// For each input, whether a Gather reads it.
std::vector<bool> find_tables(const Graph& graph) {
  std::vector<bool> gathered(graph.value_count());
  for (auto op = graph.ops().rbegin(); op != graph.ops().rend(); ++op) {
    const bool passes_on = op->is<op::View>() || op->is<op::Elementwise>();
    if (op->is<op::Gather>() || (passes_on && gathered[op->results[0].id])) gathered[op->operands[0].id] = true;
    for (const Graph& region : is_control(*op) ? std::span(op->regions) : std::span<const Graph>()) {
      for (size_t k = 0; const bool is_table : find_tables(region)) {
        if (const Value operand = op->operands[operand_for_input(k++)]; is_table) gathered[operand.id] = true;
      }
    }
  }
  std::vector<bool> tables;
  for (const Input& input : graph.inputs()) tables.push_back(gathered[input.value.id]);
  return tables;
}

}  // namespace

std::vector<int> choose_bits(const Graph& graph) {
  const std::vector<bool> tables = find_tables(graph);
  std::vector<int> bits;
  std::map<int64_t, std::vector<size_t>> by_size;  // Of the matrices that would have 4 bits.
  int64_t total = 0;
  for (const Input& input : graph.inputs()) {
    const Type& type = graph.type(input.value);
    const bool is_matrix = type.rank() > 1 && is_float(type.dtype);
    if (!input.constant || (is_matrix && input.bits == 0)) {
      bits.push_back(kExact);
    } else if (!is_matrix || (tables[bits.size()] && type.rank() == 2)) {
      bits.push_back(is_matrix ? 8 : kIndifferent);
    } else {
      const int64_t size = estimate(element_count(type.shape));
      by_size[size].push_back(bits.size());
      total += size;
      bits.push_back(input.bits);
    }
  }
  int64_t precise = 0;
  for (const auto& [size, inputs] : by_size) {
    precise += size * std::ssize(inputs);
    if (precise * kWeightsPerPreciseOne > total) break;
    for (const size_t input : inputs) bits[input] = 8;
  }
  return bits;
}

}  // namespace spotweld::quantize
