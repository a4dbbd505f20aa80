// Arithmetic, reductions and scans on Tensors.
#include <algorithm>
#include <utility>

#include "aten/tensor.h"

namespace spotweld::aten {
namespace {

const Tensor& first_tensor(const std::vector<Operand>& operands) {
  const auto found = std::ranges::find_if(operands, [](const Operand& x) { return x.tensor() != nullptr; });
  ensure(found != operands.end(), "a formula of literals alone has no dtype");
  return *found->tensor();
}

std::vector<Value> broadcast_all(const std::vector<Tensor>& tensors) {
  Shape shape;
  for (const Tensor& tensor : tensors) shape = broadcast_shapes(shape, tensor.shape());
  std::vector<Value> values;
  values.reserve(tensors.size());
  for (const Tensor& tensor : tensors) values.push_back(tensor.expand(shape).value());
  return values;
}

Tensor keep_axes(const Tensor& source, Value reduced, const Axes& axes) {
  Shape shape = source.shape();
  for (const int axis : axes) shape[axis] = 1;
  return source.with(reduced).reshape(std::move(shape));
}

// Bool has no Sum or Prod of its own.
op::Reduction for_dtype(op::Reduction kind, DType dtype) {
  if (dtype == DType::Bool && kind == op::Reduction::Sum) return op::Reduction::Max;
  if (dtype == DType::Bool && kind == op::Reduction::Prod) return op::Reduction::Min;
  return kind;
}

}  // namespace

Tensor elementwise(Arith arith, const std::vector<Operand>& operands) {
  const Tensor& like = first_tensor(operands);
  if (!accepts(arith, like.dtype())) {
    fail(ErrorKind::Unsupported, "{} is not defined for {}", info(arith).name, name_of(like.dtype()));
  }
  std::vector<Tensor> tensors;
  for (const Operand& operand : operands) {
    tensors.push_back(literal(like, operand));
    if (tensors.back().dtype() != like.dtype()) {
      fail(ErrorKind::Unsupported, "it mixes {} and {}", name_of(like.dtype()), name_of(tensors.back().dtype()));
    }
  }
  return like.with(like.builder().apply(arith, broadcast_all(tensors)));
}

Tensor where(const Tensor& condition, const Operand& chosen, const Operand& otherwise) {
  const std::vector<Operand> choices = {chosen, otherwise};
  const Tensor& like = first_tensor(choices);
  return like.with(
      like.builder().apply(Arith::Select, broadcast_all({condition, literal(like, chosen), literal(like, otherwise)})));
}

Tensor check(const Tensor& value, const Tensor& ok, ErrorKind kind, const std::string& message) {
  const std::vector<Value> operands = broadcast_all({value, ok});
  return value.with(value.builder().check(operands[0], operands[1], Fault{kind, message}));
}

Tensor operator+(const Operand& a, const Operand& b) {
  return elementwise(first_tensor({a, b}).dtype() == DType::Bool ? Arith::Or : Arith::Add, {a, b});
}
Tensor operator*(const Operand& a, const Operand& b) {
  return elementwise(first_tensor({a, b}).dtype() == DType::Bool ? Arith::And : Arith::Mul, {a, b});
}
Tensor operator-(const Operand& a, const Operand& b) { return elementwise(Arith::Sub, {a, b}); }
Tensor operator/(const Operand& a, const Operand& b) { return elementwise(Arith::Div, {a, b}); }
Tensor operator&(const Operand& a, const Operand& b) { return elementwise(Arith::And, {a, b}); }
Tensor operator|(const Operand& a, const Operand& b) { return elementwise(Arith::Or, {a, b}); }
Tensor operator^(const Operand& a, const Operand& b) { return elementwise(Arith::Xor, {a, b}); }
Tensor operator<<(const Operand& a, const Operand& b) { return elementwise(Arith::Shl, {a, b}); }
Tensor operator>>(const Operand& a, const Operand& b) { return elementwise(Arith::Shr, {a, b}); }
Tensor operator<(const Operand& a, const Operand& b) { return elementwise(Arith::Lt, {a, b}); }
Tensor operator<=(const Operand& a, const Operand& b) { return elementwise(Arith::Le, {a, b}); }
Tensor operator>(const Operand& a, const Operand& b) { return b < a; }
Tensor operator>=(const Operand& a, const Operand& b) { return b <= a; }
Tensor eq(const Operand& a, const Operand& b) { return elementwise(Arith::Eq, {a, b}); }
Tensor ne(const Operand& a, const Operand& b) { return elementwise(Arith::Ne, {a, b}); }
Tensor operator-(const Tensor& x) { return elementwise(Arith::Neg, {x}); }
Tensor operator~(const Tensor& x) { return elementwise(Arith::Not, {x}); }

Tensor minimum(const Operand& a, const Operand& b) { return elementwise(Arith::Min, {b, a}); }
Tensor maximum(const Operand& a, const Operand& b) { return elementwise(Arith::Max, {b, a}); }
Tensor clamp(const Tensor& x, const Operand& low, const Operand& high) { return minimum(maximum(x, low), high); }

Tensor fma(const Operand& a, const Operand& b, const Operand& c) {
  return is_float(first_tensor({a, b, c}).dtype()) ? elementwise(Arith::Fma, {a, b, c}) : a * b + c;
}

Tensor pow(const Operand& base, const Operand& exponent) { return elementwise(Arith::Pow, {base, exponent}); }
Tensor copysign(const Operand& magnitude, const Operand& sign) {
  return elementwise(Arith::CopySign, {magnitude, sign});
}
Tensor abs(const Tensor& x) { return elementwise(Arith::Abs, {x}); }
Tensor floor(const Tensor& x) { return elementwise(Arith::Floor, {x}); }
Tensor sqrt(const Tensor& x) { return elementwise(Arith::Sqrt, {x}); }
Tensor exp(const Tensor& x) { return elementwise(Arith::Exp, {x}); }
Tensor log(const Tensor& x) { return elementwise(Arith::Log, {x}); }
Tensor log1p(const Tensor& x) { return elementwise(Arith::Log1p, {x}); }
Tensor sin(const Tensor& x) { return elementwise(Arith::Sin, {x}); }
Tensor cos(const Tensor& x) { return elementwise(Arith::Cos, {x}); }
Tensor tanh(const Tensor& x) { return elementwise(Arith::Tanh, {x}); }
Tensor is_nan(const Tensor& x) { return ne(x, x); }
Tensor is_infinite(const Tensor& x) { return is_float(x.dtype()) ? eq(abs(x), kInfinity) : ne(x, x); }
Tensor is_finite(const Tensor& x) { return is_float(x.dtype()) ? abs(x) < kInfinity : eq(x, x); }
Tensor sign_bit(const Tensor& x) {
  return (is_float(x.dtype()) ? x.bitcast(integer_of_size(byte_size(x.dtype()))) : x) < 0;
}

Tensor reduce(op::Reduction kind, const Tensor& x, const Axes& axes) {
  if (axes.empty()) return x;
  return keep_axes(x, x.builder().reduce(for_dtype(kind, x.dtype()), x.value(), axes), axes);
}

Tensor sum(const Tensor& x, const Axes& axes) { return reduce(op::Reduction::Sum, x, axes); }
Tensor mean(const Tensor& x, const Axes& axes) { return sum(x, axes) / size_like(x, x.count(axes)); }
Tensor amax(const Tensor& x, const Axes& axes) { return reduce(op::Reduction::Max, x, axes); }
Tensor amin(const Tensor& x, const Axes& axes) { return reduce(op::Reduction::Min, x, axes); }

Extremum arg_reduce(op::Reduction kind, const Tensor& x, const Axes& axes) {
  const auto [value, position] = x.builder().arg_reduce(kind, x.value(), axes);
  return {keep_axes(x, value, axes), keep_axes(x, position, axes)};
}

std::vector<Tensor> scan(const std::vector<Tensor>& sources, int axis, std::vector<Scalar> initial,
                         const Combine& combine) {
  Builder& outer = sources.at(0).builder();
  Graph region;
  Builder inner(region);
  inner.set_location(outer.location());
  const auto inputs = [&](const char* prefix) {
    std::vector<Tensor> tensors;
    tensors.reserve(sources.size());
    for (const Tensor& source : sources) {
      tensors.emplace_back(inner, region.add_input(prefix + std::to_string(tensors.size()), Type{source.dtype()}));
    }
    return tensors;
  };
  const std::vector<Tensor> earlier = inputs("earlier");
  const std::vector<Tensor> later = inputs("later");
  region.set_outputs(broadcast_all(combine(earlier, later)));

  std::vector<Tensor> results;
  for (const Value value : outer.scan(broadcast_all(sources), op::Scan{axis, std::move(initial)}, std::move(region))) {
    results.emplace_back(outer, value);
  }
  return results;
}

Tensor accumulate(op::Reduction kind, const Tensor& x, int axis) {
  kind = for_dtype(kind, x.dtype());
  const Arith step = kind == op::Reduction::Sum    ? Arith::Add
                     : kind == op::Reduction::Prod ? Arith::Mul
                     : kind == op::Reduction::Min  ? Arith::Min
                                                   : Arith::Max;
  const auto combine = [step](const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
    return std::vector{elementwise(step, {a[0], b[0]})};
  };
  return scan({x}, axis, {identity_of(kind, x.dtype())}, combine)[0];
}

Tensor argsort(const Tensor& keys, const op::Sort& sort) {
  return keys.with(keys.builder().sort(keys.widened().value(), sort));
}

Tensor search(const Tensor& boundaries, const Tensor& values, bool right) {
  return values.with(values.builder().search(boundaries.value(), values.value(), right));
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype()) {
    fail(ErrorKind::Runtime, "matrices must have the same dtype, but got {} and {}", name_of(a.dtype()),
         name_of(b.dtype()));
  }
  if (a.dtype() == DType::Bool) fail(ErrorKind::Unsupported, "eager multiplies no bool matrices");
  if (a.size(-1) != b.size(-2)) {
    fail(ErrorKind::Runtime, "shapes {} and {} cannot be multiplied", to_string(a.shape()), to_string(b.shape()));
  }
  const auto leading = [](Shape shape) {
    shape.resize(shape.size() - 2);
    return shape;
  };
  const auto batched = [batch = broadcast_shapes(leading(a.shape()), leading(b.shape()))](const Tensor& x) {
    Shape shape = batch;
    shape.insert(shape.end(), {x.size(-2), x.size(-1)});
    return x.expand(shape).value();
  };
  const Value left = batched(a);
  return a.with(a.builder().matmul(left, batched(b)));
}

}  // namespace spotweld::aten
