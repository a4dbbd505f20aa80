// Matrix products.
#include "aten/formulas.h"
#include "aten/rules.h"

namespace spotweld::aten {
namespace {

bool is_known(const Tensor& x, double value) {
  const auto known = x.constant();
  return known && known->as_float() == value;
}

// beta * self + alpha * product. As in BLAS, a beta of zero ignores `self`, NaN included.
Tensor add_product(const Arguments& args, const Tensor& product, DType factors) {
  const Tensor alpha = args.scalar("alpha", factors).widened();
  const Tensor beta = args.scalar("beta", factors).widened();
  const Tensor scaled = is_known(alpha, 1) ? product : product * alpha;
  if (is_known(beta, 0)) return scaled;
  const Tensor addend = args.promoted("self");
  if (is_known(beta, 1)) return scaled + addend;
  return scaled + (beta.constant() ? addend * beta : where(eq(beta, 0), 0, addend * beta));
}

// Eager converts the factors to the result's dtype only where an operand is a vector.
Tensor add_product(const Arguments& args, const Tensor& product) {
  return add_product(args, product, arithmetic_type(args.dtype()));
}

Rules::Rule accumulating(std::string_view left, std::string_view right) {
  return [left, right](const Arguments& args) {
    require_same_dtype(args.self(), args.tensor(left));
    return add_product(args, matmul(args.tensor(left), args.tensor(right)));
  };
}

Tensor times_vector(const Tensor& matrix, const Tensor& vector) {
  require_same_dtype(matrix, vector);
  if (matrix.rank() == 2 && is_float(matrix.dtype())) return matmul(matrix, vector.unsqueeze(1)).select(-1, 0);
  return sum(matrix.widened() * vector.widened(), {matrix.rank() - 1}).select(-1, 0);
}

// The sum over a batch of products is one product with a longer inner axis.
Tensor sum_of_products(const Arguments& args) {
  const Tensor a = args.tensor("batch1");
  const Tensor b = args.tensor("batch2");
  const Expr inner = a.size(0) * a.size(2);
  return add_product(args, matmul(a.transpose(0, 1).reshape({a.size(1), inner}), b.reshape({inner, b.size(2)})));
}

}  // namespace

void add_matmul_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("mm bmm", [](Args args) { return matmul(args.self(), args.tensor("mat2")); });
  rules.add("_int_mm", [](Args args) { return matmul(args.promoted("self"), args.promoted("mat2")); });
  rules.add("addmm", accumulating("mat1", "mat2"));
  rules.add("baddbmm", accumulating("batch1", "batch2"));
  rules.add("addbmm", sum_of_products);
  rules.add("mv", [](Args args) { return times_vector(args.self(), args.tensor("vec")); });
  rules.add("addmv", [](Args args) {
    return add_product(args, times_vector(args.tensor("mat"), args.tensor("vec")), args.dtype());
  });
  rules.add("addr", [](Args args) {
    return add_product(args, args.promoted("vec1").unsqueeze(1) * args.promoted("vec2"), args.dtype());
  });
  rules.add("dot", [](Args args) { return times_vector(args.self(), args.tensor("tensor")); });
  rules.add("vdot", [](Args args) { return times_vector(args.self(), args.tensor("other")); });
}

}  // namespace spotweld::aten
