// Turns a program into one that measures its layers, for `explain` and for calibration.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace spotweld::quantize {

enum class Statistic : uint8_t {
  Errors,  // F32 [2]: the sums of squares of what quantising changes in the layer's result, and of that result.
  // F32 [k, k]: the sum of x x^T over the rows x of its activations, each scaled to length 1. Where there are fewer
  // than k rows, it is those rows instead, as [1, rows, k], which take less memory.
  Moments,
};

// A layer's weight as [columns, taps, channels], over the elements of its input in row-major order.
struct Matrix {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  int64_t offset = 0;
  int64_t group = 0;  // The size of the groups that each tap's channels are cut into.
};

// A product or a lookup whose operand comes from a weight.
struct Layer {
  size_t input = 0;  // The weight. Of several, the largest.
  std::string name;
  bool is_lookup = false;
  DType dtype = DType::F32;
  int bits = 0;  // 0 if it stays in float.
  int64_t bytes = 0;
  std::optional<size_t> output = std::nullopt;  // Its statistic, if it has one. Layers may share one.
  std::optional<Matrix> matrix = std::nullopt;  // With Moments.
};

struct Survey {
  Graph graph;  // It is quantised, and its outputs are the statistics.
  std::vector<Layer> layers;
};

// The graph is of primitives. Layers within control flow are left out. Only plain products and convolutions, whose
// operand is a view of one weight, have Moments.
// `corrections` are the inputs that calibration has added to weights. What they change counts among the Errors.
Survey survey(const Graph& graph, Statistic statistic, const std::vector<size_t>& corrections);

}  // namespace spotweld::quantize
