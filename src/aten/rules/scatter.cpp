// Operators that write at indices computed from data.
#include <algorithm>

#include "aten/formulas.h"
#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

using op::Reduction;

// `how` is empty for plain stores, or one of eager's names for a reduction.
Tensor scatter_reduce(const Arguments& args, Tensor base, const Selection& selection, const Tensor& updates,
                      const std::string& how) {
  if (how.empty()) return scatter(base, selection, updates);
  const auto [kind, combine] = named_reduction(how);
  const bool include_self = args.integer("include_self", 1) != 0;
  base = base.widened();
  if (!include_self) base = scatter(base, selection, full(args.builder(), identity_of(kind, base.dtype())));
  const Tensor result = scatter(base, selection, updates, combine);
  if (how != "mean") return result;
  const Tensor start = iota(args.builder(), base.shape(), include_self ? 1 : 0);
  const Tensor counts = maximum(scatter(start, selection, literal(start, 1), Arith::Add), 1).to(base.dtype());
  return is_float(base.dtype()) ? result / counts : floor_divide(result, counts, base.dtype());
}

Tensor scatter_elements(const Arguments& args, const std::string& how) {
  const Tensor x = args.self().at_least_1d();
  const Tensor index = args.tensor("index").at_least_1d();
  if (index.empty()) return x;
  Tensor updates = args.has("value") ? args.scalar("value", x.dtype()) : args.tensor("src").at_least_1d();
  require_same_dtype(x, updates);
  for (int axis = 0; axis < updates.rank(); ++axis) updates = updates.slice(axis, 0, index.size(axis));
  const Selection selection = elements_along(x.shape(), args.axis("dim", x.rank()), index, {ErrorKind::Runtime});
  return scatter_reduce(args, x, selection, updates, how);
}

Tensor scatter_slices(const Arguments& args, const Tensor& index, const Tensor& updates, const std::string& how,
                      const Bounds& bounds) {
  const Tensor x = args.self().at_least_1d();
  require_same_dtype(x, updates);
  const Selection selection = slices_along(x.shape(), args.axis("dim", x.rank()), index.flatten(), bounds);
  if (args.has("source") && updates.at_least_1d().shape() != selection.shape()) {
    fail(ErrorKind::Runtime, "the source has shape {}, but the index selects {}", to_string(updates.shape()),
         to_string(selection.shape()));
  }
  return scatter_reduce(args, x, selection, updates, how);
}

Tensor index_add(const Arguments& args) {
  Tensor source = args.tensor("source");
  Tensor index = args.tensor("index").flatten();
  const Tensor alpha = args.scalar("alpha", source.dtype());
  const auto known = alpha.constant();
  const bool plain = known && known->as_float() == 1;
  const int rank = source.rank();
  const int axis = args.axis("dim", rank);
  // In this case eager hands the work to scatter_add, which raises another class.
  const bool delegated = plain && rank > 1 && (axis == 0 || axis == rank - 1) && index.dtype() == DType::I64;
  if (rank > 1 && args.self().size(axis).range().lo == 0 && source.size(axis) == index.count()) {
    const Expr used = index.count() * min(args.self().size(axis), 1);  // Eager checks no index of an empty matrix.
    index = index.slice(0, 0, used);
    source = source.slice(axis, 0, used);
  }
  return scatter_slices(args, index, plain ? source : (source.widened() * alpha.widened()).to(source.dtype()), "add",
                        {delegated ? ErrorKind::Runtime : ErrorKind::Index});
}

// x[:, ..., mask] = values, where the mask covers the axes from `axis` on. The number of chosen elements is not known,
// but each one's rank among them is a running count.
Tensor put_where(const Tensor& x, int axis, const Tensor& mask, Tensor values, bool add) {
  const Shape shape = masked_shape(x.shape(), axis, mask);
  const int rank = static_cast<int>(shape.size());
  while (values.rank() > rank && values.size(0) == 1) values = values.select(0, 0);
  while (values.rank() < rank) values = values.unsqueeze(0);
  const Tensor chosen = mask.to(DType::Bool).flatten();
  const Tensor old = x.reshape(shape);
  const Expr given = values.size(axis);
  Tensor fits = literal(chosen, 1);
  if (given != 1) {
    const Tensor taken = accumulate(Reduction::Sum, chosen.to(DType::I64), 0);
    const Tensor count = size_like(taken, given);
    fits = eq(sum(chosen.to(DType::I64), {0}).select(0, 0), count) | eq(count, 1);
    values = given == 0 ? old : gather(values, slices_along(values.shape(), axis, taken - 1));
  }
  const Tensor updated = add ? (old.widened() + values.widened()).to(x.dtype()) : values;
  const Tensor result = where(chosen.along(axis, rank), updated.expand(shape), old).reshape(x.shape());
  if (given == 1) return result;
  return check(result, fits, ErrorKind::Runtime, "shape mismatch: the values do not match the elements of the mask");
}

Tensor index_put(const Arguments& args) {
  const Tensor x = args.self();
  Tensor values = args.tensor("values");
  const bool add = args.flag("accumulate");
  if (values.count() == 1 && !add) values = values.to(x.dtype());
  require_same_dtype(x, values);
  const std::vector<std::optional<Tensor>> indices = args.optional_tensors("indices");
  if (const std::optional<int> axis = masked_axis(indices))
    return put_where(x, *axis, indices[*axis].value(), values, add);
  const Selection selection = subscript(x.shape(), indices, {ErrorKind::Index, true});
  while (values.rank() > std::ssize(selection.shape()) && values.size(0) == 1) values = values.select(0, 0);
  return scatter(x, selection, values, add ? std::optional(Arith::Add) : std::nullopt);
}

Tensor put(const Arguments& args) {
  const Tensor x = args.self().flatten();
  require_same_dtype(x, args.tensor("source"));
  const Selection selection = slices_along(x.shape(), 0, args.tensor("index").flatten(), {ErrorKind::Index, true});
  return scatter_reduce(args, x, selection, args.tensor("source").flatten(), args.flag("accumulate") ? "add" : "")
      .reshape(args.shape());
}

}  // namespace

void add_scatter_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two",
            [](Args args) { return scatter_elements(args, args.text("reduce")); });
  rules.add("scatter_add", [](Args args) { return scatter_elements(args, "add"); });
  rules.add("index_add", index_add);
  rules.add("index_copy index_reduce", [](Args args) {
    return scatter_slices(args, args.tensor("index"), args.tensor("source"), args.text("reduce"), {ErrorKind::Index});
  });
  rules.add("index_fill.int_Scalar index_fill.int_Tensor", [](Args args) {
    return scatter_slices(args, args.tensor("index"), args.scalar("value", args.dtype()), "", {ErrorKind::Index, true});
  });
  rules.add("index_put _unsafe_index_put _index_put_impl", index_put);
  rules.add("put", put);
}

}  // namespace spotweld::aten
