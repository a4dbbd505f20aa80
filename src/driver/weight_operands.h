// Finds the operands of matmuls and convolutions that depend on weights alone, in all the graphs of a file.
#pragma once

#include <map>
#include <set>

#include "driver/saved_graph.h"

namespace spotweld {

// A tensor that a product would pack. Uses that compute it alike from the same weights share one.
struct WeightOperand {
  Value value;                 // In WeightOperands::graph, as [outer..., depth..., columns].
  int outer = 0;               // The number of outer dimensions.
  std::set<uint32_t> weights;  // Those that it is computed from.
  bool is_view = false;        // Of one weight.
  bool is_for_convolution = false;
  bool is_quantized = false;
};

struct OperandUse {
  size_t position = 0;  // Among the op's operands.
  size_t operand = 0;   // In WeightOperands::operands.
  Coords coords;        // Where each element of what the op takes lies in that operand.
};

struct WeightOperands {
  Graph graph;  // Its inputs are all the weights, in order.
  std::vector<WeightOperand> operands;
  std::map<const Op*, OperandUse> uses;  // They point into the graphs and their regions.
};

// The graphs are of primitives.
WeightOperands find_weight_operands(std::span<const SavedGraph> graphs, const weld::Contents& contents);

}  // namespace spotweld
