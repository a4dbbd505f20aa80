#include "graph/repeats.h"

#include <algorithm>

namespace spotweld {

Value without_repeats(Builder& builder, Value value, int first, int end) {
  const Op* op = builder.graph().producer(value);
  if (op == nullptr || !op->is<op::View>()) return value;
  const Coords map = op->as<op::View>()->map;
  for (int dim = first; dim < end; ++dim) {
    if (std::ranges::none_of(map, [&](const Expr& e) { return e.uses(VarKind::Dim, dim); })) {
      value = builder.slice(value, dim, 0, 1);
    }
  }
  return value;
}

Value without_repeats(Builder& builder, Value matrices) {
  return without_repeats(builder, matrices, 0, builder.graph().type(matrices).rank() - 2);
}

}  // namespace spotweld
