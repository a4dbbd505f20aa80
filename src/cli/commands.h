// What the spotweld command does. Each function returns the text to print.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weld/checked_file.h"

namespace spotweld::cli {

struct Invocation {
  std::string file;
  std::optional<std::string> entry;
  std::vector<std::string> inputs;  // As read_inputs takes them.
  weld::Loading loading = weld::Loading::Read;
  int threads = 0;
  std::optional<uint64_t> seed;
};

// For a name from a file, which must not steer the terminal.
std::string printable(const std::string& name);

// It runs none of the file's code, and works whatever its targets are.
std::string inspect(const std::string& file, weld::Loading how, bool with_plan);
// `output` is as Destination takes it, or empty for none.
std::string run(const Invocation& invocation, const std::string& output);
std::string bench(const Invocation& invocation, double seconds);
// It prints each token id as it comes, and the speed on the standard error. `settings` are JSON.
std::string generate(const Invocation& invocation, const std::vector<int64_t>& tokens, const std::string& settings);
std::string show_cache();
std::string clear_cache();
std::string doctor();

}  // namespace spotweld::cli
