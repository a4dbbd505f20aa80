#include "cli/outputs.h"

#include <algorithm>
#include <cctype>

#include "support/atomic_file.h"
#include "support/digest.h"

namespace spotweld::cli {
namespace {

namespace fs = std::filesystem;

// A name of the user's, as a file's name that stays within its folder.
std::string file_name(std::string name) {
  const auto is_unsafe = [](unsigned char byte) { return byte == '/' || byte < ' '; };
  std::ranges::replace_if(name, is_unsafe, '_');
  return name + ".npy";
}

// Whoever writes "out.npz" expects a file. "run.2" and "lr=0.1" have no such extension.
void refuse_other_format(const fs::path& path) {
  const std::string extension = path.extension();
  const auto is_alphanumeric = [](unsigned char byte) { return std::isalnum(byte) != 0; };
  if (extension.size() < 2 || std::isalpha(static_cast<unsigned char>(extension[1])) == 0 ||
      !std::all_of(extension.begin() + 1, extension.end(), is_alphanumeric)) {
    return;
  }
  if (std::error_code error; fs::is_directory(path, error)) return;
  fail(ErrorKind::Value, "cannot write {} files. Name a .safetensors or .npy file, or '{}/' for a folder of .npy files",
       extension, path.string());
}

}  // namespace

Destination::Destination(const fs::path& path, const std::vector<weld::Output>& outputs,
                         const weld::LoadedVariant& variant)
    : format_(format_named_by(path).value_or(TensorFormat::Npy)) {
  if (format_named_by(path)) {
    files_ = {path};
  } else {
    refuse_other_format(path);
    folder_ = path;
    for (const weld::Output& output : outputs) {
      const fs::path file = path / file_name(output.name);
      if (std::ranges::count(files_, file) > 0) {
        fail(ErrorKind::Value, "two outputs would be written to '{}'. Name a .safetensors file", file.string());
      }
      files_.push_back(file);
    }
  }
  if (format_ == TensorFormat::Safetensors) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (variant.output(i).dtype != DType::C128) continue;
      fail(ErrorKind::Value, "the output '{}' is complex128, which a .safetensors file cannot hold. Name a folder",
           outputs[i].name);
    }
    return;
  }
  if (files_.size() != outputs.size()) {
    fail(ErrorKind::Value,
         "a .npy file holds one tensor, but there are {} outputs. Name a folder or a .safetensors file",
         outputs.size());
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (variant.output(i).dtype != DType::BF16) continue;
    fail(ErrorKind::Value, "the output '{}' is bfloat16, which a .npy file cannot hold. Name a .safetensors file",
         outputs[i].name);
  }
}

void Destination::refuse_to_overwrite(const std::string& input) const {
  for (const fs::path& file : files_) {
    // "new/../x.npy" is "x.npy" once the folder "new" has been made.
    std::error_code error;
    if (!fs::equivalent(fs::weakly_canonical(fs::absolute(file), error), input, error)) continue;
    fail(ErrorKind::Value, "writing '{}' would overwrite the input '{}'. Name another output", file.string(), input);
  }
}

void Destination::write(const std::vector<NamedTensor>& results) const {
  if (format_ == TensorFormat::Safetensors) return write_whole(files_[0], bytes_of(to_safetensors(results)));
  if (std::error_code error; folder_ && (fs::create_directories(*folder_, error), error)) {
    throw FileError(error.value(), "make", *folder_);
  }
  for (size_t i = 0; i < results.size(); ++i) write_whole(files_[i], bytes_of(to_npy(results[i].tensor)));
}

}  // namespace spotweld::cli
