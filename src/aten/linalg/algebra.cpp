#include "aten/linalg/algebra.h"

#include <algorithm>

#include "aten/linalg/unrolled.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

// Each row takes a few kernels, so this bounds the time to compile.
constexpr int64_t kMaxUnrolledSide = 8;
// A builtin fills vectors along a wider right side as well, and takes under a microsecond for each of fewer matrices.
constexpr int64_t kMaxUnrolledWidth = 16;
constexpr int64_t kMinUnrolledBatch = 32;

bool is_short(const Expr& side) { return side.is_constant() && side.value() >= 1 && side.value() <= kMaxUnrolledSide; }

}  // namespace

Algebra::Algebra(const Arguments& args) : on_gpu_(args.operands()[0].own.type.device.kind != Device::Kind::Cpu) {
  const DType dtype = args.operands()[0].own.type.dtype;
  if (dtype != DType::F32 && dtype != DType::F64) fail(ErrorKind::Unsupported, "eager lacks it for {}", name_of(dtype));
  for (const CallOperand& operand : args.operands()) {
    if (!is_float(operand.own.type.dtype) || operand.own.type.dtype == dtype) continue;
    if (!args.has("atol") && !args.has("rtol")) fail(ErrorKind::Unsupported, "its operands differ in dtype");
  }
}

bool Algebra::unrolls(const Tensor& a, const Expr& width) const {
  if (a.empty() || width == 0 || !is_short(a.size(1)) || !is_short(a.size(2))) return false;
  const bool is_many = !a.size(0).is_constant() || a.size(0).value() >= kMinUnrolledBatch;
  return on_gpu_ || (is_many && likely_extent(width) <= kMaxUnrolledWidth);
}

std::vector<Tensor> Algebra::builtin(const std::string& name, const std::vector<Tensor>& operands,
                                     std::initializer_list<Wanted> results, std::vector<int64_t> options) const {
  Builder& builder = operands[0].builder();
  std::vector<Type> types;
  for (const auto& [rows, columns, dtype] : results) {
    types.push_back({dtype.value_or(operands[0].dtype()), {operands[0].size(0), columns, rows}});
  }
  std::vector<Value> values;
  if (std::ranges::any_of(operands, &Tensor::empty) || std::ranges::all_of(types, &Type::empty)) {
    for (const Type& type : types) values.push_back(builder.constant(Scalar::of_int(type.dtype, 0), type.shape));
  } else if (on_gpu_) {
    fail(ErrorKind::Unsupported, "on a GPU, only Cholesky, LU and QR compile, for fixed sizes of up to {0} by {0}",
         kMaxUnrolledSide);
  } else {
    for (const Tensor& operand : operands) values.push_back(operand.value());
    const op::Library call{.routine = LibraryRoutine::Builtin, .builtin = name, .options = std::move(options)};
    values = builder.graph().add_op(call, values, types, builder.location()).results;
  }
  std::vector<Tensor> tensors;
  tensors.reserve(values.size());
  for (const Value value : values) tensors.push_back(transposed({builder, value}));
  return tensors;
}

Cholesky Algebra::cholesky(const Tensor& a) const {
  if (unrolls(a)) return unrolled_cholesky(a);
  const auto made = builtin("cholesky", {a}, {{a.size(1), a.size(2)}, {1, 1, DType::I32}});
  return {made[0], made[1]};
}

Pivoted Algebra::lu(const Tensor& a) const {
  if (unrolls(a)) return unrolled_lu(a);
  const auto made =
      builtin("lu", {a}, {{a.size(1), a.size(2)}, {min(a.size(1), a.size(2)), 1, DType::I32}, {1, 1, DType::I32}});
  return {made[0], made[1], made[2]};
}

Tensor Algebra::lu_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b, bool transpose) const {
  if (unrolls(factors, b.size(2))) return unrolled_lu_solve(factors, pivots, b, transpose);
  return builtin("lu_solve", {factors, pivots, b}, {{b.size(1), b.size(2)}}, {transpose})[0];
}

Tensor Algebra::pivoted_rows(const Tensor& pivots, const Expr& rows) const {
  if (pivots.empty() || is_short(pivots.size(1))) return unrolled_pivoted_rows(pivots, rows, false);
  return builtin("pivoted_rows", {pivots}, {{rows, 1}})[0];
}

Tensor Algebra::solve_triangular(const Tensor& a, Triangle triangle, const Tensor& b) const {
  if (unrolls(a, b.size(2))) return unrolled_solve_triangular(a, triangle, b);
  return builtin("solve_triangular", {a, b}, {{b.size(1), b.size(2)}}, {triangle.upper, triangle.unit})[0];
}

Pivoted Algebra::ldl(const Tensor& a) const {
  const auto made = builtin("ldl", {a}, {{a.size(1), a.size(2)}, {a.size(1), 1, DType::I32}, {1, 1, DType::I32}});
  return {made[0], made[1], made[2]};
}

Tensor Algebra::ldl_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b) const {
  const auto made = builtin("ldl_solve", {factors, pivots, b}, {{b.size(1), b.size(2)}, {1, 1, DType::I32}});
  check(made[1], eq(made[1], 0), ErrorKind::Runtime, "Pivots given to ldl_solve must be the result of ldl_factor.");
  return made[0];
}

Reflections Algebra::qr(const Tensor& a) const {
  if (unrolls(a)) return unrolled_qr(a);
  const auto made = builtin("qr", {a}, {{a.size(1), a.size(2)}, {min(a.size(1), a.size(2)), 1}});
  return {made[0], made[1]};
}

Tensor Algebra::form_q(const Reflections& q, const Expr& columns) const {
  const Expr rows = q.vectors.size(1);
  if (q.tau.empty() || unrolls(q.vectors)) return apply_q(q, false, identity_like(q.vectors, rows, columns));
  return builtin("form_q", {q.vectors, q.tau}, {{rows, columns}})[0];
}

Tensor Algebra::apply_q(const Reflections& q, bool transpose, const Tensor& c) const {
  if (q.tau.empty()) return c;
  if (unrolls(q.vectors, c.size(2)) && q.tau.size(1).is_constant()) return unrolled_apply_q(q, transpose, c);
  return builtin("apply_q", {q.vectors, q.tau, c}, {{c.size(1), c.size(2)}}, {transpose})[0];
}

Spectrum Algebra::eigh(const Tensor& a, bool upper, Vectors vectors) const {
  const Expr n = a.size(1);
  const auto made = vectors == Vectors::None ? builtin("eigvalsh", {a}, {{n, 1}, {1, 1, DType::I32}}, {upper})
                                             : builtin("eigh", {a}, {{n, 1}, {n, n}, {1, 1, DType::I32}}, {upper});
  check_info(made.back(), "linalg.eigh");
  const Tensor basis = vectors == Vectors::None ? identity_like(a, 0, 0) : made[1];
  return {transposed(made[0]), basis, basis};
}

Spectrum Algebra::svd(const Tensor& a, Vectors vectors) const {
  const Expr count = min(a.size(1), a.size(2));
  const auto side = [&](const Expr& length) { return Wanted{length, vectors == Vectors::Full ? length : count}; };
  const Wanted u = side(a.size(1));
  const Wanted v = side(a.size(2));
  const auto made = vectors == Vectors::None ? builtin("svdvals", {a}, {{count, 1}, {1, 1, DType::I32}})
                                             : builtin("svd", {a}, {{count, 1}, u, v, {1, 1, DType::I32}});
  check_info(made.back(), "linalg.svd");
  if (vectors == Vectors::None) return {transposed(made[0]), identity_like(a, 0, 0), identity_like(a, 0, 0)};
  if (!a.empty()) return {transposed(made[0]), made[1], made[2]};
  return {transposed(made[0]), identity_like(a, u.rows, u.columns), identity_like(a, v.rows, v.columns)};
}

Shape batch_of(const Tensor& x) {
  Shape shape = x.shape();
  if (shape.size() < 2) fail(ErrorKind::Unsupported, "eager needs at least 2 dimensions");
  shape.resize(shape.size() - 2);
  return shape;
}

Tensor as_matrices(const Tensor& x, const Shape& batch) {
  Shape shape = batch;
  shape.insert(shape.end(), {x.size(-2), x.size(-1)});
  return x.expand(shape).reshape({element_count(batch), x.size(-2), x.size(-1)});
}

Tensor as_matrices(const Tensor& x) { return as_matrices(x, batch_of(x)); }

std::vector<Tensor> as_results(const Arguments& args, std::vector<Tensor> tensors) {
  for (size_t k = 0; k < std::min(tensors.size(), args.results().size()); ++k) {
    if (!args.results()[k].empty()) tensors[k] = tensors[k].reshape(args.results()[k].shape);
  }
  return tensors;
}

Tensor transposed(const Tensor& x) { return x.transpose(-1, -2); }

Tensor identity_like(const Tensor& x, const Expr& rows, const Expr& columns) {
  const Tensor diagonal = eq(arange(x.builder(), rows).unsqueeze(1), arange(x.builder(), columns));
  return diagonal.to(x.dtype()).expand({x.size(0), rows, columns});
}

Tensor diagonal_of(const Tensor& x) {
  const Shape shape{x.size(0), min(x.size(1), x.size(2)), 1};
  const Coords dims = dims_of(shape);
  return x.view(shape, {dims[0], dims[1], dims[1]});
}

Tensor symmetric(const Tensor& x) { return where(positions(x, 1) >= positions(x, 2), x, transposed(x)); }

void check_info(const Tensor& info, const std::string& name) {
  struct Failure {
    std::string_view function;
    std::string_view reason;
    ErrorKind kind = ErrorKind::LinAlg;
  };
  static constexpr Failure kFailures[] = {
      {"inv", "A diagonal element is zero, the inversion could not be completed because the input matrix is singular."},
      {"solve", "The solver failed because the input matrix is singular."},
      {"cholesky", "The factorization could not be completed because the input is not positive-definite."},
      {"svd", "The algorithm failed to converge because the input matrix contained non-finite values."},
      {"eig", "The algorithm failed to converge because the input matrix is ill-conditioned or not finite."},
      {"lstsq", "The least squares solution could not be computed because the input matrix does not have full rank."},
      {"_factor", "A pivot is zero, and using it in a solve would result in a division by zero.", ErrorKind::Runtime},
  };
  const auto* failure =
      std::ranges::find_if(kFailures, [&](const Failure& one) { return name.find(one.function) != std::string::npos; });
  if (failure == std::end(kFailures)) fail(ErrorKind::Unsupported, "it checks the result of {}", name);
  check(info, eq(info, 0), failure->kind, fmt::format("{}: {}", name, failure->reason));
}

}  // namespace spotweld::aten
