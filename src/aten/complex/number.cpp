#include "aten/complex/number.h"

namespace spotweld::aten::complex {
namespace {

// The pairs behind two views that differ only in the part that they take.
std::optional<Tensor> viewed_pairs(const Complex& z) {
  const Graph& graph = z.real.builder().graph();
  const Op* first = graph.producer(z.real.value());
  const Op* second = graph.producer(z.imag.value());
  if (first == nullptr || second == nullptr || !first->is<op::View>() || !second->is<op::View>()) return std::nullopt;
  Coords map = first->as<op::View>()->map;
  if (first->operands != second->operands || map.empty() || map.back() != 0) return std::nullopt;
  map.back() = 1;
  if (map != second->as<op::View>()->map) return std::nullopt;
  Shape shape = z.real.shape();
  shape.emplace_back(2);
  map.back() = dims_of(shape).back();
  return z.real.with(first->operands[0]).view(shape, map);
}

}  // namespace

Tensor join(const Complex& z) {
  const Shape shape = broadcast_shapes(z.real.shape(), z.imag.shape());
  const Complex whole = z.map([&](const Tensor& part) { return part.expand(shape); });
  if (const std::optional<Tensor> pairs = viewed_pairs(whole)) return *pairs;
  const Complex columns = whole.map([](const Tensor& part) { return part.unsqueeze(-1); });
  return concat({columns.real, columns.imag}, -1);
}

Complex split(const Tensor& pairs) {
  const Op* producer = pairs.builder().graph().producer(pairs.value());
  const auto* joined = producer != nullptr ? producer->as<op::Concat>() : nullptr;
  if (joined == nullptr || joined->axis != pairs.rank() - 1) return {pairs.select(-1, 0), pairs.select(-1, 1)};
  const Complex columns{pairs.with(producer->operands.front()), pairs.with(producer->operands.back())};
  if (producer->operands.size() != 2 || columns.real.size(-1) != 1) return {pairs.select(-1, 0), pairs.select(-1, 1)};
  return columns.map([](const Tensor& column) { return column.select(-1, 0); });
}

Complex from_real(const Tensor& x) { return {x, literal(x, 0).expand(x.shape())}; }

Complex constant_like(const Complex& like, double real, double imag) {
  return {literal(like.real, real), literal(like.real, imag)};
}

Complex choose(const Tensor& condition, const Complex& chosen, const Complex& otherwise) {
  return {where(condition, chosen.real, otherwise.real), where(condition, chosen.imag, otherwise.imag)};
}

Complex conj(const Complex& z) { return {z.real, -z.imag}; }
Complex operator-(const Complex& z) { return {-z.real, -z.imag}; }
Complex operator+(const Complex& a, const Complex& b) { return {a.real + b.real, a.imag + b.imag}; }
Complex operator-(const Complex& a, const Complex& b) { return {a.real - b.real, a.imag - b.imag}; }
Complex scaled(const Complex& z, const Operand& factor) { return {z.real * factor, z.imag * factor}; }

// With no fused multiply-add, so that a number times its conjugate is real.
Complex product(const Complex& a, const Complex& b, const std::function<Tensor(const Tensor&, const Tensor&)>& times) {
  const Complex by_real = a.map([&](const Tensor& part) { return times(part, b.real); });
  const Complex by_imag = a.map([&](const Tensor& part) { return times(part, b.imag); });
  return {by_real.real - by_imag.imag, by_imag.real + by_real.imag};
}

Complex operator*(const Complex& a, const Complex& b) {
  return product(a, b, [](const Tensor& x, const Tensor& y) { return x * y; });
}

// Smith's method, which divides by the larger part first so that no square overflows.
Complex operator/(const Complex& a, const Complex& b) {
  const Tensor is_flat = abs(b.real) >= abs(b.imag);
  const Tensor larger = where(is_flat, b.real, b.imag);
  const Tensor smaller = where(is_flat, b.imag, b.real);
  const Tensor ratio = smaller / larger;
  const Tensor scale = 1 / fma(smaller, ratio, larger);
  const Complex flat{fma(a.imag, ratio, a.real), fma(-a.real, ratio, a.imag)};
  const Complex steep{fma(a.real, ratio, a.imag), fma(a.imag, ratio, -a.real)};
  const Complex quotient = scaled(choose(is_flat, flat, steep), scale);
  return choose(is_nonzero(b), quotient, scaled(a, kInfinity));
}

Complex reciprocal(const Complex& z) { return constant_like(z, 1) / z; }

Tensor is_nonzero(const Complex& z) { return ne(z.real, 0) | ne(z.imag, 0); }
Tensor magnitude(const Complex& z) { return elementwise(Arith::Hypot, {z.real, z.imag}); }
Tensor angle(const Complex& z) { return elementwise(Arith::Atan2, {z.imag, z.real}); }

}  // namespace spotweld::aten::complex
