// Shapes, views and constants of Tensors.
#include "aten/tensor.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace spotweld::aten {

Axes axis_range(int first, int last) {
  Axes axes(std::max(last - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

int wrap_axis(int64_t axis, int rank) {
  const int limit = std::max(rank, 1);
  if (axis < -limit || axis >= limit) {
    fail(ErrorKind::Index, "Dimension out of range (expected to be in range of [{}, {}], but got {})", -limit,
         limit - 1, axis);
  }
  return static_cast<int>(axis < 0 ? axis + limit : axis);
}

bool may_equal(const Expr& a, const Expr& b) {
  const Range difference = (a - b).range();
  return difference.lo <= 0 && difference.hi >= 0;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape shape = a;
  for (size_t k = 0; k < b.size(); ++k) {
    Expr& size = shape[a.size() - b.size() + k];
    if (size == 1) size = b[k];
    if (b[k] != 1 && !may_equal(b[k], size)) {
      fail(ErrorKind::Runtime, "shapes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return shape;
}

Expr Tensor::count(const Axes& axes) const {
  Expr product = 1;
  for (const int axis : axes) product = product * size(axis);
  return product;
}

std::optional<Scalar> Tensor::constant() const {
  const Op* producer = builder_->graph().producer(value_);
  if (producer == nullptr || !producer->is<op::Constant>()) return std::nullopt;
  return producer->as<op::Constant>()->value;
}

Tensor Tensor::to(DType target) const {
  if (target == dtype()) return *this;
  if (const auto known = constant()) return full(*builder_, known->cast(target), shape());
  return with(builder_->cast(value_, target));
}

Tensor Tensor::bitcast(DType target) const {
  return target == dtype() ? *this : with(builder_->bitcast(value_, target));
}

Tensor Tensor::view(Shape shape, Coords map) const {
  return with(builder_->view(value_, std::move(shape), std::move(map)));
}

Tensor Tensor::remap(int axis, const Expr& size, const std::function<Expr(const Expr&)>& source) const {
  axis = wrap_axis(axis, rank());
  Shape result = shape();
  result[axis] = size;

  Coords map = dims_of(result);
  map[axis] = source(map[axis]);
  return view(std::move(result), std::move(map));
}

Tensor Tensor::reshape(Shape target) const {
  if (target == shape()) return *this;
  if (element_count(target) != count()) {
    const Fault fault{ErrorKind::Runtime,
                      fmt::format("shape {} is invalid for input of size {}", to_string(target), to_string(count()))};
    if (!may_equal(element_count(target), count())) throw Error(fault.kind, fault.message);
    builder_->require_equal(element_count(target), count(), fault);
  }
  return with(builder_->reshape(value_, std::move(target)));
}

Tensor Tensor::expand(const Shape& target) const {
  if (target == shape()) return *this;
  const Shape own = shape();
  const auto fault = [&] {
    return Fault{ErrorKind::Runtime,
                 fmt::format("shape {} cannot be expanded to {}", to_string(own), to_string(target))};
  };
  if (broadcast_shapes(own, target).size() != target.size()) throw Error(ErrorKind::Runtime, fault().message);
  Coords map = dims_of(target);
  map.erase(map.begin(), map.end() - rank());
  for (int k = 0; k < rank(); ++k) {
    const Expr& size = target.end()[k - rank()];
    if (own[k] == 1) {
      map[k] = 0;
    } else if (own[k] != size) {
      builder_->require_equal(own[k], size, fault());
    }
  }
  if (const auto known = constant()) return full(*builder_, *known, target);
  return view(target, std::move(map));
}

Tensor Tensor::permute(const Axes& order) const { return with(builder_->permute(value_, order)); }

Tensor Tensor::transpose(int first, int second) const {
  if (rank() == 0) return *this;
  Axes order = axis_range(0, rank());
  std::swap(order[wrap_axis(first, rank())], order[wrap_axis(second, rank())]);
  return permute(order);
}

Tensor Tensor::move_axis(int from, int to) const {
  from = wrap_axis(from, rank());
  Axes order = axis_range(0, rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + wrap_axis(to, rank()), from);
  return permute(order);
}

Tensor Tensor::unsqueeze(int axis) const {
  Shape result = shape();
  result.insert(result.begin() + wrap_axis(axis, rank() + 1), 1);
  return reshape(std::move(result));
}

// Constants are the verifier's business. Nothing is read for a result without `elements`.
void Tensor::require_inside(int axis, const Expr& first, const Expr& last, const Expr& elements) const {
  const Expr extent = size(axis);
  if (extent.is_constant() && first.is_constant() && last.is_constant()) return;
  const Fault fault{ErrorKind::Runtime, fmt::format("a slice leaves dimension {} of {}", axis, to_string(shape()))};
  if (!always_at_most(0, first)) builder_->require(0, max(first, -elements), fault);
  if (!always_at_most(last, extent - 1)) builder_->require(0, max(extent - 1 - last, -elements), fault);
}

Tensor Tensor::slice(int axis, const Expr& start, const Expr& length, const Expr& step) const {
  const Expr end = start + (length - 1) * step;
  const bool backwards = step.range().hi < 0;
  require_inside(axis, backwards ? end : start, backwards ? start : end, length);
  return remap(axis, length, [&](const Expr& i) { return start + i * step; });
}

Tensor Tensor::select(int axis, const Expr& position) const {
  axis = wrap_axis(axis, rank());
  Shape result = shape();
  result.erase(result.begin() + axis);
  require_inside(axis, position, position, element_count(result));
  Coords map = dims_of(result);
  map.insert(map.begin() + axis, position);
  return view(std::move(result), std::move(map));
}

Tensor Tensor::along(int axis, int result_rank) const {
  const Shape own = shape();
  Shape result(wrap_axis(axis, result_rank), 1);
  result.insert(result.end(), own.begin(), own.end());
  result.resize(result_rank, 1);
  return reshape(std::move(result));
}

Tensor Tensor::pad(const std::vector<Expr>& before, const std::vector<Expr>& after, const Scalar& fill) const {
  const std::vector<Expr> none(rank(), 0);
  if (before == none && after == none) return *this;
  return with(builder_->pad(value_, before, after, fill.cast(dtype())));
}

Tensor Tensor::pad(int axis, const Expr& before, const Expr& after, const Scalar& fill) const {
  std::vector<Expr> befores(rank(), 0);
  std::vector<Expr> afters(rank(), 0);
  befores[wrap_axis(axis, rank())] = before;
  afters[wrap_axis(axis, rank())] = after;
  return pad(befores, afters, fill);
}

Tensor Tensor::never_empty() const {
  std::vector<Expr> spare = shape();
  for (Expr& size : spare) size = max(1 - size, 0);
  return pad(std::vector<Expr>(rank(), 0), spare, Scalar::of_int(dtype(), 0));
}

Tensor Operand::materialize(Builder& builder, DType literal_dtype) const {
  return tensor() != nullptr ? *tensor() : full(builder, std::get<Scalar>(value_).cast(literal_dtype));
}

Tensor full(Builder& builder, const Scalar& value, Shape shape) {
  return {builder, builder.constant(value, std::move(shape))};
}

Tensor literal(const Tensor& like, const Operand& value) { return value.materialize(like.builder(), like.dtype()); }

Tensor iota(Builder& builder, Shape shape, const Expr& value) {
  if (value.is_constant()) return full(builder, Scalar::of_int(DType::I64, value.value()), std::move(shape));
  return {builder, builder.iota(std::move(shape), value)};
}

Tensor arange(Builder& builder, const Expr& length) {
  return iota(builder, {length}, length == 0 ? Expr(0) : Expr::counter(VarKind::Dim, 0, length));
}

Tensor positions(const Tensor& x, int axis) { return arange(x.builder(), x.size(axis)).along(axis, x.rank()); }

Tensor size_like(const Tensor& like, const Expr& size) { return iota(like.builder(), {}, size).to(like.dtype()); }

Tensor concat(const std::vector<Tensor>& parts, int axis) {
  std::vector<Value> values;
  const Tensor& first = parts.at(0);
  for (const Tensor& part : parts) {
    if (part.size(axis) == 0) continue;
    Shape shape = first.shape();
    shape[wrap_axis(axis, first.rank())] = part.size(axis);
    values.push_back(part.expand(shape).value());
  }
  if (values.size() <= 1) return values.empty() ? first : first.with(values[0]);
  return first.with(first.builder().concat(values, wrap_axis(axis, first.rank())));
}

}  // namespace spotweld::aten
