// A batch of matrices that data chooses from a stack, as a router chooses experts. A product reads them where they lie.
#pragma once

#include <optional>

#include "graph/builder.h"

namespace spotweld {

struct ChosenMatrices {
  Value source;       // The Gather's.
  Shape stack_shape;  // [count, rows, columns], as a view of the source.
  Coords stack_map;
  Value index;  // The Gather's, as a view of which the choices are [batch...].
  Shape batch_shape;
  Coords index_map;
  op::Addressing addressing;

  Value stack(Builder& builder) const { return builder.view(source, stack_shape, stack_map); }
  // I64 [batch...], wrapped and checked as the Gather would.
  Value choices(Builder& builder) const;
};

// If `matrices`, which is [batch..., rows, columns], is a Gather of that kind or a view of one.
std::optional<ChosenMatrices> find_chosen_matrices(const Graph& graph, Value matrices);

// stack[choices], as [choices' shape..., the rest of the stack's].
Value choose_from(Builder& builder, Value stack, Value choices);
// Whether the op is such a Gather, with two or more dimensions to each choice. It only moves an address.
bool chooses_matrices(const Graph& graph, const Op& op);

}  // namespace spotweld
