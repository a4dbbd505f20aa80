// A libFuzzer target for each reader: fuzz_reader NAME CORPUS_FOLDER [libFuzzer's options]
#include <fmt/core.h>

#include <algorithm>

#include "readers/readers.h"
#include "support/temporary_folder.h"

namespace {

spotweld::Reader chosen;  // libFuzzer passes no context.

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  const std::vector<spotweld::Reader> readers = spotweld::readers();
  const auto found = std::ranges::find(readers, *count > 2 ? (*words)[1] : "", &spotweld::Reader::name);
  if (found == readers.end()) {
    fmt::print(stderr, "usage: fuzz_reader weld|graph|npy|safetensors CORPUS_FOLDER [OPTIONS]\n");
    std::exit(2);
  }
  chosen = *found;
  const std::filesystem::path corpus = (*words)[2];
  std::filesystem::create_directories(corpus);
  for (size_t i = 0; i < chosen.examples.size(); ++i) {
    spotweld::overwrite(corpus / fmt::format("example{}", i), chosen.examples[i]);
  }
  // libFuzzer gets all but the name.
  (*words)[1] = (*words)[0];
  ++*words;
  --*count;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  chosen.accepts({bytes, size});
  return 0;
}
