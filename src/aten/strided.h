// Reasoning about eager's memory: which element of a strided tensor lies at an address.
#pragma once

#include "aten/arguments.h"

namespace spotweld::aten {

// Row-major where the type has no layout.
Layout layout_of(const Type& type);

// Whether each stride steps over all that the smaller ones reach, so that no two elements share an address.
bool is_nested(const Shape& shape, const std::vector<Expr>& strides);

// The shape with every broadcast axis cut to size 1.
Shape distinct_shape(const Shape& shape, const std::vector<Expr>& strides);

// The elements that `layout` addresses in the memory of `source`. One that `source` lacks is an Unsupported error.
Tensor read_strided(const Strided& source, const Shape& shape, const Layout& layout);

// `target` after `values` are stored in its memory at the addresses of `layout`.
Tensor write_strided(const Strided& target, const Tensor& values, const Layout& layout);

}  // namespace spotweld::aten
