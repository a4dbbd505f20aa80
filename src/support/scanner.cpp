#include "support/scanner.h"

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

std::string_view Scanner::rest() {
  take(rest_.find_first_not_of(" \t\r\n"));
  return rest_;
}

std::string_view Scanner::take(size_t count) {
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(taken.size());
  return taken;
}

bool Scanner::accept(std::string_view symbol) {
  if (!at(symbol)) return false;
  take(symbol.size());
  return true;
}

void Scanner::expect(std::string_view symbol) {
  if (!accept(symbol)) expected(fmt::format("'{}'", symbol));
}

std::string_view Scanner::peek_integer() {
  const size_t sign = at("-") ? 1 : 0;
  const std::string_view found = rest_.substr(0, rest_.find_first_not_of("0123456789", sign));
  return found.size() > sign ? found : "";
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
  if (found.empty()) expected("a name or a number");
  return take(found.size());
}

bool Scanner::accept_word(std::string_view keyword) { return peek_word() == keyword && accept(keyword); }

std::string Scanner::quoted(char quote) {
  expect({&quote, 1});
  const auto next = [&](size_t count) {
    if (rest_.size() < count) malformed("a closing quote", rest_);
    return take(count);
  };
  std::string string;
  for (char c = next(1)[0]; c != quote; c = next(1)[0]) {
    if (c == '\\') {
      const std::string_view escape = next(1);
      if (escape != "x" && escape[0] != quote && escape != "\\") malformed("x, a quote or a backslash", escape);
      c = escape == "x" ? static_cast<char>(convert<uint8_t>(next(2), 16)) : escape[0];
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
