#include "support/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "support/error.h"

namespace spotweld {
namespace {

namespace fs = std::filesystem;

void require_regular(const struct stat& status, const char* action, const fs::path& path) {
  if (S_ISDIR(status.st_mode)) throw FileError(EISDIR, action, path);
  if (!S_ISREG(status.st_mode)) fail(ErrorKind::Value, "cannot {} '{}': it is no regular file", action, path.string());
}

}  // namespace

FileError::FileError(int number, const char* action, fs::path path)
    : std::system_error(number, std::generic_category(), fmt::format("cannot {} '{}'", action, path.string())),
      path_(std::move(path)) {}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

MappedFile::MappedFile(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // A pipe must not make it wait.
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) throw FileError(errno, "read", path);
  require_regular(status, "read", path);
  if (status.st_size == 0) return;
  void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) throw FileError(errno, "map", path);
  bytes_ = {static_cast<std::byte*>(start), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

AtomicFile::AtomicFile(fs::path path, unsigned permissions) : path_(std::move(path)) {
  struct stat replaced{};
  const bool replaces = stat(path_.c_str(), &replaced) == 0;
  if (replaces) {
    require_regular(replaced, "write", path_);
    // As when a file is overwritten, a link stays a link, and no one gains the right to read.
    std::error_code error;
    if (fs::path real = fs::canonical(path_, error); !error) path_ = std::move(real);
    permissions &= replaced.st_mode;
  }
  std::random_device random;
  draft_ = path_.parent_path() / fmt::format(".spotweld-{:08x}{:08x}.partial", random(), random());
  file_ = Descriptor(open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, permissions | S_IRUSR));
  check(static_cast<bool>(file_));
}

AtomicFile::~AtomicFile() {
  if (file_) unlink(draft_.c_str());
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) throw FileError(errno, "write", path_);
}

void AtomicFile::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(file_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check(written > 0);
    offset += written;
    bytes = bytes.subspan(written);
  }
}

void AtomicFile::resize(int64_t bytes) { check(ftruncate(file_.get(), bytes) == 0); }

void AtomicFile::flush() { check(fsync(file_.get()) == 0); }

void AtomicFile::commit() {
  check(rename(draft_.c_str(), path_.c_str()) == 0);
  file_ = Descriptor();
}

}  // namespace spotweld
