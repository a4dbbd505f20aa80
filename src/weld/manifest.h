// A file's contents as a manifest, by the schema in weld.fbs, and the sections that it refers to.
#pragma once

#include "weld/sections.h"

namespace spotweld::weld {

// Adds the contents' bytes to `sections`. The checksums are left zero.
std::vector<std::byte> write_manifest(const Contents& contents, SectionList& sections);
// Sets each section's checksum to that of its bytes in `data`.
void seal_manifest(std::span<std::byte> manifest, Bytes data);
// Checks every section's checksum. `manifest` starts at a multiple of 8.
Contents read_manifest(Bytes manifest, Bytes data);

}  // namespace spotweld::weld
