// The spotweld command. It exits with 0, with 1 after an error, or with 2 for a command line that it cannot read.
#include <CLI/CLI.hpp>
#include <cstdio>

#include "cli/commands.h"
#include "cli/numbers.h"
#include "runtime/threads.h"
#include "support/memory.h"

namespace {

using namespace spotweld;

void add_file(CLI::App& command, cli::Invocation& invocation) {
  command.add_option("file", invocation.file, "A .weld file")->required();
  command.add_flag_callback(
      "--mmap", [&] { invocation.loading = weld::Loading::Map; }, "Map the file, which must then not be written to");
}

void add_threads_and_seed(CLI::App& command, cli::Invocation& invocation) {
  command
      .add_option("--threads", invocation.threads,
                  "By default, OMP_NUM_THREADS or else the processors that may be used")
      ->check(CLI::Range(1, runtime::kMaxThreads));
  command.add_option("--seed", invocation.seed, "Makes random numbers repeatable");
}

void add_invocation(CLI::App& command, cli::Invocation& invocation) {
  add_file(command, invocation);
  command.add_option("-e,--entry", invocation.entry, "The entry to call, if the file has several");
  command.add_option("inputs", invocation.inputs,
                     "Each is NAME=VALUE, a VALUE in the inputs' order, or a .safetensors file that names its "
                     "tensors. A VALUE is a .npy file or a number");
  add_threads_and_seed(command, invocation);
}

// As CLI11 takes them. It would read "-.5" and "-inf" as options, but not with a space in front.
std::vector<std::string> reversed_words(int count, char** words) {
  std::vector<std::string> reversed;
  for (int i = count - 1; i > 0; --i) {
    const std::string word = words[i];
    const bool looks_like_option = word.size() > 1 && word[0] == '-' && (word[1] < '0' || word[1] > '9');
    reversed.push_back(looks_like_option && cli::is_number(word) ? " " + word : word);
  }
  return reversed;
}

int execute(int count, char** words) {
  CLI::App app(
      "Inspects and runs programs that Spotweld has saved. A .weld file holds machine code: run only one that "
      "you trust.",
      "spotweld");
  app.set_version_flag("--version", "spotweld " SPOTWELD_VERSION);
  app.require_subcommand(0, 1);
  cli::Invocation invocation;

  bool with_plan = false;
  CLI::App* inspect = app.add_subcommand("inspect", "Check a file, and show its entries, weights, state and targets");
  add_file(*inspect, invocation);
  inspect->add_flag("--plan", with_plan, "Also show each target's buffers and steps");

  std::string output;
  CLI::App* run = app.add_subcommand("run", "Run a file once");
  add_invocation(*run, invocation);
  run->add_option("-o,--output", output, "A .safetensors file, a .npy file for a lone output, or a folder");

  double seconds = 1;
  CLI::App* bench = app.add_subcommand("bench", "Time loading and calls. Inputs that are left out are made up");
  add_invocation(*bench, invocation);
  bench->add_option("--seconds", seconds, "How long to call for; by default 1")->check(CLI::NonNegativeNumber);

  std::vector<int64_t> tokens;
  std::string settings;
  CLI::App* generate = app.add_subcommand("generate", "Generate with a language model: text, or token ids");
  add_file(*generate, invocation);
  generate->add_option("prompt", invocation.inputs, "Text, which needs the Python package");
  generate->add_option("--tokens", tokens, "The prompt as token ids, such as 1,403,29")->delimiter(',');
  generate->add_option("--settings", settings, R"(As in transformers, such as '{"max_new_tokens": 100}')");
  add_threads_and_seed(*generate, invocation);

  CLI::App* cache = app.add_subcommand("cache", "Show or clear the disk cache of compiled programs");
  cache->require_subcommand(0, 1);
  cache->add_subcommand("show", "Show its folder and size");
  const CLI::App* clear = cache->add_subcommand("clear", "Remove all its entries");

  const CLI::App* doctor = app.add_subcommand("doctor", "Show versions, targets, threads and the cache");
  CLI::App* replay = app.add_subcommand("replay", "Compile the reproducer that a failure of the compiler has left");
  replay->add_option("file", invocation.file, "A .graph file")->required();
  CLI::App* compile = app.add_subcommand("compile", "Compile a transformers model or a .pt2 file to a .weld file");
  compile->allow_extras();

  try {
    app.parse(reversed_words(count, words));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  std::string text;
  if (*inspect) {
    text = cli::inspect(invocation.file, invocation.loading, with_plan);
  } else if (*run) {
    text = cli::run(invocation, output);
  } else if (*bench) {
    text = cli::bench(invocation, seconds);
  } else if (*generate) {
    text = cli::generate(invocation, tokens, settings);
  } else if (*cache) {
    text = *clear ? cli::clear_cache() : cli::show_cache();
  } else if (*doctor) {
    text = cli::doctor();
  } else if (*replay || *compile) {
    const std::string& name = (*replay ? replay : compile)->get_name();
    fail(ErrorKind::Unsupported, "{0} needs the compiler, which is in the Python package: python -m spotweld {0}",
         name);
  } else {
    std::fputs(app.help().c_str(), stderr);
    return 2;
  }
  return std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0 ? 0 : 1;
}

}  // namespace

int main(int count, char** words) {
  try {
    return execute(count, words);
  } catch (const std::bad_alloc& error) {
    std::fprintf(stderr, "spotweld: %s\n", message_of(error));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "spotweld: %s\n", error.what());
  }
  return 1;
}
