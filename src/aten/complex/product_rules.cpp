// Matrix products of complex numbers, and the reductions that are not linear.
#include "aten/complex/rules.h"
#include "aten/formulas.h"

namespace spotweld::aten::complex {
namespace {

using Times = Tensor (*)(const Tensor&, const Tensor&);

Tensor matrix_by_vector(const Tensor& a, const Tensor& b) { return matmul(a, b.unsqueeze(1)); }
Tensor outer_product(const Tensor& a, const Tensor& b) { return a.unsqueeze(1) * b; }
Tensor summed_over_batch(const Tensor& a, const Tensor& b) { return sum(matmul(a, b), {0}); }

Tensor inner_product(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape()) fail(ErrorKind::Unsupported, "its vectors may differ in length");
  return sum(a * b, {0});
}

Complex factors_product(const Arguments& args, std::string_view left, std::string_view right, Times times) {
  require_result_dtype(args, {"self", left, right});
  const Complex a = argument(args, left);
  const Complex z = product(args.call().name == "aten.vdot.default" ? conj(a) : a, argument(args, right), times);
  return z.map([&](const Tensor& part) { return part.reshape(args.shape()); });
}

Rules::Rule plain_product(std::string_view right, Times times) {
  return [=](const Arguments& args) { return result(args, factors_product(args, "self", right, times)); };
}

// beta * self + alpha * product. As in BLAS, a beta of zero ignores `self`, NaN included.
Rules::Rule added_product(std::string_view left, std::string_view right, Times times) {
  return [=](const Arguments& args) {
    const Complex z = factors_product(args, left, right, times);
    const Complex term = argument(args, "alpha") * z;
    const Complex beta = argument(args, "beta");
    const Complex addend = beta * argument(args, "self");
    return result(args, choose(is_nonzero(beta), term + addend, term));
  };
}

Complex running_product(const Complex& z, int axis) {
  const DType dtype = z.real.dtype();
  const std::vector<Tensor> parts = scan({z.real, z.imag}, axis, {Scalar::of_int(dtype, 1), Scalar::of_int(dtype, 0)},
                                         [](const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
                                           const Complex both = Complex{a[0], a[1]} * Complex{b[0], b[1]};
                                           return std::vector{both.real, both.imag};
                                         });
  return {parts[0], parts[1]};
}

Complex with_an_axis(const Arguments& args, DType part) {
  return argument(args, "self", part).map([](const Tensor& x) { return x.at_least_1d(); });
}

// The last running product. A one goes in front, for a row without elements.
Tensor whole_product(const Arguments& args) {
  Complex z = with_an_axis(args, part_type(args.dtype()));
  if (!args.has("dim")) z = z.map([](const Tensor& x) { return x.flatten(); });
  const int axis = wrap_axis(args.integer("dim", 0), z.real.rank());
  const Expr length = z.real.size(axis);
  z = {z.real.pad(axis, 1, 0, Scalar::of_int(DType::I64, 1)), z.imag.pad(axis, 1, 0, {})};
  return result(args, running_product(z, axis).map([&](const Tensor& x) { return x.select(axis, length); }));
}

// The variances of the two parts add up.
Rules::Rule complex_spread(bool root) {
  return [root](const Arguments& args) -> Results {
    const Complex z = with_an_axis(args, args.dtype());
    const Axes axes = args.axes("dim", z.real.rank());
    const Moments real = moments(z.real, axes);
    const Moments imag = moments(z.imag, axes);
    const Tensor correction = args.has("correction") ? args.tensor("correction").to(DType::F64) : literal(real.mean, 1);
    const Tensor degrees = maximum(size_like(correction, z.real.count(axes)) - correction, 0);
    const Tensor variance = (real.squares + imag.squares) / degrees;
    return {root ? sqrt(variance) : variance, join({real.mean, imag.mean})};
  };
}

}  // namespace

void add_product_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("mm bmm", plain_product("mat2", matmul));
  rules.add("mv", plain_product("vec", matrix_by_vector));
  rules.add("dot", plain_product("tensor", inner_product));
  rules.add("vdot", plain_product("other", inner_product));
  rules.add("addmm", added_product("mat1", "mat2", matmul));
  rules.add("baddbmm", added_product("batch1", "batch2", matmul));
  rules.add("addbmm", added_product("batch1", "batch2", summed_over_batch));
  rules.add("addmv", added_product("mat", "vec", matrix_by_vector));
  rules.add("addr", added_product("vec1", "vec2", outer_product));

  rules.add("prod prod.dim_int", whole_product);
  rules.add("cumprod", [](Args args) {
    const Complex z = with_an_axis(args, part_type(args.dtype())).to(DType::F64);
    return result(args, running_product(z, args.axis("dim", z.real.rank())));
  });
  rules.add("var.correction var_mean.correction", complex_spread(false));
  rules.add("std.correction std_mean.correction", complex_spread(true));
  rules.add("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype",
            [](Args args) {
              if (is_complex(args.dtype())) fail(ErrorKind::Unsupported, "it gives a norm as a complex number");
              return RealCall(args, "self", [&](const Complex& z) { return magnitude(z.to(args.dtype())); }).run();
            });
}

}  // namespace spotweld::aten::complex
