// Operators that read at indices computed from data.
#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

Tensor nonzero(const Arguments& args) {
  const Shape shape = args.self().shape();
  const Shape flat = {element_count(shape)};
  const Selection found = slices_along(flat, 0, true_positions(args.self(), args.shape()[0]));
  std::vector<Tensor> columns;
  for (const Expr& coordinate : delinearize(dims_of(flat)[0], shape)) {
    columns.push_back(gather(iota(args.builder(), flat, coordinate), found).unsqueeze(1));
  }
  return concat(columns, 1);
}

// x[:, ..., mask], where the mask covers the axes from `axis` on and chooses `count` elements.
Tensor take_where(const Tensor& x, int axis, const Tensor& mask, const Expr& count) {
  const Tensor merged = x.reshape(masked_shape(x.shape(), axis, mask));
  return gather(merged, slices_along(merged.shape(), axis, true_positions(mask, count)));
}

Tensor masked_select(const Arguments& args) {
  const Tensor mask = args.tensor("mask");
  if (mask.dtype() != DType::Bool) fail(ErrorKind::Runtime, "masked_select: expected BoolTensor for mask");
  const Shape shape = broadcast_shapes(args.self().shape(), mask.shape());
  return take_where(args.self().expand(shape), 0, mask.expand(shape), args.shape()[0]);
}

Tensor index(const Arguments& args) {
  const Tensor x = args.self();
  const std::vector<std::optional<Tensor>> indices = args.optional_tensors("indices");
  if (const std::optional<int> axis = masked_axis(indices))
    return take_where(x, *axis, indices[*axis].value(), args.shape()[*axis]);
  return gather(x, subscript(x.shape(), indices, {ErrorKind::Index, true}));
}

Tensor index_select(const Arguments& args) {
  const Tensor x = args.self().at_least_1d();
  const int axis = args.axis("dim", x.rank());
  // Eager has a kernel of its own for axis 1, which raises another class.
  const Bounds bounds{axis == 1 ? ErrorKind::Runtime : ErrorKind::Index};
  return gather(x, slices_along(x.shape(), axis, args.tensor("index").flatten(), bounds));
}

Tensor gather_elements(const Arguments& args) {
  const Tensor x = args.self().at_least_1d();
  const Tensor index = args.tensor("index").at_least_1d();
  return gather(x, elements_along(x.shape(), args.axis("dim", x.rank()), index, {ErrorKind::Runtime}));
}

Tensor masked_scatter(const Arguments& args) {
  require_same_dtype(args.self(), args.tensor("source"));
  const Tensor mask = args.tensor("mask").expand(args.shape()).flatten();
  if (mask.dtype() != DType::Bool) fail(ErrorKind::Runtime, "masked_scatter_ only supports boolean masks");
  const Tensor source = args.tensor("source").flatten();
  const Tensor taken = accumulate(op::Reduction::Sum, mask.to(DType::I64), 0);
  const Tensor values =
      source.empty() ? literal(source, 0) : gather(source, slices_along(source.shape(), 0, taken - 1));
  const Tensor result = where(mask, values, args.self().expand(args.shape()).flatten());
  return check(result, sum(mask.to(DType::I64), {0}) <= size_like(taken, source.count()), ErrorKind::Runtime,
               "Number of elements of source < number of ones in mask")
      .reshape(args.shape());
}

// The chosen elements' gradients, in their order, and then zeros. The others go to a spare place at the end.
Tensor masked_scatter_backward(const Arguments& args) {
  const Tensor gradient = args.tensor("grad_output");
  const Tensor mask = args.tensor("mask").expand(gradient.shape()).flatten();
  const Expr count = element_count(args.shape());
  const Tensor places =
      where(mask, accumulate(op::Reduction::Sum, mask.to(DType::I64), 0) - 1, iota(args.builder(), {}, count));
  const Tensor zeros = literal(gradient, 0).expand({count + 1});
  return scatter(zeros, slices_along(zeros.shape(), 0, places), gradient.flatten())
      .slice(0, 0, count)
      .reshape(args.shape());
}

}  // namespace

void add_gather_rules(Rules& rules) {
  rules.add("index.Tensor _unsafe_index.Tensor", index);
  // The size of these results, and of indexing by a mask, has been read from a count of the mask's true elements.
  rules.add("nonzero", nonzero);
  rules.add("masked_select", masked_select);
  rules.add("index_select", index_select);
  rules.add("gather", gather_elements);
  rules.add("masked_scatter", masked_scatter);
  rules.add("masked_scatter_backward", masked_scatter_backward);
  rules.add("embedding", [](const Arguments& args) {
    const Tensor table = args.tensor("weight");
    return gather(table, slices_along(table.shape(), 0, args.tensor("indices"), {ErrorKind::Index}));
  });
  rules.add("take", [](const Arguments& args) {
    const Tensor x = args.self().flatten();
    return gather(x, slices_along(x.shape(), 0, args.tensor("index"), {ErrorKind::Index, true}));
  });
}

}  // namespace spotweld::aten
