// Operators that only rearrange or convert the elements of one tensor. Whether the result shares memory with the
// operand is the call's business, so a view and its copying twin have one rule.
#include <algorithm>

#include "aten/rules.h"
#include "aten/strided.h"

namespace spotweld::aten {
namespace {

Tensor permute(const Tensor& x, const std::vector<int64_t>& axes) {
  Axes order;
  for (const int64_t axis : axes) order.push_back(wrap_axis(axis, x.rank()));
  return x.permute(order);
}

Tensor slice(const Arguments& args) {
  const Tensor x = args.self();
  const int axis = args.axis("dim", x.rank());
  // Only the start of a result with elements can need clamping. A huge step must not overflow an address.
  const Expr first = max(from_the_start(args.size("start", 0), x.size(axis)), 0);
  const Expr length = args.shape()[axis];
  return x.slice(axis, first, length, length == 1 ? 1 : min(args.size("step", 1), x.size(axis).range().hi));
}

Tensor select(const Arguments& args) {
  const Tensor x = args.self();
  const int axis = args.axis("dim", x.rank());
  return x.select(axis, checked_index(args.builder(), args.size("index"), x.size(axis)));
}

Results split(const Arguments& args) {
  const Tensor x = args.self();
  const int axis = args.axis("dim", x.rank());
  std::vector<Tensor> parts;
  Expr start = 0;
  for (const Type& part : args.results()) {
    const Expr length = part.rank() == x.rank() ? part.shape[axis] : 1;
    parts.push_back(x.slice(axis, start, length));
    start = start + length;
  }
  return parts;
}

Tensor diagonal(const Arguments& args) {
  const Tensor x = args.self();
  const int row = args.axis("dim1", x.rank());
  const int column = args.axis("dim2", x.rank());
  const int64_t offset = args.integer("offset");
  const Coords coords = dims_of(args.shape());
  Coords map;
  size_t next = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool along = axis == row || axis == column;
    map.push_back(along ? coords.back() + std::max<int64_t>(axis == row ? -offset : offset, 0) : coords[next++]);
  }
  return x.view(args.shape(), map);
}

Tensor unfold(const Arguments& args) {
  const Tensor x = args.self();
  if (x.rank() == 0) return x;
  const int axis = args.axis("dimension", x.rank());
  Coords map = dims_of(args.shape());
  map[axis] = map[axis] * args.integer("step") + map.back();
  map.pop_back();
  return x.view(args.shape(), map);
}

Tensor flip(const Arguments& args) {
  Tensor x = args.self().at_least_1d();
  for (const int64_t given : args.integers("dims")) {
    const int axis = wrap_axis(given, x.rank());
    x = x.slice(axis, x.size(axis) - 1, x.size(axis), -1);
  }
  return x;
}

Tensor repeat(const Arguments& args) {
  const Tensor x = args.self();
  const Coords coords = dims_of(args.shape());
  Coords map(coords.end() - x.rank(), coords.end());
  for (int axis = 0; axis < x.rank(); ++axis) map[axis] = mod(map[axis], x.size(axis));
  return x.view(args.shape(), map);
}

Tensor broadcast_in_dim(const Arguments& args) {
  const Tensor x = args.tensor("a");
  const std::vector<int64_t> axes = args.integers("broadcast_dimensions");
  Shape shape(args.shape().size(), 1);
  for (int k = 0; k < x.rank(); ++k) shape[axes[k]] = x.size(k);
  return x.reshape(shape).expand(args.shape());
}

Tensor as_strided(const Arguments& args) {
  const CallOperand& self = args.operand("self");
  const Expr offset = args.size("storage_offset", layout_of(self.own.type).offset);
  const Strided& memory = self.root.type.dtype == self.own.type.dtype ? self.root : self.own;
  return read_strided(memory, args.shape(), Layout{args.sizes("stride"), offset});
}

// Reinterprets bytes. Where the sizes differ, the last axis splits into little-endian pieces, or joins them.
Tensor view_as_dtype(const Arguments& args) {
  const Tensor x = args.self();
  const int64_t from = byte_size(x.dtype());
  const int64_t to = byte_size(args.dtype());
  if (args.dtype() == x.dtype()) return x;
  if (args.dtype() == DType::Bool) fail(ErrorKind::Unsupported, "it may make bools that are neither 0 nor 1");
  const Tensor bits = x.dtype() == DType::Bool ? x.to(DType::I8) : x.bitcast(integer_of_size(from));
  const DType result = integer_of_size(to);
  if (from == to) return bits.bitcast(args.dtype());
  if (from > to) {
    const Tensor shifts = (arange(args.builder(), from / to) * (8 * to)).to(bits.dtype());
    return (bits.unsqueeze(-1) >> shifts).to(result).reshape(args.shape()).bitcast(args.dtype());
  }
  Tensor joined = full(args.builder(), Scalar::of_int(result, 0));
  for (int64_t k = 0; k < to / from; ++k) {
    const Tensor piece = bits.slice(-1, k, args.shape().back(), to / from).to(result);
    joined = joined | ((piece & ((int64_t{1} << (8 * from)) - 1)) << (8 * from * k));
  }
  return joined.bitcast(args.dtype());
}

}  // namespace

void add_view_rules(Rules& rules) {
  using Args = const Arguments&;
  rules.add(
      "alias alias_copy detach detach_copy lift_fresh lift_fresh_copy clone _to_copy expand expand_copy "
      "prims.clone",
      [](Args args) { return args.self(); });
  rules.add(
      "view view_copy _unsafe_view _reshape_copy squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim "
      "squeeze_copy.dims unsqueeze unsqueeze_copy",
      [](Args args) { return args.self().reshape(args.shape()); });
  rules.add("prims.convert_element_type prims.view_of prims.reshape prims.squeeze prims.split_dim prims.collapse_view",
            [](Args args) { return args.tensor("a").reshape(args.shape()); });
  rules.add("copy copy_", [](Args args) { return args.tensor("src").to(args.dtype()).expand(args.shape()); });
  rules.add("t t_copy", [](Args args) { return args.self().transpose(0, -1); });
  rules.add("transpose.int transpose_copy.int", [](Args args) {
    const Tensor x = args.self();
    return x.transpose(args.axis("dim0", x.rank()), args.axis("dim1", x.rank()));
  });
  rules.add("permute permute_copy", [](Args args) { return permute(args.self(), args.integers("dims")); });
  rules.add("prims.transpose", [](Args args) { return permute(args.tensor("a"), args.integers("permutation")); });
  rules.add("prims.broadcast_in_dim", broadcast_in_dim);
  rules.add("slice.Tensor slice_copy.Tensor narrow_copy", slice);
  rules.add("select.int select_copy.int", select);
  rules.add(
      "split.Tensor split_copy.Tensor unsafe_split.Tensor split_with_sizes split_with_sizes_copy "
      "unsafe_split_with_sizes unbind.int unbind_copy.int",
      split);
  rules.add("diagonal diagonal_copy", diagonal);
  rules.add("unfold unfold_copy", unfold);
  rules.add("flip", flip);
  rules.add("repeat", repeat);
  rules.add("as_strided as_strided_copy _reshape_alias _reshape_alias_copy", as_strided);
  rules.add("view.dtype view_copy.dtype", view_as_dtype);
  // Tracing has already checked it, and programs are specific to their arguments' metadata.
  rules.add("_assert_tensor_metadata", [](Args) { return std::vector<Tensor>{}; });
}

}  // namespace spotweld::aten
