// Operators that assemble a tensor from pieces whose places are known when compiling.
#include <algorithm>

#include "aten/rules.h"
#include "aten/strided.h"

namespace spotweld::aten {
namespace {

Tensor join(const Arguments& args, bool new_axis) {
  const int axis = args.axis("dim", static_cast<int>(args.shape().size()));
  std::vector<Tensor> parts;
  for (const Tensor& part : args.tensors("tensors")) {
    if (!new_axis && part.rank() == 1 && part.empty()) continue;  // It fits any shape.
    parts.push_back((new_axis ? part.unsqueeze(axis) : part).to(args.dtype()));
  }
  return concat(parts, axis);
}

Tensor roll_axis(const Tensor& x, int axis, const Expr& shift) {
  const Expr tail = mod(shift, x.size(axis));
  const Expr head = x.size(axis) - tail;
  return concat({x.slice(axis, head, tail), x.slice(axis, 0, head)}, axis);
}

Tensor roll(const Arguments& args) {
  const std::vector<Expr> shifts = args.sizes("shifts");
  const std::vector<int64_t> axes = args.integers("dims");
  if (shifts.size() != std::max<size_t>(axes.size(), 1)) fail(ErrorKind::Runtime, "shifts and dimensions must align");
  if (axes.empty()) return roll_axis(args.self().flatten(), 0, shifts[0]).reshape(args.shape());
  Tensor x = args.self().at_least_1d();
  for (size_t k = 0; k < axes.size(); ++k) x = roll_axis(x, wrap_axis(axes[k], x.rank()), shifts[k]);
  return x;
}

Tensor pad_with_constant(const Arguments& args) {
  const Tensor x = args.self();
  const std::vector<Expr> amounts = args.sizes("pad");
  std::vector<Expr> before(x.rank(), 0);
  std::vector<Expr> after(x.rank(), 0);
  for (size_t k = 0; k < amounts.size() / 2; ++k) {
    before[x.rank() - 1 - k] = amounts[2 * k];
    after[x.rank() - 1 - k] = amounts[2 * k + 1];
  }
  const bool only_crops = std::ranges::all_of(amounts, [](const Expr& amount) { return always_at_most(amount, 0); });
  const Tensor fill = only_crops ? literal(x, 0) : args.scalar("value", x.dtype());
  if (const auto known = fill.constant()) return x.pad(before, after, *known);
  const Tensor inside = full(args.builder(), Scalar::of_int(DType::Bool, 1), x.shape()).pad(before, after, {});
  return where(inside, x.pad(before, after, {}), fill);
}

// `source` gives, for a coordinate that may lie outside [0, last], the one to read.
Rules::Rule pad_from_inside(Expr (*source)(const Expr& coordinate, const Expr& last)) {
  return [source](const Arguments& args) {
    Tensor x = args.self();
    const std::vector<Expr> amounts = args.sizes("padding");
    for (int k = 0; k < std::ssize(amounts) / 2; ++k) {
      const int axis = x.rank() - 1 - k;
      const Expr last = x.size(axis) - 1;
      const Expr& before = amounts[2 * static_cast<size_t>(k)];
      x = x.remap(axis, args.shape()[axis], [&](const Expr& i) { return clamp(source(i - before, last), 0, last); });
    }
    return x;
  };
}

Expr reflected(const Expr& i, const Expr& last) { return min(max(i, -i), 2 * last - i); }
Expr replicated(const Expr& i, const Expr& /*last*/) { return i; }

// `x` with every `step`th slice from `start` on replaced by those of `values`.
Tensor replace_slices(const Tensor& x, const Tensor& values, int axis, const Expr& start, int64_t step) {
  const Expr length = values.size(axis);
  if (length == 0) return x;
  const Expr end = start + (length == 1 ? Expr(1) : max((length - 1) * step + 1, 0));
  Tensor middle = values.to(x.dtype());
  if (length != 1 && step != 1) {
    const Tensor old = x.slice(axis, start, end - start);
    const Expr phase = mod(dims_of(old.shape())[axis], step);
    const Tensor spread = middle.remap(axis, end - start, [&](const Expr& i) { return floor_div(i, step); });
    middle = where(eq(iota(x.builder(), old.shape(), phase), 0), spread, old);
  }
  return concat({x.slice(axis, 0, start), middle, x.slice(axis, end, x.size(axis) - end)}, axis);
}

Expr clamped_position(const Expr& position, const Expr& size) { return clamp(from_the_start(position, size), 0, size); }

Tensor with_shape(const Tensor& source, const Shape& shape) {
  const auto fits = [](const Expr& own, const Expr& size) { return own == size || (own != 1 && may_equal(own, size)); };
  if (!std::ranges::equal(source.shape(), shape, fits)) {
    fail(ErrorKind::Runtime, "expected src to have a size equal to the slice of self. src size = {}, slice size = {}",
         to_string(source.shape()), to_string(shape));
  }
  return source.expand(shape);
}

Tensor slice_scatter(const Arguments& args) {
  const Tensor x = args.self();
  const Tensor values = args.tensor("src");
  const int axis = args.axis("dim", x.rank());
  const Expr start = clamped_position(args.size("start", 0), x.size(axis));
  const Expr end = args.has("end") ? clamped_position(args.size("end"), x.size(axis)) : x.size(axis);
  const int64_t step = std::min(args.integer("step"), x.size(axis).range().hi);
  if (step <= 0) fail(ErrorKind::Runtime, "slice step must be positive");
  Shape shape = x.shape();
  shape[axis] = ceil_div(max(end - start, 0), step);
  if (!shape[axis].is_constant() && values.rank() == x.rank()) {  // The source says the same more simply.
    args.builder().require_equal(shape[axis], values.size(axis), {ErrorKind::Runtime, "src does not fit the slice"});
    shape[axis] = values.size(axis);
  }
  return replace_slices(x, with_shape(values, shape), axis, start, step);
}

Tensor select_scatter(const Arguments& args) {
  const Tensor x = args.self();
  const int axis = args.axis("dim", x.rank());
  const Expr index = checked_index(args.builder(), args.size("index"), x.size(axis));
  return replace_slices(x, with_shape(args.tensor("src"), x.select(axis, 0).shape()).unsqueeze(axis), axis, index, 1);
}

// `x` with a diagonal replaced by `values`, whose last axis runs along it.
Tensor replace_diagonal(const Arguments& args, const Tensor& x, const Tensor& values) {
  if (values.empty()) return x;
  const int row = args.axis("dim1", x.rank());
  const int column = args.axis("dim2", x.rank());
  const int64_t offset = args.integer("offset");
  const Coords coords = dims_of(x.shape());
  Coords map;
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == row || axis == column) continue;
    map.push_back(coords[axis]);
    shape.push_back(x.size(axis));
  }
  const Expr length = min(x.size(row) + std::min<int64_t>(offset, 0), x.size(column) - std::max<int64_t>(offset, 0));
  shape.push_back(max(length, 0));
  const Tensor diagonal = with_shape(values, shape).to(x.dtype()).never_empty();
  map.push_back(min(coords[offset >= 0 ? row : column], diagonal.size(-1) - 1));
  return where(eq(positions(x, column) - positions(x, row), offset), diagonal.view(x.shape(), map), x);
}

Tensor as_strided_scatter(const Arguments& args) {
  const Strided& self = args.operand("self").own;
  const Layout layout{args.sizes("stride"), args.size("storage_offset", layout_of(self.type).offset)};
  return write_strided(self, with_shape(args.tensor("src"), args.sizes("size")).to(args.dtype()), layout);
}

Tensor triangle(const Arguments& args, bool upper) {
  const Tensor x = args.self();
  const Tensor distance = positions(x, -1) - positions(x, -2);
  const Tensor diagonal = args.tensor("diagonal");
  return where(upper ? distance >= diagonal : distance <= diagonal, x, 0);
}

}  // namespace

void add_assembly_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add("cat", [](Args args) { return join(args, false); });
  rules.add("stack", [](Args args) { return join(args, true); });
  rules.add("roll", roll);
  rules.add("constant_pad_nd", pad_with_constant);
  rules.add("reflection_pad1d reflection_pad2d reflection_pad3d", pad_from_inside(reflected));
  rules.add("replication_pad1d replication_pad2d replication_pad3d", pad_from_inside(replicated));
  rules.add("slice_scatter", slice_scatter);
  rules.add("select_scatter", select_scatter);
  rules.add("diagonal_scatter", [](Args args) { return replace_diagonal(args, args.self(), args.tensor("src")); });
  rules.add("diag_embed", [](Args args) {
    return replace_diagonal(args, literal(args.self(), 0).expand(args.shape()), args.self());
  });
  rules.add("as_strided_scatter", as_strided_scatter);
  rules.add("tril", [](Args args) { return triangle(args, false); });
  rules.add("triu", [](Args args) { return triangle(args, true); });
}

}  // namespace spotweld::aten
