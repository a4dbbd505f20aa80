// Everything that parses bytes from outside, for libFuzzer and for the quick mutation test.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spotweld {

struct Reader {
  std::string name;
  std::vector<std::string> examples;
  // It may refuse the bytes with an Error, and must do nothing worse.
  void (*read)(std::string_view bytes);

  // Whether it takes them. A broken invariant is thrown on.
  bool accepts(std::string_view bytes) const;
};

std::vector<Reader> readers();

}  // namespace spotweld
