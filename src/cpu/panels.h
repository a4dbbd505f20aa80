// The layout in which a saved file holds the weights of matmuls and convolutions, for every target and every size.
//
// An operand [outer..., depth..., columns] is stored as [outer..., panel, depth..., width], and a panel's width is one
// cache line in the dtype of its arithmetic. A tile that is wider reads several panels side by side.
#pragma once

#include "cpu/layout_guess.h"

namespace spotweld::cpu {

constexpr int64_t stored_panel_width(DType dtype) { return 64 / byte_size(arithmetic_type(dtype)); }

// Whether so many columns fill their panels well enough to be stored in them.
bool fills_stored_panels(const Expr& columns, DType dtype);

// Whether a constant operand's dimension `columns` already lies in such panels, so that nothing need pack it.
bool lies_in_stored_panels(const Graph& graph, LayoutGuesser& layouts, Value operand, int columns);

}  // namespace spotweld::cpu
