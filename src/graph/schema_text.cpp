// A schema in the notation that PyTorch's parser reads.
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "graph/schema.h"
#include "support/overloaded.h"

namespace spotweld {
namespace {

bool is_identifier(std::string_view text) {
  const auto is_letter = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_'); };
  return !text.empty() && std::isdigit(static_cast<unsigned char>(text[0])) == 0 &&
         std::ranges::all_of(text, is_letter);
}

// "name", "namespace::name" or either with ".overload".
bool is_operator_name(std::string_view name) {
  if (const size_t colons = name.find("::"); colons != std::string_view::npos) {
    if (!is_identifier(name.substr(0, colons))) return false;
    name.remove_prefix(colons + 2);
  }
  const size_t dot = name.find('.');
  return is_identifier(name.substr(0, dot)) && (dot == std::string_view::npos || is_identifier(name.substr(dot + 1)));
}

std::string string_literal(const std::string& text) {
  std::string literal = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') literal += '\\';
    const auto byte = static_cast<unsigned char>(c);
    literal += byte < ' ' ? fmt::format("\\{:03o}", byte) : std::string(1, c);
  }
  return literal + '"';
}

// Empty for a value that the notation has no literal for.
std::string default_text(const op::Argument& value) {
  const Overloaded spell{
      [](std::monostate) { return std::string("=None"); },
      [](bool flag) { return std::string(flag ? "=True" : "=False"); },
      [](int64_t number) { return fmt::format("={}", number); },
      [](double number) {
        const std::string digits = fmt::format("={}", number);
        if (!std::isfinite(number)) return std::string();
        return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
      },
      [](const std::string& text) { return "=" + string_literal(text); },
      [](const auto&) { return std::string(); },
  };
  return std::visit(spell, value.value);
}

}  // namespace

std::string to_string(const Schema& schema) {
  if (!is_operator_name(schema.name)) fail(ErrorKind::Value, "'{}' cannot be an operator's name", schema.name);
  std::vector<std::string> items;
  bool keywords = false;
  bool defaults = false;
  for (const Schema::Parameter& parameter : schema.parameters) {
    const std::string& name = parameter.name;
    if (!is_identifier(name)) fail(ErrorKind::Value, "'{}' cannot be an argument's name", name);
    const std::string value = parameter.default_value ? default_text(*parameter.default_value) : "";
    if (!parameter.keyword_only && (keywords || (defaults && value.empty()))) {
      fail(ErrorKind::Value, "the positional argument '{}' follows one that is keyword-only or has a default", name);
    }
    if (parameter.keyword_only && !std::exchange(keywords, true)) items.emplace_back("*");
    defaults |= !value.empty();
    const std::string mark = parameter.written ? fmt::format("(a{}!)", &parameter - schema.parameters.data()) : "";
    items.push_back(fmt::format("{}{} {}{}", parameter.type, mark, name, value));
  }
  // A lone result in one pair of brackets would not be a tuple.
  const std::string results = fmt::format("({})", fmt::join(schema.results, ", "));
  return fmt::format("{}({}) -> {}", schema.name, fmt::join(items, ", "),
                     schema.results.size() == 1 ? "(" + results + ")" : results);
}

}  // namespace spotweld
