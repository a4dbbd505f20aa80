// Eigen's kernels for products. They are called as by Eigen's own BLAS, since its expressions take many times as long
// to compile.
#define EIGEN_MPL2_ONLY
#define EIGEN_NO_DEBUG
#define EIGEN_NO_IO
#define EIGEN_DONT_PARALLELIZE
// Blocks, and so rounding, must not depend on the machine.
#define EIGEN_NO_CPUID
#define EIGEN_DEFAULT_L1_CACHE_SIZE (32 << 10)
#define EIGEN_DEFAULT_L2_CACHE_SIZE (512 << 10)
#define EIGEN_DEFAULT_L3_CACHE_SIZE (4 << 20)

#include <Eigen/Core>

#include "linalg/products.h"

namespace spotweld::linalg {
namespace {

namespace kernels = Eigen::internal;
using Eigen::ColMajor, Eigen::Dynamic, Eigen::Index, Eigen::RowMajor;

constexpr int64_t kMaxPlainProducts = 128;  // Multiplications that take less time than packing their operands.

template <int kOrder, class T>
Index outer_stride(const Matrix<T>& a) {
  return kOrder == ColMajor ? a.column_stride : a.row_stride;
}

template <int kOrder, class T>
void times_vector(Matrix<T> c, T factor, Matrix<T> a, Matrix<T> b) {
  using Left = kernels::const_blas_data_mapper<T, Index, kOrder>;
  using Right = kernels::const_blas_data_mapper<T, Index, kOrder == ColMajor ? RowMajor : ColMajor>;
  kernels::general_matrix_vector_product<Index, T, Left, kOrder, false, T, Right, false>::run(
      a.rows, a.columns, Left(a.data, outer_stride<kOrder>(a)), Right(b.data, b.row_stride), c.data, c.row_stride,
      factor);
}

template <int kLeft, int kRight, class T>
void times_matrix(Matrix<T> c, T factor, Matrix<T> a, Matrix<T> b) {
  kernels::gemm_blocking_space<ColMajor, T, T, Dynamic, Dynamic, Dynamic> blocks(c.rows, c.columns, a.columns, 1, true);
  kernels::general_matrix_matrix_product<Index, T, kLeft, false, T, kRight, false, ColMajor, 1>::run(
      c.rows, c.columns, a.columns, a.data, outer_stride<kLeft>(a), b.data, outer_stride<kRight>(b), c.data, 1,
      c.column_stride, factor, blocks, nullptr);
}

}  // namespace

template <class T>
void add_product(Matrix<T> c, T factor, Matrix<T> a, Matrix<T> b) {
  if (c.empty() || a.empty()) return;
  if (c.rows * c.columns * a.columns <= kMaxPlainProducts) {
    for (int64_t j = 0; j < c.columns; ++j) {
      for (int64_t i = 0; i < c.rows; ++i) {
        T sum = 0;
        for (int64_t k = 0; k < a.columns; ++k) sum += a(i, k) * b(k, j);
        c(i, j) += factor * sum;
      }
    }
    return;
  }
  for (Matrix<T>* operand : {&a, &b}) {
    if (operand->row_stride == 1 || operand->column_stride == 1) continue;
    Threads alone;
    const Zeros<T> dense(operand->rows, operand->columns);
    copy(*operand, dense, alone);
    *operand = dense;
    return add_product(c, factor, a, b);
  }
  if (c.row_stride != 1) return add_product(c.transposed(), factor, b.transposed(), a.transposed());
  if (c.columns == 1 && a.row_stride == 1) return times_vector<ColMajor>(c, factor, a, b);
  if (c.columns == 1 && b.row_stride == 1) return times_vector<RowMajor>(c, factor, a, b);
  if (a.row_stride == 1) {
    (b.row_stride == 1 ? times_matrix<ColMajor, ColMajor, T> : times_matrix<ColMajor, RowMajor, T>)(c, factor, a, b);
  } else {
    (b.row_stride == 1 ? times_matrix<RowMajor, ColMajor, T> : times_matrix<RowMajor, RowMajor, T>)(c, factor, a, b);
  }
}

template void add_product(Matrix<float>, float, Matrix<float>, Matrix<float>);
template void add_product(Matrix<double>, double, Matrix<double>, Matrix<double>);

}  // namespace spotweld::linalg
