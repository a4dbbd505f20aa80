#include "readers/readers.h"

#include "cli/tensor_files.h"
#include "graph/every_op.h"
#include "graph/text.h"
#include "support/digest.h"
#include "support/temporary_folder.h"
#include "weld/entry.h"
#include "weld/file.h"

namespace spotweld {
namespace {

// A checksum would stop every mutation at the door, so it is made right first. None of the file's code runs.
void read_weld(std::string_view bytes) {
  std::vector<std::byte> file(bytes_of(bytes).begin(), bytes_of(bytes).end());
  weld::reseal(file);
  const weld::Contents contents = weld::parse_file(file);
  for (const weld::Code& code : contents.code) {
    for (const weld::LoadedEntry& entry : weld::load_entries(contents, code)) {
      for (const weld::LoadedVariant& variant : entry.variants()) to_string(variant.plan());
    }
  }
}

void read_graph(std::string_view bytes) { to_string(parse_graph(bytes)); }

void read_npy(std::string_view bytes) {
  const std::string written = cli::to_npy(cli::parse_npy(bytes_of(bytes)));
  ensure(cli::to_npy(cli::parse_npy(bytes_of(written))) == written, "a .npy file reads back");
}

void read_safetensors(std::string_view bytes) {
  const std::string written = cli::to_safetensors(cli::parse_safetensors(bytes_of(bytes)));
  ensure(cli::to_safetensors(cli::parse_safetensors(bytes_of(written))) == written, "a safetensors file reads back");
}

}  // namespace

bool Reader::accepts(std::string_view bytes) const {
  const std::vector<char> exact(bytes.begin(), bytes.end());  // So that a sanitizer sees a read past the end.
  try {
    read({exact.data(), exact.size()});
    return true;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Internal) throw;
    return false;
  }
}

std::vector<Reader> readers() {
  const weld::Tensor matrix = cli::read_dense(DType::I16, {2, 3}, false, bytes_of("aabbccddeeff"));
  const weld::Tensor truth = cli::read_dense(DType::Bool, {}, false, bytes_of("\1"));
  const weld::Tensor nothing = cli::read_dense(DType::F64, {4, 0}, false, {});
  const std::vector<cli::NamedTensor> named{{"matrix", matrix}, {"truth", truth}, {"nothing", nothing}};
  return {
      {"weld",
       {contents_of(SPOTWELD_FIXTURES "/version1.weld"), contents_of(SPOTWELD_FIXTURES "/version2.weld")},
       read_weld},
      {"graph", {std::string(kEveryOp)}, read_graph},
      {"npy", {cli::to_npy(matrix), cli::to_npy(truth), cli::to_npy(nothing)}, read_npy},
      {"safetensors", {cli::to_safetensors(named)}, read_safetensors},
  };
}

}  // namespace spotweld
