#include "aten/empty_results.h"

#include <algorithm>

namespace spotweld::aten {
namespace {

Expr slice_length(const Tensor& source, int axis) {
  Shape slice = source.shape();
  slice.erase(slice.begin() + axis);
  return element_count(slice);
}

// These operators test each index before they copy its slice, however short that is.
void check_slice_indices(const Tensor& source, int axis, const Tensor& given, ErrorKind kind) {
  const Expr length = slice_length(source, axis);
  if (length.range().lo > 0) return;
  const Tensor index = given.to(DType::I64);
  const Tensor inside = (index >= 0) & (index < size_like(index, source.size(axis)));
  check(index, inside | (size_like(index, length) > 0), kind,
        fmt::format("index is out of bounds for dimension {} with size {}", axis, to_string(source.size(axis))));
}

// No index fits a dimension of size 0. Eager tests each index `uses` times.
void check_has_target(const Expr& size, const Tensor& index, ErrorKind kind, const Expr& uses = 1) {
  if (size != 0) return;
  index.builder().require(index.count() * uses, 0, {kind, "index is out of bounds for a dimension with size 0"});
}

void check_subscripts(const Tensor& source, const std::vector<std::optional<Tensor>>& indices) {
  const auto selects = [](const std::optional<Tensor>& index) {
    return !index || (is_signed(index->dtype()) && !index->empty());
  };
  if (!std::ranges::all_of(indices, selects) || std::ssize(indices) > source.rank()) return;
  for (int axis = 0; const std::optional<Tensor>& index : indices) {
    if (index) check_has_target(source.size(axis), *index, ErrorKind::Index);
    ++axis;
  }
}

}  // namespace

void check_despite_empty_result(const Arguments& args) {
  const std::string& name = args.call().name;
  const auto is = [&](auto... stems) { return (name.starts_with(fmt::format("aten.{}.", stems)) || ...); };
  if (is("embedding", "_embedding_bag", "_embedding_bag_forward_only")) {
    check_slice_indices(args.tensor("weight"), 0, args.tensor("indices"), ErrorKind::Runtime);
  } else if (is("index", "index_put", "_index_put_impl")) {
    check_subscripts(args.self(), args.optional_tensors("indices"));
  } else if (is("put")) {
    check_has_target(args.self().count(), args.tensor("index"), ErrorKind::Index);
  } else if (is("index_select", "index_reduce", "index_add", "index_copy", "index_fill", "scatter", "scatter_add",
                "scatter_reduce")) {
    const Tensor x = args.self().at_least_1d();
    const int axis = args.axis("dim", x.rank());
    const Tensor index = args.tensor("index");
    if (is("index_select")) check_slice_indices(x, axis, index, ErrorKind::Runtime);
    if (is("index_reduce")) check_slice_indices(x, axis, index, ErrorKind::Index);
    if (is("index_add") && x.rank() == 1) check_has_target(x.size(axis), index, ErrorKind::Index);
    if (is("index_copy", "index_fill")) check_has_target(x.size(axis), index, ErrorKind::Index, slice_length(x, axis));
    if (is("scatter", "scatter_add", "scatter_reduce")) check_has_target(x.size(axis), index, ErrorKind::Runtime);
  } else if (name == "aten.pow.Tensor_Scalar" && !is_float(args.dtype())) {
    const Tensor exponent = args.tensor("exponent").to(DType::I64);
    check(exponent, exponent >= 0, ErrorKind::Runtime, "Integers to negative integer powers are not allowed.");
  }
}

}  // namespace spotweld::aten
