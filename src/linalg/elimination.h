// Factorisations by elimination, in place in a column-major matrix, and with LAPACK's conventions: pivots count from 1,
// and the result is 0, or else the number of the first step that failed.
#pragma once

#include "linalg/matrix.h"

namespace spotweld::linalg {

using Pivots = Matrix<int32_t>;

// Reads the lower triangle, and leaves L with zeros above.
template <class T>
int32_t factor_cholesky(Matrix<T> a, Threads& threads);

// With partial pivoting. It goes on after a pivot of zero.
template <class T>
int32_t factor_lu(Matrix<T> a, Pivots pivots, Threads& threads);

// Swaps each row in turn with its pivot's, or undoes that. Pivots that are out of range are clamped.
template <class T>
void swap_rows(Matrix<T> a, Pivots pivots, bool undo, Threads& threads);

// Replaces `b` with the solution of a x = b, or with `transpose` that of a' x = b.
template <class T>
void solve_lu(Matrix<T> lu, Pivots pivots, bool transpose, Matrix<T> b, Threads& threads);

// L D L' of a symmetric matrix's lower triangle, with Bunch and Kaufman's pivots. Two negative pivots mark a 2 by 2
// block of D. It leaves zeros above.
template <class T>
int32_t factor_ldl(Matrix<T> a, Pivots pivots, Threads& threads);

// `b` is column-major. False if the pivots are none that factor_ldl could give.
template <class T>
bool solve_ldl(Matrix<T> ldl, Pivots pivots, Matrix<T> b, Threads& threads);

}  // namespace spotweld::linalg
