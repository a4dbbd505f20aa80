// The hash-consed nodes behind Expr. Private to this folder.
#pragma once

#include <vector>

#include "index/expr.h"

namespace spotweld {

struct ExprNode {
  ExprKind kind = ExprKind::Var;
  Var var = {};
  std::vector<Expr> operands = {};
  std::vector<Term> terms = {};
  int64_t offset = 0;

  // Derived by `intern`.
  Range range = {};
  uint64_t hash = 0;
  int64_t complexity = 1;
  std::vector<Var> vars = {};
};

// The one expression with this structure, or a constant if it can take only one value. It simplifies nothing else.
Expr intern(ExprNode node);

// The order of terms and of commutative operands. It depends on structure alone, so it is the same in every run.
bool precedes(const Expr& a, const Expr& b);

// offset + terms, in canonical form.
Expr sum_of(std::vector<Term> terms, int64_t offset);

int64_t floor_quotient(int64_t a, int64_t b);

// The factors of a Term's factor. The span lasts as long as the argument.
std::span<const Expr> atoms_of(const Expr& factor);

// a = quotient*b + remainder, with all that b divides as a polynomial in the quotient.
struct Division {
  Expr quotient;
  Expr remainder;
};
Division divide_terms(const Expr& a, const Expr& b);

// a//b or a%b, as `kind` says, for a divisor that depends on sizes alone.
Expr divide_by_size(ExprKind kind, const Expr& a, const Expr& b);
// Undoes a reshape by a size, as in s0*(x//s0) + x%s0.
std::optional<Expr> join_sized_digits(const std::vector<Term>& terms, int64_t offset);

}  // namespace spotweld
