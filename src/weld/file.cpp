#include "weld/file.h"

#include <bit>
#include <cstring>

#include "runtime/mapping.h"
#include "support/atomic_file.h"
#include "support/error.h"
#include "weld/manifest.h"
#include "weld/version1.h"

namespace spotweld::weld {
namespace {

// As in PNG's, the odd bytes give away a transfer that took the file for text.
constexpr std::array<char, 8> kMagic{'\x89', 'W', 'E', 'L', 'D', '\r', '\n', '\x1a'};
constexpr int64_t kPageBytes = 4096;

struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t version = kFormatVersion;
  Digest checksum = {};  // Of what follows it, up to the data.
  uint64_t file_bytes = 0;
  uint64_t manifest_bytes = 0;
};
static_assert(sizeof(Header) == 48 && std::endian::native == std::endian::little);

size_t data_offset(const Header& header) {
  return runtime::round_up(static_cast<int64_t>(sizeof(Header) + header.manifest_bytes), kPageBytes);
}

// Version 1 has no sections, so its checksum covers the data too.
Digest checksum_of(const Header& header, Bytes file) {
  return digest_of(
      (header.version == 1 ? file : file.first(data_offset(header))).subspan(offsetof(Header, file_bytes)));
}

// `start` is the beginning of a file of `size` bytes.
Header checked_header(std::span<const std::byte> start, uint64_t size) {
  if (start.empty()) fail(ErrorKind::Value, "it is empty");
  if (!std::string_view(kMagic.data(), kMagic.size()).starts_with(text_of(start).substr(0, kMagic.size()))) {
    fail(ErrorKind::Value, "it is not a .weld file, since it does not start with the magic number of one");
  }
  if (start.size() < sizeof(Header)) fail(ErrorKind::Value, "it is truncated, to {} bytes", start.size());
  Header header;
  std::memcpy(&header, start.data(), sizeof(header));
  if (header.version > kFormatVersion) {
    fail(ErrorKind::Unsupported, "it has format version {}, which is newer than this Spotweld's {}. Upgrade Spotweld",
         header.version, kFormatVersion);
  }
  if (header.version == 0) fail(ErrorKind::Value, "it is corrupt: there is no format version 0");
  if (size != header.file_bytes) {
    fail(ErrorKind::Value, "it is {}: it has {} bytes, but was saved with {}",
         size < header.file_bytes ? "truncated" : "corrupt", size, header.file_bytes);
  }
  if (header.manifest_bytes > size || data_offset(header) > size) {
    fail(ErrorKind::Value, "it is corrupt: its manifest runs past its end");
  }
  return header;
}

// `start` has all of a file before its `data`.
void seal(const Header& header, std::span<std::byte> start, Bytes data) {
  if (header.version > 1) seal_manifest(start.subspan(sizeof(Header), header.manifest_bytes), data);
  std::ranges::copy(checksum_of(header, start), &start[offsetof(Header, checksum)]);
}

// A file without its checksums.
struct Unsealed {
  Header header;
  std::vector<std::byte> start;  // All that comes before the data.
  SectionList list;
};

Unsealed lay_out(const Contents& contents) {
  SectionList list;
  const std::vector<std::byte> manifest = write_manifest(contents, list);
  Header header{.manifest_bytes = manifest.size()};
  header.file_bytes = data_offset(header) + list.total_bytes();
  std::vector<std::byte> start(data_offset(header));
  std::memcpy(start.data(), &header, sizeof(header));
  std::ranges::copy(manifest, start.begin() + sizeof(header));
  return {header, std::move(start), std::move(list)};
}

}  // namespace

SharedBytes file_in_memory(const Contents& contents) {
  const auto [header, start, list] = lay_out(contents);
  const auto memory = std::make_shared<runtime::Mapping>(static_cast<int64_t>(header.file_bytes));
  const std::span file(memory->data(), header.file_bytes);
  std::ranges::copy(start, file.begin());
  for (size_t k = 0; k < list.sections().size(); ++k) {
    std::ranges::copy(list.contents()[k], file.subspan(start.size() + list.sections()[k].offset).begin());
  }
  seal(header, file.first(start.size()), file.subspan(start.size()));
  return {file, memory};
}

void write_file(const Contents& contents, const std::filesystem::path& path) {
  auto [header, start, list] = lay_out(contents);
  AtomicFile file(path);
  for (size_t k = 0; k < list.sections().size(); ++k) {
    file.write(static_cast<int64_t>(start.size() + list.sections()[k].offset), list.contents()[k]);
  }
  file.resize(static_cast<int64_t>(header.file_bytes));
  // The checksums are of what was written, since another thread may be changing the weights.
  seal(header, start, file.contents().bytes.subspan(start.size()));
  file.write(0, start);
  file.flush();
  file.commit();
}

void check_header(const InputFile& file) {
  std::array<std::byte, sizeof(Header)> start{};
  checked_header(file.read(start), file.size());
}

Contents parse_file(Bytes file) {
  const Header header = checked_header(file, file.size());
  if (checksum_of(header, file) != header.checksum) {
    fail(ErrorKind::Value, "it is corrupt or was altered after saving: its checksum does not match");
  }
  const Bytes manifest = file.subspan(sizeof(Header), header.manifest_bytes);
  const Bytes data = file.subspan(data_offset(header));
  Contents contents = header.version == 1 ? migrate_version1(manifest, data) : read_manifest(manifest, data);
  verify(contents);
  return contents;
}

void reseal(std::span<std::byte> file) {
  if (file.size() < sizeof(Header)) return;
  const uint64_t bytes = file.size();
  std::memcpy(&file[offsetof(Header, file_bytes)], &bytes, sizeof(bytes));
  const Header header = checked_header(file, bytes);
  seal(header, file, file.subspan(data_offset(header)));
}

}  // namespace spotweld::weld
