// Prints and parses expressions. Precedence is Python's.
#include <cctype>
#include <charconv>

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
  Parser(std::string_view& text, const std::function<Expr(VarKind, int)>& variable)
      : text_(text), variable_(variable) {}

  Expr sum() {
    Expr result = product();
    while (true) {
      if (accept("+")) {
        result = result + product();
      } else if (!ahead("->") && accept("-")) {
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
      if (accept("*")) {
        result = result * unary();
      } else if (accept("//")) {
        result = floor_div(result, divisor());
      } else if (accept("%")) {
        result = mod(result, divisor());
      } else {
        return result;
      }
    }
  }

  Expr divisor() {
    Expr result = unary();
    if (result.range().hi <= 0) expected("a positive divisor");
    return result;
  }

  Expr unary() {
    if (++depth_ > kMaxNesting) fail(ErrorKind::Value, "an index is nested deeper than {}", kMaxNesting);
    Expr result = primary();
    --depth_;
    return result;
  }

  Expr primary() {
    if (accept("(")) return closed_by(")");
    for (const std::string_view name : {"min(", "max("}) {
      if (!accept(name)) continue;
      const Expr first = closed_by(",");
      return name == "min(" ? min(first, closed_by(")")) : max(first, closed_by(")"));
    }
    text_ = trimmed();
    if (const size_t kind = text_.empty() ? std::string_view::npos : kVarLetters.find(text_[0]);
        kind != std::string_view::npos) {
      text_.remove_prefix(1);
      const int id = number<int>();
      if (id < 0) expected("a variable's number");
      return variable_(static_cast<VarKind>(kind), id);
    }
    if (ahead("-") && (text_.size() < 2 || std::isdigit(static_cast<unsigned char>(text_[1])) == 0)) {
      accept("-");
      return -unary();
    }
    return number<int64_t>();
  }

  template <class Integer>
  Integer number() {
    Integer value = 0;
    const auto [end, error] = std::from_chars(text_.data(), text_.data() + text_.size(), value);
    if (error != std::errc()) expected("an index expression");
    text_.remove_prefix(end - text_.data());
    return value;
  }

  Expr closed_by(std::string_view token) {
    Expr result = sum();
    if (!accept(token)) expected(token);
    return result;
  }

  std::string_view trimmed() const { return text_.substr(std::min(text_.find_first_not_of(' '), text_.size())); }
  bool ahead(std::string_view token) const { return trimmed().starts_with(token); }

  bool accept(std::string_view token) {
    if (!ahead(token)) return false;
    text_ = trimmed().substr(token.size());
    return true;
  }

  [[noreturn]] void expected(std::string_view what) const {
    fail(ErrorKind::Value, "expected {} at '{}'", what, text_.substr(0, std::min<size_t>(text_.find('\n'), 20)));
  }

  std::string_view& text_;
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

Expr parse_expr(std::string_view& text, const std::function<Expr(VarKind, int)>& variable) {
  return Parser(text, variable).sum();
}

}  // namespace spotweld
