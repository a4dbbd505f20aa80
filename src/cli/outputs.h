// The files that a program's results go to.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/tensor_files.h"
#include "weld/entry.h"

namespace spotweld::cli {

// It is made and checked before the program runs, so that a mistake costs no time and changes no file.
class Destination {
 public:
  // `path` is a .safetensors file, a .npy file for the only result, or a folder for a .npy file each.
  Destination(const std::filesystem::path& path, const std::vector<weld::Output>& outputs,
              const weld::LoadedVariant& variant);

  // A Value error if a result would go to this file, under whatever name.
  void refuse_to_overwrite(const std::string& input) const;
  void write(const std::vector<NamedTensor>& results) const;

 private:
  TensorFormat format_;
  std::vector<std::filesystem::path> files_;  // One for each result, or the one .safetensors file.
  std::optional<std::filesystem::path> folder_;
};

}  // namespace spotweld::cli
