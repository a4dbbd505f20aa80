#include "graph/complex.h"

namespace spotweld {

Type as_pairs(Type type) {
  if (!is_complex(type.dtype)) return type;
  type.dtype = part_type(type.dtype);
  type.shape.emplace_back(2);
  if (!type.layout) return type;
  for (Expr& stride : type.layout->strides) stride = 2 * stride;
  type.layout->strides.emplace_back(1);
  type.layout->offset = 2 * type.layout->offset;
  type.layout->complex = true;
  return type;
}

Type as_the_host_sees(Type type) {
  if (!type.layout || !type.layout->complex) return type;
  type.dtype = complex_type(type.dtype);
  type.shape.pop_back();
  type.layout->strides.pop_back();
  for (Expr& stride : type.layout->strides) stride = floor_div(stride, 2);
  type.layout->offset = floor_div(type.layout->offset, 2);
  type.layout->complex = false;
  return type;
}

}  // namespace spotweld
