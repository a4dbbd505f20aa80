// Factorisations and solves, on batches of matrices [batch, rows, columns] of F32 or F64. A vector is a matrix of one
// column, and an I32 `info` is 1 by 1. Conventions are LAPACK's, as src/linalg describes them.
//
// Many small matrices are unrolled into primitives. Others go to the runtime's builtins, which a GPU lacks.
#pragma once

#include <initializer_list>
#include <optional>

#include "aten/arguments.h"

namespace spotweld::aten {

struct Cholesky {
  Tensor lower;
  Tensor info;
};

// Of LU or LDL.
struct Pivoted {
  Tensor factors;
  Tensor pivots;
  Tensor info;
};

struct Reflections {
  Tensor vectors;  // From a QR factorisation, with R on and above the diagonal.
  Tensor tau;
};

struct Triangle {
  bool upper = false;
  bool unit = false;
};

// a = left diag(values) right', with values as a row. Without vectors, those two are empty.
struct Spectrum {
  Tensor values;
  Tensor left;
  Tensor right;
};

enum class Vectors : uint8_t { None, Thin, Full };

class Algebra {
 public:
  // For the call whose first operand is a matrix.
  explicit Algebra(const Arguments& args);

  Cholesky cholesky(const Tensor& a) const;
  Pivoted lu(const Tensor& a) const;
  Tensor lu_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b, bool transpose) const;
  // For each of so many rows of L U, the row of the matrix that it is.
  Tensor pivoted_rows(const Tensor& pivots, const Expr& rows) const;
  Tensor solve_triangular(const Tensor& a, Triangle triangle, const Tensor& b) const;
  Pivoted ldl(const Tensor& a) const;
  Tensor ldl_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b) const;

  Reflections qr(const Tensor& a) const;
  Tensor form_q(const Reflections& q, const Expr& columns) const;
  Tensor apply_q(const Reflections& q, bool transpose, const Tensor& c) const;

  // These two raise eager's error if they do not converge.
  Spectrum eigh(const Tensor& a, bool upper, Vectors vectors) const;
  Spectrum svd(const Tensor& a, Vectors vectors) const;

 private:
  struct Wanted {
    Expr rows;
    Expr columns;
    std::optional<DType> dtype = std::nullopt;  // Or that of the first operand.
  };

  // `width` is that of a right side, which is not unrolled.
  bool unrolls(const Tensor& a, const Expr& width = 1) const;
  // If an operand is empty, the results are zeros.
  std::vector<Tensor> builtin(const std::string& name, const std::vector<Tensor>& operands,
                              std::initializer_list<Wanted> results, std::vector<int64_t> options = {}) const;

  bool on_gpu_;
};

// The leading dimensions of a tensor of matrices.
Shape batch_of(const Tensor& x);
// [..., rows, columns], broadcast to `batch`, as [batch, rows, columns].
Tensor as_matrices(const Tensor& x, const Shape& batch);
Tensor as_matrices(const Tensor& x);
// The other way: gives each tensor the shape of the call's result in its place, unless that is empty.
std::vector<Tensor> as_results(const Arguments& args, std::vector<Tensor> tensors);

Tensor transposed(const Tensor& x);
Tensor identity_like(const Tensor& x, const Expr& rows, const Expr& columns);
Tensor diagonal_of(const Tensor& x);  // As a column.
// The lower triangle and its mirror image.
Tensor symmetric(const Tensor& x);

// Has the program raise what eager does for `info` from the function `name`, such as "linalg.inv".
void check_info(const Tensor& info, const std::string& name);

}  // namespace spotweld::aten
