// Appends instructions to a body, sharing equal ones and simplifying with the bounds on integer values.
#pragma once

#include <functional>
#include <unordered_map>

#include "loops/body.h"

namespace spotweld::loops {

class BodyBuilder {
 public:
  Id add(Instr instr);

  Id constant(Scalar value) { return add({ins::Constant{value}, value.dtype()}); }
  Id index(const Expr& value) { return add({ins::Index{}, DType::I64, {}, value}); }
  Id apply(Arith arith, DType result, std::vector<Id> operands) {
    return add({ins::Apply{arith}, result, std::move(operands)});
  }
  Id select(Id condition, Id a, Id b) { return apply(Arith::Select, body_[a].dtype, {condition, a, b}); }
  Id holds(const Expr& non_negative) { return add({ins::Holds{}, DType::Bool, {}, non_negative}); }
  Id both(Id a, Id b);  // Either may be kNoMask.
  Id load(int buffer, DType dtype, const Expr& index, Id mask = kNoMask) {
    return add({ins::Load{}, dtype, {}, index, buffer, mask});
  }
  void store(int buffer, const Expr& index, Id value) {
    add({ins::Store{}, body_[value].dtype, {value}, index, buffer});
  }
  // An integer value as an index below `size`.
  Expr indirect(Id value, const Expr& size, bool wrap, const std::optional<Fault>& fault, Id mask = kNoMask);

  // Copies `body` with Loop variable n replaced by vars[n], and returns the new ids. `intercept` sees each instruction
  // as it would be added, and may return a value to use in its place.
  using Intercept = std::function<std::optional<Id>(const Instr&)>;
  std::vector<Id> splice(const Body& body, std::span<const Expr> vars, const Intercept& intercept = {});

  const Instr& operator[](Id id) const { return body_[id]; }
  const Body& body() const { return body_; }
  bool is_false(Id id) const { return id != kNoMask && body_[id].bounds.hi == 0 && body_[id].is<ins::Constant>(); }

 private:
  bool is_true(Id id) const { return id != kNoMask && body_[id].bounds.lo == 1 && body_[id].is<ins::Constant>(); }
  std::optional<Id> simplify(Instr& instr);
  std::optional<Id> simplify_arith(Arith arith, const Instr& instr);
  Expr as_index(Id id) const;

  Body body_;
  std::unordered_multimap<uint64_t, Id> by_hash_;
};

// Keeps the checks, the stores that `keep` accepts (all by default), and what they need.
Body without_dead_code(const Body& body, const std::function<bool(const Instr&)>& keep = {});

}  // namespace spotweld::loops
