// Cholesky, LU and LDL factorisations, and the solves, inverses and determinants that come from them.
#include <algorithm>

#include "aten/linalg/algebra.h"
#include "aten/rules.h"
#include "aten/strided.h"

namespace spotweld::aten {
namespace {

Tensor transposed_if(bool condition, const Tensor& x) { return condition ? transposed(x) : x; }

void check_if_asked(const Arguments& args, const Tensor& info, const std::string& name) {
  if (args.flag("check_errors")) check_info(info, name);
}

// `matrix` and `sides`, broadcast to one batch. A system from the right is transposed to one from the left.
struct System {
  Shape batch;
  Tensor a;
  Tensor b;
  bool from_right;

  System(const Arguments& args, const Tensor& matrix, const Tensor& sides)
      : batch(broadcast_shapes(batch_of(matrix), batch_of(sides))),
        a(as_matrices(matrix, batch)),
        b(as_matrices(sides, batch)),
        from_right(args.has("left") && !args.flag("left")) {
    b = transposed_if(from_right, b);
    const Fault fault{ErrorKind::Runtime, "the matrix must be square, and as long as its right side"};
    args.builder().require_equal(a.size(1), a.size(2), fault);
    args.builder().require_equal(a.size(1), b.size(1), fault);
  }

  Tensor solution(const Tensor& x) const { return transposed_if(from_right, x); }
};

Tensor checked_pivots(const Tensor& pivots, const Expr& rows, const std::string& name) {
  if (pivots.dtype() != DType::I32) fail(ErrorKind::Unsupported, "eager needs pivots of int32");
  return check(pivots, (pivots >= 1) & (pivots <= size_like(pivots, rows)), ErrorKind::Runtime,
               fmt::format("Pivots given to {} must be between 1 and LU.size(-2). Did you properly pass the result of "
                           "lu_factor?",
                           name));
}

Results cholesky_factor(const Arguments& args) {
  const bool upper = args.flag("upper");
  const auto [lower, info] = Algebra(args).cholesky(transposed_if(upper, as_matrices(args.self())));
  check_if_asked(args, info, "linalg.cholesky_ex");
  return as_results(args, {transposed_if(upper, lower), info});
}

Tensor solve_by_cholesky(const Arguments& args, const Tensor& factor, const Tensor& b) {
  const Algebra algebra(args);
  const Tensor lower = transposed_if(args.flag("upper"), factor);
  return algebra.solve_triangular(transposed(lower), {.upper = true}, algebra.solve_triangular(lower, {}, b));
}

Results cholesky_inverse(const Arguments& args) {
  const Tensor factor = as_matrices(args.self());
  check_info(eq(diagonal_of(factor), 0).to(DType::I32), "cholesky_inverse");
  const Tensor inverse = solve_by_cholesky(args, factor, identity_like(factor, factor.size(1), factor.size(2)));
  return as_results(args, {symmetric(inverse)});
}

Pivoted lu_of(const Arguments& args) {
  if (!args.flag("pivot")) fail(ErrorKind::Unsupported, "it does not pivot");
  return Algebra(args).lu(as_matrices(args.tensor("A")));
}

// P, L and U.
Results unpacked(const Arguments& args, const Tensor& factors, const Tensor& pivots) {
  const Expr count = min(factors.size(1), factors.size(2));
  const Tensor tall = factors.slice(2, 0, count);
  const Tensor wide = factors.slice(1, 0, count);
  const Tensor lower =
      where(positions(tall, 1) > positions(tall, 2), tall, identity_like(tall, factors.size(1), count));
  const Tensor upper = where(positions(wide, 1) <= positions(wide, 2), wide, 0);
  if (args.results()[0].empty()) return as_results(args, {lower, lower, upper});
  const Tensor rows = Algebra(args).pivoted_rows(pivots, factors.size(1));
  return as_results(args, {eq(transposed(rows), positions(rows, 1).to(DType::I32)), lower, upper});
}

Results lu_unpack(const Arguments& args) {
  const Tensor factors = as_matrices(args.tensor("LU_data"));
  if (!args.flag("unpack_pivots")) return unpacked(args, factors, factors);
  const Tensor pivots = as_matrices(args.tensor("LU_pivots").unsqueeze(-1));
  if (pivots.shape() != Shape{factors.size(0), min(factors.size(1), factors.size(2)), 1}) {
    fail(ErrorKind::Unsupported, "its pivots have another shape than lu_factor gives");
  }
  return unpacked(args, factors, checked_pivots(pivots, factors.size(1), "lu_unpack"));
}

Tensor pivots_for(const System& system, const Tensor& pivots) {
  pivots.builder().require_equal(pivots.size(-1), system.a.size(1),
                                 {ErrorKind::Runtime, "there must be one pivot for each row"});
  return as_matrices(pivots.unsqueeze(-1), system.batch);
}

Results lu_solve(const Arguments& args) {
  const System system(args, args.tensor("LU"), args.tensor("B"));
  const Tensor pivots = pivots_for(system, checked_pivots(args.tensor("pivots"), system.a.size(1), "lu_solve"));
  const bool transpose = args.flag("adjoint") != system.from_right;
  return as_results(args, {system.solution(Algebra(args).lu_solve(system.a, pivots, system.b, transpose))});
}

Shape without_last(Shape shape) {
  shape.pop_back();
  return shape;
}

// Eager takes B for vectors if it has A's shape without the last dimension.
bool holds_vectors(const Tensor& a, const Tensor& b) {
  const Shape vectors = without_last(a.shape());
  if (b.rank() == 1 || b.shape() == vectors) return true;
  if (std::ranges::equal(b.shape(), vectors, may_equal)) {
    fail(ErrorKind::Unsupported, "sizes decide whether its right side holds vectors or is a matrix");
  }
  return false;
}

Results solve_system(const Arguments& args) {
  const Algebra algebra(args);
  const Tensor a = args.tensor("A");
  const Tensor b = args.tensor("B");
  const auto [factors, pivots, info] = algebra.lu(as_matrices(a));
  check_if_asked(args, info, "torch.linalg.solve_ex");
  const System system(args, factors.reshape(a.shape()), holds_vectors(a, b) ? b.unsqueeze(-1) : b);
  const Tensor spread = pivots_for(system, pivots.reshape(without_last(a.shape())));
  const Tensor x = algebra.lu_solve(system.a, spread, system.b, system.from_right);
  return as_results(args, {system.solution(x), factors, pivots, info});
}

Results matrix_inverse(const Arguments& args) {
  const Algebra algebra(args);
  const Tensor a = as_matrices(args.tensor("A"));
  const auto [factors, pivots, info] = algebra.lu(a);
  check_if_asked(args, info, "linalg.inv_ex");
  return as_results(args, {algebra.lu_solve(factors, pivots, identity_like(a, a.size(1), a.size(2)), false), info});
}

// Eager factors the transpose of a contiguous matrix, and its gradient's formula counts on that.
Pivoted lu_for_determinant(const Arguments& args) {
  const Type& type = args.operand("A").own.type;
  Expr step = 1;
  bool is_contiguous = true;
  for (int axis = type.rank(); axis-- > 0 && !type.empty(); step = step * type.shape[axis]) {
    is_contiguous &= type.shape[axis] == 1 || layout_of(type).strides[axis] == step;
  }
  return Algebra(args).lu(transposed_if(is_contiguous, as_matrices(args.tensor("A"))));
}

// Times -1 for each swap.
Tensor signed_product(const Tensor& diagonal, const Tensor& pivots) {
  const Tensor swaps = ne(pivots, (positions(pivots, 1) + 1).to(DType::I32));
  return reduce(op::Reduction::Prod, where(swaps, -diagonal, diagonal), {1});
}

Results determinant(const Arguments& args) {
  const auto [factors, pivots, info] = lu_for_determinant(args);
  return as_results(args, {signed_product(diagonal_of(factors), pivots), factors, pivots});
}

Results log_determinant(const Arguments& args) {
  const auto [factors, pivots, info] = lu_for_determinant(args);
  const Tensor diagonal = diagonal_of(factors);
  const Tensor signs = (diagonal > 0).to(diagonal.dtype()) - (diagonal < 0).to(diagonal.dtype());
  return as_results(args, {signed_product(signs, pivots), sum(log(abs(diagonal)), {1}), factors, pivots});
}

Results triangular_solution(const Arguments& args, const System& system, bool transpose) {
  const Triangle triangle{args.flag("upper") != transpose, args.flag("unitriangular")};
  const Tensor x = Algebra(args).solve_triangular(transposed_if(transpose, system.a), triangle, system.b);
  return as_results(args, {system.solution(x), system.a});
}

}  // namespace

void add_linear_system_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("_linalg_check_errors", [](Args args) {
    check_info(args.tensor("info"), args.text("api_name"));
    return std::vector<Tensor>{};
  });
  rules.add("linalg_cholesky_ex", cholesky_factor);
  rules.add("cholesky_solve", [](Args args) {
    const System system(args, args.tensor("input2"), args.self());
    return as_results(args, {solve_by_cholesky(args, system.a, system.b)});
  });
  rules.add("cholesky_inverse", cholesky_inverse);
  rules.add("linalg_lu_factor_ex", [](Args args) {
    const auto [factors, pivots, info] = lu_of(args);
    check_if_asked(args, info, "torch.linalg.lu_factor_ex");
    return as_results(args, {factors, pivots, info});
  });
  rules.add("linalg_lu", [](Args args) {
    const Pivoted lu = lu_of(args);
    return unpacked(args, lu.factors, lu.pivots);
  });
  rules.add("lu_unpack", lu_unpack);
  rules.add("linalg_lu_solve", lu_solve);
  rules.add("_linalg_solve_ex", solve_system);
  rules.add("linalg_inv_ex", matrix_inverse);
  rules.add("_linalg_det", determinant);
  rules.add("_linalg_slogdet", log_determinant);
  rules.add("linalg_solve_triangular", [](Args args) {
    const System system(args, args.self(), args.tensor("B"));
    return triangular_solution(args, system, system.from_right);
  });
  rules.add("triangular_solve", [](Args args) {
    return triangular_solution(args, System(args, args.tensor("A"), args.self()), args.flag("transpose"));
  });
  rules.add("linalg_ldl_factor_ex", [](Args args) {
    const auto [factors, pivots, info] = Algebra(args).ldl(as_matrices(args.self()));
    check_if_asked(args, info, "torch.linalg.ldl_factor_ex");
    return as_results(args, {factors, pivots, info});
  });
  rules.add("linalg_ldl_solve", [](Args args) {
    const System system(args, args.tensor("LD"), args.tensor("B"));
    const Tensor pivots = pivots_for(system, args.tensor("pivots").to(DType::I32));
    return as_results(args, {Algebra(args).ldl_solve(system.a, pivots, system.b)});
  });
}

}  // namespace spotweld::aten
