// The tokens of a graph's text form.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

#include "support/dtype.h"
#include "support/error.h"

namespace spotweld {

// Reads text line by line. Blanks between tokens, empty lines and comments from `#` on are skipped. What does not fit
// is a Value error.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : later_(text) {}

  bool next_line();  // The current one must be used up. False at the end of the text.
  int line() const { return line_; }
  std::string_view& rest();  // Of the line, from the next token on.
  bool at_line_end() { return rest().empty() || rest().front() == '#'; }

  bool at(char symbol) { return rest().starts_with(symbol); }
  bool accept(char symbol);
  void expect(char symbol);
  // A word is a run of letters, digits and "_.+-", so it may be a number.
  std::string_view peek_word();
  std::string_view word();
  bool accept(std::string_view keyword);
  std::string quoted();
  Scalar scalar(DType dtype);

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

  [[noreturn]] static void malformed(std::string_view expected, std::string_view found);

 private:
  std::string_view rest_;
  std::string_view later_;
  int line_ = 0;
};

}  // namespace spotweld
