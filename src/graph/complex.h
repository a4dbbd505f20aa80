// The two types of a complex tensor. The host and Calls see a complex dtype. Primitives see *pairs*: a real tensor with
// one more dimension, which holds each real and imaginary part.
#pragma once

#include "graph/graph.h"

namespace spotweld {

// Each leaves any other type as it is.
Type as_pairs(Type type);
Type as_the_host_sees(Type type);

}  // namespace spotweld
