// Operators that read at indices computed from data.
#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

Tensor index(const Arguments& args) {
  const Tensor x = args.self();
  const std::vector<std::optional<Tensor>> indices = args.optional_tensors("indices");
  for (const auto& index : indices) {
    if (index && !is_signed(index->dtype())) fail(ErrorKind::Unsupported, "the size of its result depends on a mask");
  }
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
  return check(result, taken.slice(0, mask.count() - 1, 1) <= size_like(taken, source.count()), ErrorKind::Runtime,
               "Number of elements of source < number of ones in mask")
      .reshape(args.shape());
}

}  // namespace

void add_gather_rules(Rules& rules) {
  rules.add("index.Tensor _unsafe_index.Tensor", index);
  rules.add("index_select", index_select);
  rules.add("gather", gather_elements);
  rules.add("masked_scatter", masked_scatter);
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
