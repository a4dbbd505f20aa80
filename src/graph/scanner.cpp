#include "graph/scanner.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace spotweld {

void Scanner::malformed(std::string_view expected, std::string_view found) {
  constexpr size_t kShown = 32;
  std::string shown(found.substr(0, kShown));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  fail(ErrorKind::Value, "expected {}, but found {}", expected, found.empty() ? "nothing" : "'" + shown + "'");
}

bool Scanner::next_line() {
  if (!at_line_end()) malformed("the end of the line", rest());
  while (!later_.empty()) {
    rest_ = later_.substr(0, later_.find('\n'));
    later_.remove_prefix(std::min(rest_.size() + 1, later_.size()));
    ++line_;
    if (!at_line_end()) return true;
  }
  return false;
}

std::string_view& Scanner::rest() {
  rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size()));
  return rest_;
}

bool Scanner::accept(char symbol) {
  if (!at(symbol)) return false;
  rest_.remove_prefix(1);
  return true;
}

void Scanner::expect(char symbol) {
  if (!accept(symbol)) malformed(fmt::format("'{}'", symbol), rest());
}

std::string_view Scanner::peek_word() {
  const auto in_word = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '.' ||
           c == '+' || c == '-';
  };
  const std::string_view text = rest();
  return {text.begin(), std::ranges::find_if_not(text, in_word)};
}

std::string_view Scanner::word() {
  const std::string_view found = peek_word();
  if (found.empty()) malformed("a name or a number", rest());
  rest_.remove_prefix(found.size());
  return found;
}

bool Scanner::accept(std::string_view keyword) {
  if (peek_word() != keyword) return false;
  rest_.remove_prefix(keyword.size());
  return true;
}

std::string Scanner::quoted() {
  expect('"');
  const auto take = [&](size_t count) {
    if (rest_.size() < count) malformed("a closing quote", rest_);
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  };
  std::string string;
  for (char c = take(1)[0]; c != '"'; c = take(1)[0]) {
    if (c == '\\') {
      const std::string_view escape = take(1);
      if (escape != "x" && escape != "\"" && escape != "\\") malformed("x, a quote or a backslash", escape);
      c = escape == "x" ? static_cast<char>(convert<uint8_t>(take(2), 16)) : escape[0];
    }
    string += c;
  }
  return string;
}

Scalar Scanner::scalar(DType dtype) {
  const std::string_view text = word();
  if (dtype == DType::Bool) {
    if (text != "true" && text != "false") malformed("true or false", text);
    return Scalar::of_int(dtype, text == "true" ? 1 : 0);
  }
  if (is_integer(dtype)) {
    const auto integer = convert<int64_t>(text);
    const Scalar value = Scalar::of_int(dtype, integer);
    if (value.as_int() != integer) malformed(fmt::format("a value of {}", name_of(dtype)), text);
    return value;
  }
  if (text.starts_with("nan_")) {
    const auto value = std::bit_cast<double>(convert<uint64_t>(text.substr(4), 16));
    if (!std::isnan(value)) malformed("the bits of a NaN", text);
    return Scalar::of_float(dtype, value);
  }
  // Reading a float by way of a double would round twice.
  return Scalar::of_float(dtype, dtype == DType::F64 ? convert<double>(text) : convert<float>(text));
}

}  // namespace spotweld
