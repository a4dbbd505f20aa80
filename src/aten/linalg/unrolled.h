// Algebra's methods in primitives, for small matrices of fixed sizes. Each step works on the whole batch, which lies
// innermost in memory, so every vector lane or GPU thread has a matrix of its own.
#pragma once

#include "aten/linalg/algebra.h"

namespace spotweld::aten {

Cholesky unrolled_cholesky(const Tensor& a);
Pivoted unrolled_lu(const Tensor& a);
// With `inverse`, for each row of the matrix, the row of L U that it is.
Tensor unrolled_pivoted_rows(const Tensor& pivots, const Expr& rows, bool inverse);
Tensor unrolled_lu_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b, bool transpose);
Tensor unrolled_solve_triangular(const Tensor& a, Triangle triangle, const Tensor& b);
Reflections unrolled_qr(const Tensor& a);
Tensor unrolled_apply_q(const Reflections& q, bool transpose, const Tensor& c);

}  // namespace spotweld::aten
