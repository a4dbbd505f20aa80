// Work on much memory, such as reading or hashing a file, shared among threads that last only as long as it does.
#pragma once

#include <cstddef>
#include <functional>

namespace spotweld {

// Calls `work` for each number below `count`, in about that order. Together they touch `bytes`, which decides how many
// of `most_threads` are worth starting. `work` must not throw.
void share_out(size_t count, size_t bytes, size_t most_threads, const std::function<void(size_t)>& work);

}  // namespace spotweld
