// A file in memory, whose every byte has been checked. Its errors name the path.
#pragma once

#include <filesystem>

#include "support/file.h"
#include "weld/entry.h"

namespace spotweld::weld {

enum class Loading : uint8_t { Read, Map };  // See InputFile's `copy` and `map`.

class CheckedFile {
 public:
  explicit CheckedFile(const std::filesystem::path& path, Loading how = Loading::Read);
  // `name` stands for the path.
  CheckedFile(std::string name, SharedBytes bytes);

  const Contents& contents() const { return contents_; }
  Bytes bytes() const { return memory_.bytes; }
  // Of the code that this machine runs and SPOTWELD_TARGET allows, that for the newest GPU, or else that which needs
  // the most features. If there is none, that is Unsupported.
  const Code& choose_code() const;
  std::vector<LoadedEntry> load(const Code& code) const;

 private:
  std::string name_;
  SharedBytes memory_;
  Contents contents_;
};

// Why this processor cannot run the code, as in "this CPU lacks AVX-512F". Empty if it can.
std::string lacking_for(const Code& code);

}  // namespace spotweld::weld
