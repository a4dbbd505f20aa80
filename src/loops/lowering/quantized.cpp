// Lowers the quantisation of activations, and their products with quantised weights.
#include <numeric>

#include "loops/lowering/rules.h"

namespace spotweld::loops {

void lower_quantize(Lowering& lowering, const Op& op) {
  const Shape& shape = lowering.graph().type(op.operands[0]).shape;
  Draft draft = lowering.draft();
  draft.note(op.location);
  BodyBuilder& builder = draft.builder();
  const Coords coords = draft.loops(shape, std::vector{static_cast<int>(shape.size()) - 1});
  const Id codes = builder.add({ins::Quantize{}, DType::I8, {draft.element(op.operands[0], coords)}});
  for (int number = 0; const Value result : op.results) {
    const Type& type = lowering.graph().type(result);
    std::vector<int> row_major(type.rank());
    std::iota(row_major.begin(), row_major.end(), 0);
    const Home& home = lowering.home(result) = lowering.temporary(type, row_major, lowering.residence(result).constant);
    builder.store(home.buffer, home.at(coords),
                  number == 0 ? codes : builder.add({ins::Result{number}, type.dtype, {codes}}));
    ++number;
  }
  lowering.emit(draft);
}

// The row is the groups, and then the elements of one.
void lower_quantized_dot(Lowering& lowering, const Op& op) {
  const op::QuantizedDot& dot = *op.as<op::QuantizedDot>();
  ensure(dot.tile.has_value(), "a quantised product is given a tile before lowering");
  const Value result = op.results[0];
  const Shape& shape = lowering.graph().type(op.operands[0]).shape;
  Draft draft = lowering.draft();
  draft.note(op.location);
  draft.kernel.tile = dot.tile;
  BodyBuilder& builder = draft.builder();
  const Coords outer = draft.parallel_loops(lowering.graph().type(result).shape);
  Coords at = outer;
  for (const Expr& coordinate : draft.row_loops({shape.begin() + std::ssize(outer), shape.end()}))
    at.push_back(coordinate);
  const Id code = draft.element(op.operands[0], at);
  at.back() = mod(at.back(), shape.back().value() * dot.bits / 8);
  const Id weight = draft.element(op.operands[1], at);
  at.pop_back();
  const bool scaled = op.operands.size() > 3;
  Id sum =
      builder.add({ins::ByteProduct{dot.bits, scaled}, DType::I32, {code, weight, draft.element(op.operands[2], at)}});
  if (scaled) {
    const Id term = builder.apply(Arith::Mul, DType::F32,
                                  {builder.apply(Arith::Cast, DType::F32, {sum}), draft.element(op.operands[4], at)});
    sum = builder.add({ins::Reduce{op::Reduction::Dot}, DType::F32, {term, draft.element(op.operands[3], at)}});
  } else {
    sum = builder.add({ins::Reduce{op::Reduction::Sum}, DType::I32, {sum}});
  }
  lowering.home(result) = lowering.choose_home(result, draft, outer);
  lowering.finish(draft, lowering.home(result), outer, sum);
}

}  // namespace spotweld::loops
