// Factorisations with orthogonal factors: QR, eigenvalues and singular values, and the matrix functions made of them.
#include <cmath>

#include "aten/linalg/algebra.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

Results qr_factors(const Arguments& args) {
  const Algebra algebra(args);
  const Reflections q = algebra.qr(as_matrices(args.tensor("A")));
  const Expr rows = args.text("mode") == "complete" ? q.vectors.size(1) : q.tau.size(1);
  const Tensor top = q.vectors.slice(1, 0, rows);
  const Tensor r = where(positions(top, 1) <= positions(top, 2), top, 0);
  return as_results(args, {args.text("mode") == "r" ? r : algebra.form_q(q, rows), r});
}

Reflections given_reflections(const Tensor& vectors, const Tensor& tau) {
  const Fault fault{ErrorKind::Runtime, "there are more reflections than the matrix has rows or columns"};
  vectors.builder().require(tau.size(-1), min(vectors.size(-2), vectors.size(-1)), fault);
  return {as_matrices(vectors), as_matrices(tau.unsqueeze(-1), batch_of(vectors))};
}

Results times_q(const Arguments& args) {
  const Reflections q = given_reflections(args.self(), args.tensor("input2"));
  const bool left = args.flag("left");
  const Tensor given = as_matrices(args.tensor("input3"), batch_of(args.self()));
  const Tensor c = left ? given : transposed(given);
  args.builder().require_equal(c.size(1), q.vectors.size(1), {ErrorKind::Runtime, "the matrices do not match"});
  const Tensor product = Algebra(args).apply_q(q, args.flag("transpose") == left, c);
  return as_results(args, {left ? product : transposed(product)});
}

Results eigen_pairs(const Arguments& args) {
  const bool upper = args.text("UPLO") == "U" || args.text("UPLO") == "u";
  const Vectors vectors = args.flag("compute_v") ? Vectors::Full : Vectors::None;
  const Spectrum found = Algebra(args).eigh(as_matrices(args.tensor("A")), upper, vectors);
  return as_results(args, {found.values, found.left});
}

Results singular_triples(const Arguments& args) {
  if (args.has("driver")) fail(ErrorKind::Unsupported, "it asks for one of cuSOLVER's drivers");
  const Vectors wanted = args.flag("full_matrices") ? Vectors::Full : Vectors::Thin;
  const Spectrum found =
      Algebra(args).svd(as_matrices(args.tensor("A")), args.flag("compute_uv") ? wanted : Vectors::None);
  return as_results(args, {found.left, found.values, transposed(found.right)});
}

// left diag(values) right'.
Tensor recombined(const Tensor& left, const Tensor& values, const Tensor& right) {
  return matmul(left * values, transposed(right));
}

Results pseudoinverse(const Arguments& args) {
  const Algebra algebra(args);
  const Tensor a = as_matrices(args.self());
  const auto [values, left, right] =
      args.flag("hermitian") ? algebra.eigh(a, false, Vectors::Thin) : algebra.svd(a, Vectors::Thin);
  const auto tolerance = [&](std::string_view name) {
    const Tensor given = args.tensor(name).to(DType::F64).unsqueeze(-1).unsqueeze(-1);
    if (broadcast_shapes(batch_of(given), batch_of(args.self())) != batch_of(args.self())) {
      fail(ErrorKind::Unsupported, "a tolerance has a larger batch than the matrices");
    }
    return as_matrices(given, batch_of(args.self()));
  };
  const Tensor magnitudes = abs(values).never_empty().to(DType::F64);
  const Tensor absolute = args.has("atol") ? tolerance("atol") : literal(magnitudes, 0);
  const Tensor usual =
      size_like(magnitudes, max(a.size(1), a.size(2))) * std::ldexp(1.0, 1 - traits_of(a.dtype()).digits);
  const Tensor relative = args.has("rtol") ? tolerance("rtol") : where(absolute > 0, 0, usual);
  const Tensor counts = abs(values).to(DType::F64) > maximum(absolute, relative * amax(magnitudes, {2}));
  return as_results(args, {recombined(right, where(counts, 1 / values, 0), left)});
}

Results square_root(const Arguments& args) {
  const auto [values, left, right] = Algebra(args).eigh(as_matrices(args.self()), false, Vectors::Thin);
  return as_results(args, {symmetric(recombined(left, sqrt(maximum(values, 0)), right))});
}

Results polar_factors(const Arguments& args) {
  const auto [values, left, right] = Algebra(args).svd(as_matrices(args.tensor("A")), Vectors::Thin);
  return as_results(args, {matmul(left, transposed(right)), symmetric(recombined(right, values, right))});
}

}  // namespace

void add_orthogonal_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("linalg_qr", qr_factors);
  rules.add("geqrf", [](Args args) {
    const auto [vectors, tau] = Algebra(args).qr(as_matrices(args.self()));
    return as_results(args, {vectors, tau});
  });
  rules.add("linalg_householder_product", [](Args args) {
    const Reflections q = given_reflections(args.tensor("input"), args.tensor("tau"));
    return as_results(args, {Algebra(args).form_q(q, q.vectors.size(2))});
  });
  rules.add("ormqr", times_q);
  rules.add("_linalg_eigh", eigen_pairs);
  rules.add("_linalg_svd", singular_triples);
  rules.add("linalg_pinv.atol_rtol_tensor", pseudoinverse);
  rules.add("linalg_matrix_sqrth", square_root);
  rules.add("linalg_polar", polar_factors);
}

}  // namespace spotweld::aten
