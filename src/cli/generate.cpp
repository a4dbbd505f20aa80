// `spotweld generate`, for token ids.
#include <fmt/format.h>

#include <chrono>
#include <cstdio>

#include "cli/commands.h"
#include "weld/generation/generator.h"

namespace spotweld::cli {

std::string generate(const Invocation& invocation, const std::vector<int64_t>& tokens, const std::string& settings) {
  if (tokens.empty() || !invocation.inputs.empty()) {
    fail(ErrorKind::Unsupported,
         "this program takes token ids, with --tokens. Text needs the Python package: python -m spotweld generate");
  }
  weld::Generator generator(std::make_shared<weld::Module>(invocation.file, invocation.loading));
  weld::Prompt prompt;
  (generator.model().encoder() != nullptr ? prompt.source_tokens : prompt.tokens) = {tokens};
  weld::Settings chosen = generator.model().description().settings(settings);
  if (invocation.seed) chosen.seed = invocation.seed;

  using Seconds = std::chrono::duration<double>;
  std::vector times{std::chrono::steady_clock::now()};
  const auto print = [&](const weld::Tokens& added) {
    times.push_back(std::chrono::steady_clock::now());
    fmt::print("{}\n", fmt::join(added, " "));
    return std::fflush(stdout) == 0;
  };
  const weld::Generated generated =
      generator.generate(prompt, chosen, {.on_tokens = print}, {.threads = invocation.threads});
  if (generated.stop == weld::Stop::Listener) fail(ErrorKind::Runtime, "cannot write the tokens");
  if (generated.stop == weld::Stop::Capacity) {
    fmt::print(stderr, "Stopped at {} tokens, the max_length that the model was compiled with.\n",
               generator.model().capacity());
  }
  fmt::print(stderr, "Read {} tokens at {:.0f} tokens/s. Generated {}", tokens.size(),
             static_cast<double>(tokens.size()) / Seconds(times[1] - times[0]).count(), times.size() - 1);
  if (times.size() > 2) {
    fmt::print(stderr, " at {:.1f} tokens/s",
               static_cast<double>(times.size() - 2) / Seconds(times.back() - times[1]).count());
  }
  fmt::print(stderr, ".\n");
  return {};
}

}  // namespace spotweld::cli
