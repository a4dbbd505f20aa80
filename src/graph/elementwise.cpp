#include "graph/elementwise.h"

#include <algorithm>
#include <array>

namespace spotweld {
namespace {

#define SPOTWELD_ROW(name, text, operands, signature, cost) ArithInfo{text, operands, Signature::signature, cost},
constexpr std::array kArithTable = {SPOTWELD_ELEMENTWISE(SPOTWELD_ROW)};
#undef SPOTWELD_ROW

}  // namespace

const ArithInfo& info(Arith op) { return kArithTable[static_cast<size_t>(op)]; }

std::optional<Arith> parse_arith(std::string_view name) {
  const auto* row = std::ranges::find(kArithTable, name, &ArithInfo::name);
  if (row == kArithTable.end()) return std::nullopt;
  return static_cast<Arith>(row - kArithTable.begin());
}

bool accepts(Arith op, DType operand) {
  switch (info(op).signature) {
    case Signature::Convert:
    case Signature::Choose: return true;
    case Signature::Compare:
    case Signature::Ordered: return !is_half(operand);
    case Signature::Number: return !is_half(operand) && operand != DType::Bool;
    case Signature::Bits: return !is_float(operand);
    case Signature::Integer: return op == Arith::Philox ? operand == DType::I64 : is_integer(operand);
    case Signature::Float:
    case Signature::Split: break;
  }
  return is_float(operand) && !is_half(operand);
}

}  // namespace spotweld
