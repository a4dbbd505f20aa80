#include "support/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <vector>

#include "support/error.h"
#include "support/memory.h"
#include "support/share_out.h"

namespace spotweld {
namespace {

Descriptor open_for_reading(const std::filesystem::path& path) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // A pipe must not make it wait.
  if (!file) throw FileError(errno, "read", path);
  return file;
}

constexpr size_t kReadPieceBytes = 4 << 20;  // Two huge pages, so that threads seldom fault on the same one.

struct Filled {
  size_t bytes = 0;
  int error = 0;
};

// It stops early at the file's end, or at an error.
Filled read_at(int file, std::span<std::byte> buffer, size_t offset) {
  size_t filled = 0;
  while (filled < buffer.size()) {
    const ssize_t count = pread(file, &buffer[filled], buffer.size() - filled, static_cast<off_t>(offset + filled));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return {filled, errno};
    if (count > 0) filled += count;
  }
  return {filled};
}

SharedBytes own_mapping(void* start, size_t size) {
  return {{static_cast<const std::byte*>(start), size}, {start, [size](void* mapped) { munmap(mapped, size); }}};
}

}  // namespace

FileError::FileError(int number, const char* action, std::filesystem::path path)
    : std::system_error(number, std::generic_category(), fmt::format("cannot {} '{}'", action, path.string())),
      path_(std::move(path)) {}

void require_regular(unsigned mode, const char* action, const std::filesystem::path& path) {
  if (S_ISDIR(mode)) throw FileError(EISDIR, action, path);
  if (!S_ISREG(mode)) fail(ErrorKind::Value, "cannot {} '{}': it is no regular file", action, path.string());
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

InputFile::InputFile(const std::filesystem::path& path) : InputFile(open_for_reading(path), path) {}

InputFile::InputFile(Descriptor file, std::filesystem::path path) : file_(std::move(file)), path_(std::move(path)) {
  struct stat status{};
  if (fstat(file_.get(), &status) != 0) throw FileError(errno, "read", path_);
  require_regular(status.st_mode, "read", path_);
  size_ = status.st_size;
}

std::span<std::byte> InputFile::read(std::span<std::byte> buffer) const {
  const Filled filled = read_at(file_.get(), buffer, 0);
  if (filled.error != 0) throw FileError(filled.error, "read", path_);
  return buffer.first(filled.bytes);
}

SharedBytes InputFile::copy() const {
  if (size_ == 0) return {};
  void* start = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw AllocationError(size_, fmt::format("the contents of '{}'", path_.string()));
  SharedBytes contents = own_mapping(start, size_);
  madvise(start, size_, MADV_HUGEPAGE);  // With small pages, the page faults cost more than the copy.
  const std::span all(static_cast<std::byte*>(start), contents.bytes.size());
  std::vector<Filled> pieces((all.size() - 1) / kReadPieceBytes + 1);
  share_out(pieces.size(), all.size(), std::thread::hardware_concurrency(), [&](size_t k) {
    const size_t offset = k * kReadPieceBytes;
    pieces[k] = read_at(file_.get(), all.subspan(offset, std::min(kReadPieceBytes, all.size() - offset)), offset);
  });
  size_t filled = 0;
  for (const Filled& piece : pieces) {
    if (piece.error != 0) throw FileError(piece.error, "read", path_);
    filled += piece.bytes;
    if (piece.bytes < kReadPieceBytes) break;  // The file ends here, perhaps sooner than when it was opened.
  }
  contents.bytes = all.first(filled);
  return contents;
}

SharedBytes InputFile::map() const {
  if (size_ == 0) return {};
  void* start = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file_.get(), 0);
  if (start == MAP_FAILED) throw FileError(errno, "map", path_);
  return own_mapping(start, size_);
}

}  // namespace spotweld
