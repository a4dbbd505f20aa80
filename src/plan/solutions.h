// How a plan's sizes follow from its arguments.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace spotweld {

// One of the integers that describe an argument.
struct Source {
  enum class Part : uint8_t { Shape, Value, Stride };
  size_t input = 0;  // A position in Plan::inputs.
  Part part = Part::Shape;
  size_t dim = 0;
  bool operator==(const Source&) const = default;
};

// source = scale * size + rest, where the rest has only sizes that earlier solutions give.
struct Solution {
  int size = 0;
  Source source;
  int64_t scale = 1;
  Expr rest;
};

// Whether its shape, strides or value depend on sizes.
bool is_sized(const Buffer& buffer);

// A size comes from a shape if it can, then from a number, and from a stride only as a last resort.
std::vector<Solution> solve_sizes(const Plan& plan);

}  // namespace spotweld
