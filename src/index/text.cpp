// Prints and parses expressions. Precedence is Python's.
#include "index/parse.h"
#include "support/error.h"

namespace spotweld {
namespace {

constexpr std::string_view kVarLetters = "sdivt";  // In the order of VarKind.
constexpr int kMaxNesting = 64;

bool is_division(const Expr& e) { return e.kind() == ExprKind::FloorDiv || e.kind() == ExprKind::Mod; }

std::string grouped(const Expr& e) {
  const bool bare = e.kind() != ExprKind::Sum && e.kind() != ExprKind::Product && !is_division(e);
  return bare ? to_string(e) : "(" + to_string(e) + ")";
}

std::string sum_text(const Expr& e) {
  std::string text;
  const auto append = [&](int64_t coefficient, const std::string& factor) {
    if (text.empty()) {
      text = coefficient < 0 ? "-" : "";
    } else {
      text += coefficient < 0 ? " - " : " + ";
    }
    const auto magnitude = coefficient < 0 ? -static_cast<uint64_t>(coefficient) : static_cast<uint64_t>(coefficient);
    if (magnitude != 1 || factor.empty()) text += std::to_string(magnitude) + (factor.empty() ? "" : "*");
    text += factor;
  };
  for (const Term& term : e.terms()) {
    const bool scaled = term.coefficient != 1 && (term.coefficient != -1 || text.empty());
    append(term.coefficient, scaled && is_division(term.factor) ? grouped(term.factor) : to_string(term.factor));
  }
  if (e.offset() != 0) append(e.offset(), "");
  return text;
}

class Parser {
 public:
  Parser(Scanner& in, const std::function<Expr(VarKind, int)>& variable) : in_(in), variable_(variable) {}

  Expr sum() {
    Expr result = product();
    while (true) {
      if (in_.accept("+")) {
        result = result + product();
      } else if (!in_.at("->") && in_.accept("-")) {
        result = result - product();
      } else {
        return result;
      }
    }
  }

 private:
  Expr product() {
    Expr result = unary();
    while (true) {
      if (in_.accept("*")) {
        result = result * unary();
      } else if (in_.accept("//")) {
        result = floor_div(result, divisor());
      } else if (in_.accept("%")) {
        result = mod(result, divisor());
      } else {
        return result;
      }
    }
  }

  Expr divisor() {
    Expr result = unary();
    if (result.range().hi <= 0) in_.expected("a positive divisor");
    return result;
  }

  Expr unary() {
    if (++depth_ > kMaxNesting) fail(ErrorKind::Value, "an index is nested deeper than {}", kMaxNesting);
    Expr result = primary();
    --depth_;
    return result;
  }

  Expr primary() {
    if (in_.accept("(")) return closed_by(")");
    for (const std::string_view name : {"min(", "max("}) {
      if (!in_.accept(name)) continue;
      const Expr first = closed_by(",");
      return name == "min(" ? min(first, closed_by(")")) : max(first, closed_by(")"));
    }
    for (size_t kind = 0; kind < kVarLetters.size(); ++kind) {
      if (!in_.accept(kVarLetters.substr(kind, 1))) continue;
      if (in_.at("-") || !in_.at_integer()) in_.expected("a variable's number");
      return variable_(static_cast<VarKind>(kind), in_.integer<int>());
    }
    if (in_.at_integer()) return in_.integer<int64_t>();
    if (!in_.accept("-")) in_.expected("an index expression");
    return -unary();
  }

  Expr closed_by(std::string_view symbol) {
    Expr result = sum();
    in_.expect(symbol);
    return result;
  }

  Scanner& in_;
  const std::function<Expr(VarKind, int)>& variable_;
  int depth_ = 0;
};

}  // namespace

std::string to_string(const Expr& e) {
  const std::span<const Expr> operands = e.operands();
  switch (e.kind()) {
    case ExprKind::Constant: return std::to_string(e.value());
    case ExprKind::Var: return kVarLetters[static_cast<size_t>(e.var().kind)] + std::to_string(e.var().id);
    case ExprKind::Sum: return sum_text(e);
    case ExprKind::Product: {
      std::string text = grouped(operands[0]);
      for (const Expr& factor : operands.subspan(1)) text += "*" + grouped(factor);
      return text;
    }
    case ExprKind::FloorDiv: return grouped(operands[0]) + "//" + grouped(operands[1]);
    case ExprKind::Mod: return grouped(operands[0]) + "%" + grouped(operands[1]);
    case ExprKind::Min:
    case ExprKind::Max: break;
  }
  return fmt::format("{}({}, {})", e.kind() == ExprKind::Min ? "min" : "max", to_string(operands[0]),
                     to_string(operands[1]));
}

Expr parse_expr(Scanner& in, const std::function<Expr(VarKind, int)>& variable) { return Parser(in, variable).sum(); }

}  // namespace spotweld
