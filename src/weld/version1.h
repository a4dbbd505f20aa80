// Reads a file of format version 1 as the contents that today's writer would have for it.
#pragma once

#include "weld/contents.h"

namespace spotweld::weld {

// Its one program becomes the entry "forward", and the weights that this writes become the state. The file's one
// checksum must have been checked. `manifest` starts at a multiple of 8.
Contents migrate_version1(Bytes manifest, Bytes data);

}  // namespace spotweld::weld
