// Symbolic integer expressions: sizes, coordinates and addresses.
//
// An expression is a canonical sum of products over variables, floor divisions, modulos, minima and maxima. Every
// operation simplifies with its variables' ranges, and nodes are hash-consed, so equality is one comparison.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace spotweld {

// Inclusive bounds. Arithmetic on them saturates.
struct Range {
  int64_t lo = 0;
  int64_t hi = 0;
  bool within(int64_t low, int64_t high) const { return low <= lo && hi <= high; }
  bool operator==(const Range&) const = default;
};

enum class VarKind : uint8_t {
  Size,   // s0: a size known only at run time.
  Dim,    // d0: a coordinate of an op's result, in an index map.
  Loop,   // i0: a variable of a kernel's domain.
  Value,  // v0: an index that a loop body computes from data.
  Step,   // t0: a counter of the loops that a back end emits.
};

struct ExprNode;
struct Term;

// A variable is its kind and number; the rest is what is known about it.
struct Var {
  VarKind kind = VarKind::Loop;
  int id = 0;
  Range range;
  int64_t example = 0;                         // Of a Size: a likely value. It guides tuning, and never a result.
  std::shared_ptr<const ExprNode> limit = {};  // Of a counter whose extent depends on sizes: that extent.
  bool is(VarKind other_kind, int other_id) const { return kind == other_kind && id == other_id; }
  bool operator==(const Var&) const = default;
};

enum class ExprKind : uint8_t { Constant, Var, Sum, Product, FloorDiv, Mod, Min, Max };

class Expr {
 public:
  Expr(int64_t constant = 0) : constant_(constant) {}  // NOLINT(google-explicit-constructor): integers are expressions
  explicit Expr(const Var& var);                       // A variable with one possible value is that constant.
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}
  // The variable that runs over [0, extent).
  static Expr counter(VarKind kind, int id, const Expr& extent);

  ExprKind kind() const;
  bool is_constant() const { return node_ == nullptr; }
  int64_t value() const;  // Of a constant. Anything else is an Unsupported error.
  Range range() const;
  uint64_t hash() const;
  int64_t complexity() const;  // The number of nodes when written out as a tree.

  const Var& var() const;                  // Of a Var.
  std::span<const Expr> operands() const;  // Of a Product, FloorDiv, Mod, Min or Max.
  std::vector<Term> terms() const;         // Any expression is offset() plus its terms.
  int64_t offset() const;
  const std::vector<Var>& vars() const;  // The variables that occur, sorted.
  bool uses(VarKind kind, int id) const;
  bool uses(VarKind kind) const;
  bool is_size() const;  // Whether it has no variables but sizes, and so one value throughout a kernel.

  bool operator==(const Expr& other) const { return node_ == other.node_ && constant_ == other.constant_; }

 private:
  friend int64_t evaluate(const Expr& e, std::span<const int64_t> sizes);

  std::shared_ptr<const ExprNode> node_;
  int64_t constant_ = 0;
};

struct Term {
  Expr factor;  // Neither a constant nor a sum.
  int64_t coefficient = 1;
  bool operator==(const Term&) const = default;
};

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
// Division rounds down and the remainder is never negative. The divisor must be positive.
Expr floor_div(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
inline Expr clamp(const Expr& a, const Expr& lo, const Expr& hi) { return min(max(a, lo), hi); }

// Replaces, all at once, each variable for which `replacement` gives an expression, and simplifies again.
using Substitution = std::function<std::optional<Expr>(const Var&)>;
Expr substitute(const Expr& e, const Substitution& replacement);
// Replaces variable number n of `kind` with values[n].
Expr substitute(const Expr& e, VarKind kind, std::span<const Expr> values);
std::vector<Expr> substitute(std::span<const Expr> list, VarKind kind, std::span<const Expr> values);
int64_t evaluate(const Expr& e, const std::function<int64_t(const Var&)>& value_of);
// With sizes[n] for the size sn, and without allocating. Dividing by zero gives zero; an overflow is a Runtime error.
int64_t evaluate(const Expr& e, std::span<const int64_t> sizes);
// A likely value of an expression of sizes, for choices that affect only speed.
int64_t estimate(const Expr& e);

// The constant c for which e = c * variable + (something without the variable), if there is one.
std::optional<int64_t> coefficient(const Expr& e, VarKind kind, int id);
// Likewise, where c may depend on sizes.
std::optional<Expr> slope(const Expr& e, VarKind kind, int id);
// a / b, if b divides a whatever the variables are.
std::optional<Expr> exact_quotient(const Expr& a, const Expr& b);

// Whether it has a size, or a counter that a size limits.
bool depends_on_sizes(const Expr& e);
// Whether a <= b can be proved for all values of the variables.
bool always_at_most(const Expr& a, const Expr& b);
// Whether 0 <= index < extent can.
bool always_within(const Expr& index, const Expr& extent);
// An upper bound that depends on sizes alone.
Expr greatest(const Expr& e);

// As in "8*i0 + (i1 + 3)//4 - min(i2, 5) + i3%2 - 1".
std::string to_string(const Expr& e);

}  // namespace spotweld

template <>
struct std::hash<spotweld::Expr> {
  size_t operator()(const spotweld::Expr& e) const { return e.hash(); }
};
