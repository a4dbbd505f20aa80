// The .weld file, as docs/format.md specifies it.
#pragma once

#include <filesystem>

#include "support/file.h"
#include "weld/contents.h"

namespace spotweld::weld {

void write_file(const Contents& contents, const std::filesystem::path& path);
SharedBytes file_in_memory(const Contents& contents);

// The first checks of `parse_file`, which need only the header. They spare reading a large file that is no .weld file.
void check_header(const InputFile& file);
// Checks every byte, in a file of any version so far. `file` starts at a multiple of 8. A later version or an unknown
// dtype is Unsupported, and anything else that is not right is a Value error.
Contents parse_file(Bytes file);

// Gives a file the size and checksums of its bytes as they now are, so that tests can reach the checks behind those.
// It is a Value error if the sections cannot be found.
void reseal(std::span<std::byte> file);

}  // namespace spotweld::weld
