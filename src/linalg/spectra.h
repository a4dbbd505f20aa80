// Eigenvalues and singular values. Vectors are columns of dense column-major matrices, and are left out if those are
// empty. If an element is not finite, or the iteration does not converge, all becomes NaN. The result is false where
// LAPACK reports that: it does not for the singular values of an infinity, or for eigenvalues that need no iteration.
#pragma once

#include "linalg/matrix.h"

namespace spotweld::linalg {

// Of the symmetric matrix that has one of a's triangles. The values ascend.
template <class T>
bool find_eigenvalues(Matrix<T> a, bool upper, Matrix<T> values, Matrix<T> vectors, Threads& threads);

// a = u diag(values) v'. The values descend, and `u` and `v` are square or have a column for each value.
template <class T>
bool find_singular_values(Matrix<T> a, Matrix<T> values, Matrix<T> u, Matrix<T> v, Threads& threads);

}  // namespace spotweld::linalg
