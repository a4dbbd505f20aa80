// Operators that move, add up or make complex numbers. Most are their real rule, applied to each part.
#include <numbers>

#include "aten/complex/rules.h"
#include "graph/complex.h"

namespace spotweld::aten::complex {
namespace {

// For an operator that is linear, over the reals, in the arguments `data`.
Results on_each_part(const Arguments& args, std::string_view data) {
  if (!is_complex(args.dtype())) fail(ErrorKind::Unsupported, "it drops an imaginary part");
  const std::vector<Tensor> real = RealCall(args, data, real_part).run();
  const std::vector<Tensor> imag = RealCall(args, data, imaginary_part).run();
  std::vector<Tensor> pairs;
  pairs.reserve(real.size());
  for (size_t k = 0; k < real.size(); ++k) pairs.push_back(join({real[k], imag[k]}));
  return pairs;
}

Rules::Rule linear_in(std::string_view data) {
  return [data](const Arguments& args) { return on_each_part(args, data); };
}

Results scatter_parts(const Arguments& args) {
  require_result_dtype(args, {"self", "src", "source", "values"});
  const std::string reduction = args.text("reduce");
  if (!reduction.empty() && reduction != "add") fail(ErrorKind::Unsupported, "it multiplies complex numbers");
  return on_each_part(args, "self src source values value");
}

// To a real dtype, a number keeps its real part.
Rules::Rule conversion(std::string_view source) {
  return [source](const Arguments& args) -> Results {
    if (is_complex(args.dtype())) return on_each_part(args, fmt::format("self {}", source));
    return RealCall(args, fmt::format("self {}", source), args.dtype() == DType::Bool ? is_nonzero : real_part).run();
  };
}

// "self" gives only a shape, so the result may be real.
Rules::Rule creation(std::string_view data) {
  return [data](const Arguments& args) -> Results {
    if (is_complex(args.dtype())) return on_each_part(args, fmt::format("self {}", data));
    return RealCall(args, "self", real_part).run();
  };
}

Results real_creation(const Arguments& args) {
  const Tensor x = RealCall(args, "self", real_part).run()[0];
  return is_complex(args.dtype()) ? join(from_real(x)) : x;
}

// The two parts share a variance of 1.
Results complex_normal(const Arguments& args) {
  const Tensor draws = creation("")(args).tensors[0];
  return is_complex(args.dtype()) ? join(scaled(split(draws), 1 / std::numbers::sqrt2)) : draws;
}

// The type of the same bytes with a complex number's parts side by side along the last axis.
Type as_floats(const Type& type) {
  Shape shape = type.shape.empty() ? Shape{1} : type.shape;
  if (is_complex(type.dtype)) shape.back() = 2 * shape.back();
  return {part_type(type.dtype), shape};
}

Tensor reinterpret(const Arguments& args) {
  const Type type = as_floats(args.operand("self").own.type);
  const Strided source{args.self().reshape(type.shape), type};
  const std::vector<CallOperand> operands = {{source, source}};
  const std::vector<Type> results = {as_floats(args.results()[0])};
  return apply_rule(args.call().name, args.with(args.call(), operands, results))[0].reshape(
      as_pairs(args.results()[0]).shape);
}

}  // namespace

void add_linear_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add(
      "alias alias_copy detach detach_copy lift_fresh lift_fresh_copy clone expand expand_copy prims.clone view "
      "view_copy _unsafe_view _reshape_copy squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim "
      "squeeze_copy.dims unsqueeze unsqueeze_copy t t_copy transpose.int transpose_copy.int permute permute_copy "
      "slice.Tensor slice_copy.Tensor narrow_copy select.int select_copy.int split.Tensor split_copy.Tensor "
      "unsafe_split.Tensor split_with_sizes split_with_sizes_copy unsafe_split_with_sizes unbind.int unbind_copy.int "
      "diagonal diagonal_copy unfold unfold_copy flip repeat as_strided as_strided_copy _reshape_alias "
      "_reshape_alias_copy roll reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
      "replication_pad2d replication_pad3d diag_embed tril triu index.Tensor _unsafe_index.Tensor masked_select "
      "index_select gather take im2col col2im sum sum.dim_IntList mean mean.dim cumsum",
      linear_in("self"));
  rules.add(
      "prims.view_of prims.reshape prims.squeeze prims.split_dim prims.collapse_view prims.transpose "
      "prims.broadcast_in_dim",
      linear_in("a"));
  rules.add(
      "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward "
      "replication_pad2d_backward replication_pad3d_backward masked_scatter_backward",
      linear_in("self grad_output"));
  rules.add("unfold_backward", linear_in("grad_in"));
  rules.add("embedding", linear_in("weight"));
  rules.add("cat stack", linear_in("tensors"));
  rules.add("where.self", linear_in("self other"));
  rules.add("constant_pad_nd masked_fill.Scalar masked_fill.Tensor", linear_in("self value"));
  rules.add("slice_scatter select_scatter diagonal_scatter as_strided_scatter", linear_in("self src"));
  rules.add(
      "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add index_add index_copy "
      "index_fill.int_Scalar index_fill.int_Tensor index_put _unsafe_index_put _index_put_impl put masked_scatter",
      scatter_parts);

  rules.add("_to_copy", conversion(""));
  rules.add("copy copy_", conversion("src"));
  rules.add("prims.convert_element_type", conversion("a"));
  rules.add("view.dtype view_copy.dtype", reinterpret);
  rules.add("view_as_real view_as_real_copy view_as_complex view_as_complex_copy",
            [](Args args) { return args.self(); });

  rules.add(
      "zeros zeros_like new_zeros zero empty.memory_format empty_like empty_strided empty_permuted new_empty "
      "new_empty_strided rand rand_like",
      creation(""));
  rules.add("full full_like new_full fill.Scalar fill.Tensor scalar_tensor", creation("fill_value value s"));
  rules.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor", creation("start end"));
  rules.add("ones ones_like new_ones eye eye.m", real_creation);
  rules.add("randn randn_like", complex_normal);
}

}  // namespace spotweld::aten::complex
