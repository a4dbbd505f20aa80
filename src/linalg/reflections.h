// Householder's reflections, stored as in LAPACK: reflection k is I - tau(k) v v', where v has k zeros, a one, and then
// what lies below the diagonal in column k. Q is their product. Matrices that are written are column-major.
#pragma once

#include "linalg/matrix.h"

namespace spotweld::linalg {

// Leaves R on and above the diagonal.
template <class T>
void factor_qr(Matrix<T> a, Matrix<T> tau, Threads& threads);

// Replaces `c` with Q c, or with Q' c.
template <class T>
void apply_q(Matrix<T> reflections, Matrix<T> tau, bool transpose, Matrix<T> c, Threads& threads);

// The first columns of Q.
template <class T>
void form_q(Matrix<T> reflections, Matrix<T> tau, Matrix<T> q, Threads& threads);

// Q' a Q is tridiagonal. `a` is symmetric, and its diagonal and the one below receive the result. The reflections are
// those of a.from(1, 0), so there is one fewer than it has rows.
template <class T>
void tridiagonalize(Matrix<T> a, Matrix<T> tau, Threads& threads);

// Q' a P is upper bidiagonal, and replaces those two diagonals of `a`, which is not wide. The reflections of P are
// those of a.transposed().from(1, 0).
template <class T>
void bidiagonalize(Matrix<T> a, Matrix<T> tau_q, Matrix<T> tau_p, Threads& threads);

}  // namespace spotweld::linalg
