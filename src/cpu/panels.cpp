#include "cpu/panels.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kLeastColumnsPerPadding = 16;  // Padding then adds at most 6.25% to a file.

}  // namespace

bool fills_stored_panels(const Expr& columns, DType dtype) {
  if (!is_float(dtype) || !columns.is_constant() || columns == 0) return false;
  return mod(-columns, stored_panel_width(dtype)).value() * kLeastColumnsPerPadding <= columns.value();
}

bool lies_in_stored_panels(const Graph& graph, LayoutGuesser& layouts, Value operand, int columns) {
  const Type& type = graph.type(operand);
  const LayoutGuess guess = layouts.guess(graph, operand);
  if (!guess.constant || !fills_stored_panels(type.shape[columns], type.dtype)) return false;
  const int64_t width = stored_panel_width(type.dtype);
  // A whole row that is contiguous is no panel, unless it is as narrow as one.
  if (guess.stride(columns) && type.shape[columns] != width) return false;
  Coords first_lane = dims_of(type.shape);
  const Expr lane = mod(first_lane[columns], width);
  first_lane[columns] = floor_div(first_lane[columns], width) * width;
  return guess.address == substitute(guess.address, VarKind::Dim, first_lane) + lane;
}

}  // namespace spotweld::cpu
