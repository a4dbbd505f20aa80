// The tokeniser behind every parser: those of graphs, index expressions and the headers of .npy files.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

#include "support/dtype.h"
#include "support/error.h"

namespace spotweld {

// Takes tokens from the front of a text, and skips the white space between them. The parser says which kind of token it
// expects, and one that does not fit is a Value error.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  std::string_view rest();  // From the next token on.

  // A symbol matches whatever follows it.
  bool at(std::string_view symbol) { return rest().starts_with(symbol); }
  bool accept(std::string_view symbol);
  void expect(std::string_view symbol);

  // A word is a run of letters, digits and "_.+-", so it may be a number.
  std::string_view peek_word();
  std::string_view word();
  bool accept_word(std::string_view keyword);
  Scalar scalar(DType dtype);
  // In a string, a backslash escapes itself, the quote, or an x with two hexadecimal digits.
  std::string quoted(char quote = '"');

  // A whole word as a number.
  template <class Number, class... Base>
  static Number convert(std::string_view word, Base... base) {
    Number value{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value, base...);
    if (error != std::errc() || end != word.data() + word.size()) malformed("a number in range", word);
    return value;
  }
  template <class Number>
  Number number() {
    return convert<Number>(word());
  }

  // An integer ends with its digits, so "1-2" starts with one, though it is a single word.
  bool at_integer() { return !peek_integer().empty(); }
  template <class Integer>
  Integer integer() {
    if (!at_integer()) expected("an integer");
    return convert<Integer>(take(peek_integer().size()));
  }

  [[noreturn]] void expected(std::string_view what) { malformed(what, rest()); }
  [[noreturn]] static void malformed(std::string_view expected, std::string_view found);

 private:
  std::string_view peek_integer();
  std::string_view take(size_t count);

  std::string_view rest_;
};

}  // namespace spotweld
