// Files that are read by mapping them, and written whole or not at all. What the system refuses is a FileError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <system_error>
#include <utility>

namespace spotweld {

class FileError : public std::system_error {
 public:
  FileError(int number, const char* action, std::filesystem::path path);
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// An open file or folder, or none if `number` is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }  // They start on a page.

 private:
  std::span<std::byte> bytes_;
};

// Written under another name in the same folder, which is removed unless `commit` succeeds.
class AtomicFile {
 public:
  // The process's umask applies to `permissions`.
  explicit AtomicFile(std::filesystem::path path, unsigned permissions = 0666);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  const std::filesystem::path& draft() const { return draft_; }
  void write(int64_t offset, std::span<const std::byte> bytes);
  void resize(int64_t bytes);
  // Waits for the disk, so that not even a power cut after `commit` leaves less than the old or the new file.
  void flush();
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_;
  std::filesystem::path draft_;
  Descriptor file_;
};

}  // namespace spotweld
