#include "loops/body_builder.h"

#include <algorithm>

#include "loops/analysis.h"
#include "loops/bounds.h"
#include "support/hash.h"

namespace spotweld::loops {
namespace {

uint64_t hash_of(const Instr& instr) {
  uint64_t hash = hash_combine(hash_combine(instr.kind.index(), instr.index.hash()), instr.buffer);
  if (const auto* constant = instr.as<ins::Constant>()) hash = hash_combine(hash, constant->value.bits());
  for (const Id operand : instr.operands) hash = hash_combine(hash, operand);
  return hash_combine(hash, instr.mask);
}

// `instr` with its inputs renumbered, and its variables replaced.
Instr translated(Instr instr, const std::vector<Id>& ids, const Substitution& variables) {
  for (Id& operand : instr.operands) operand = ids[operand];
  if (instr.mask != kNoMask) instr.mask = ids[instr.mask];
  instr.index = substitute(instr.index, variables);
  return instr;
}

}  // namespace

Id BodyBuilder::add(Instr instr) {
  if (const auto simpler = simplify(instr)) return *simpler;
  instr.bounds = bounds_of(instr, body_);
  const uint64_t hash = hash_of(instr);
  if (!instr.is<ins::Store>()) {
    for (auto [entry, end] = by_hash_.equal_range(hash); entry != end; ++entry) {
      if (body_[entry->second] == instr) return entry->second;
    }
  }
  body_.push_back(std::move(instr));
  return by_hash_.emplace(hash, static_cast<Id>(body_.size()) - 1)->second;
}

std::optional<Id> BodyBuilder::simplify(Instr& instr) {
  if (is_true(instr.mask)) instr.mask = kNoMask;
  if (is_false(instr.mask)) return constant(Scalar::of_int(instr.dtype, 0));
  const Range range = instr.index.range();
  if (instr.is<ins::Index>() && instr.index.is_constant()) return constant(Scalar::of_int(DType::I64, range.lo));
  if (instr.is<ins::Holds>() && always_at_most(0, instr.index)) return constant(Scalar::of_int(DType::Bool, 1));
  if (instr.is<ins::Holds>() && always_at_most(instr.index, -1)) return constant(Scalar::of_int(DType::Bool, 0));
  if (instr.is<ins::Check>() && body_[instr.operands[1]].bounds.lo == 1) return instr.operands[0];
  if (auto* indirect = std::get_if<ins::Indirect>(&instr.kind)) {
    const Id value = instr.operands[0];
    const Range known = body_[value].bounds;
    indirect->wrap = indirect->wrap && known.lo < 0;
    if (known.within(indirect->wrap ? -range.lo : 0, range.lo - 1)) {
      *indirect = {indirect->wrap};
      instr.mask = kNoMask;
      if (!indirect->wrap && (body_[value].is<ins::Index>() || body_[value].is<ins::Constant>())) return value;
    }
  }
  if (const auto* apply = instr.as<ins::Apply>()) return simplify_arith(apply->arith, instr);
  return std::nullopt;
}

std::optional<Id> BodyBuilder::simplify_arith(Arith arith, const Instr& instr) {
  const std::vector<Id>& in = instr.operands;
  if (arith == Arith::Cast && body_[in[0]].dtype == instr.dtype) return in[0];
  if (arith == Arith::Select) {
    if (is_true(in[0]) || in[1] == in[2]) return in[1];
    if (is_false(in[0])) return in[2];
    const Instr& chosen = body_[in[1]];
    const auto* other = body_[in[2]].as<ins::Constant>();
    if (chosen.is<ins::Load>() && chosen.mask == in[0] && other != nullptr && other->value.bits() == 0) return in[1];
  }
  if (arith == Arith::Le || arith == Arith::Lt) {  // As a condition, a comparison of indices can split a loop.
    const auto is_index = [&](Id id) {
      return (body_[id].is<ins::Index>() || body_[id].is<ins::Constant>()) && body_[id].dtype == DType::I64 &&
             body_[id].bounds.within(INT32_MIN, INT32_MAX);
    };
    if (is_index(in[0]) && is_index(in[1]))
      return holds(as_index(in[1]) - as_index(in[0]) - (arith == Arith::Lt ? 1 : 0));
  }
  if (arith == Arith::And && instr.dtype == DType::Bool) {
    if (is_true(in[0]) || is_false(in[1])) return in[1];
    if (is_true(in[1]) || is_false(in[0])) return in[0];
  }
  return std::nullopt;
}

Id BodyBuilder::both(Id a, Id b) {
  if (a == kNoMask || b == kNoMask) return a == kNoMask ? b : a;
  return apply(Arith::And, DType::Bool, {a, b});
}

// An Indirect, or what it was simplified to.
Expr BodyBuilder::as_index(Id id) const {
  const Instr& instr = body_[id];
  if (instr.is<ins::Index>()) return instr.index;
  if (const auto* constant = instr.as<ins::Constant>()) return constant->value.as_int();
  return Expr(Var{VarKind::Value, id, instr.bounds});
}

Expr BodyBuilder::indirect(Id value, const Expr& size, bool wrap, const std::optional<Fault>& fault, Id mask) {
  return as_index(add({ins::Indirect{wrap, true, fault}, DType::I64, {value}, size, -1, mask}));
}

std::vector<Id> BodyBuilder::splice(const Body& body, std::span<const Expr> vars, const Intercept& intercept) {
  std::vector<Id> ids;
  const Substitution variables = [&](const Var& var) -> std::optional<Expr> {
    if (var.kind == VarKind::Loop) return vars[var.id];
    return var.kind == VarKind::Value ? std::optional(as_index(ids[var.id])) : std::nullopt;
  };
  for (const Instr& original : body) {
    Instr instr = translated(original, ids, variables);
    const std::optional<Id> replacement = intercept ? intercept(instr) : std::nullopt;
    ids.push_back(replacement ? *replacement : add(std::move(instr)));
  }
  return ids;
}

Body without_dead_code(const Body& body, const std::function<bool(const Instr&)>& keep) {
  std::vector<bool> live(body.size());
  for (size_t id = body.size(); id-- > 0;) {
    if (body[id].is<ins::Store>()) live[id] = !keep || keep(body[id]);
    if (fault_of(body[id]) != nullptr) live[id] = true;
    if (live[id]) body[id].for_each_input([&](Id input) { live[input] = true; });
  }
  Body kept;
  std::vector<Id> ids(body.size());
  const Substitution variables = [&](const Var& var) {
    return var.kind == VarKind::Value ? std::optional(Expr(Var{var.kind, ids[var.id], var.range})) : std::nullopt;
  };
  for (size_t id = 0; id < body.size(); ++id) {
    ids[id] = static_cast<Id>(kept.size());
    if (live[id]) kept.push_back(translated(body[id], ids, variables));
  }
  return kept;
}

}  // namespace spotweld::loops
