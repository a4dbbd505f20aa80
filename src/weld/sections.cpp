#include "weld/sections.h"

#include <algorithm>
#include <cstring>

#include "plan/abi.h"
#include "runtime/mapping.h"
#include "runtime/threads.h"
#include "support/error.h"
#include "support/share_out.h"

namespace spotweld::weld {
namespace {

constexpr size_t kComparedFirst = 4096;          // Bytes, which tell nearly all unequal sections apart.
constexpr size_t kChecksumPieceBytes = 2 << 20;  // Part of the format. Threads share the pieces of one large tensor.

}  // namespace

uint32_t SectionList::add(Bytes bytes) {
  const std::pair key(bytes.size(), digest_of(bytes.first(std::min(bytes.size(), kComparedFirst))));
  for (auto [at, end] = by_start_.equal_range(key); at != end; ++at) {
    const Bytes known = contents_[at->second];
    if (known.data() == bytes.data() || text_of(known) == text_of(bytes)) return at->second;
  }
  contents_.push_back(bytes);
  sections_.push_back({static_cast<uint64_t>(total_bytes_), bytes.size()});
  total_bytes_ += runtime::round_up(std::ssize(bytes), kBufferAlignment);
  return by_start_.emplace(key, sections_.size() - 1)->second;
}

std::vector<Bytes> locate(std::span<const Section> sections, Bytes data) {
  std::vector<Bytes> located;
  size_t next = 0;
  for (const Section& section : sections) {
    const Bytes rest = data.subspan(next);
    const size_t padding = -section.bytes % kBufferAlignment;
    if (section.offset != next || section.bytes > rest.size() || padding > rest.size() - section.bytes) {
      fail(ErrorKind::Value, "its section {} is misplaced", located.size());
    }
    if (!is_all_zero(rest.subspan(section.bytes, padding))) {
      fail(ErrorKind::Value, "it is corrupt or was altered after saving: the bytes after section {} are not zero",
           located.size());
    }
    located.push_back(rest.first(section.bytes));
    next += section.bytes + padding;
  }
  if (next != data.size()) fail(ErrorKind::Value, "its sections do not reach its end");
  return located;
}

std::vector<Digest> checksums_of(std::span<const Bytes> sections) {
  std::vector<Bytes> pieces;
  std::vector<size_t> ends;  // Of each section's pieces.
  size_t total = 0;
  for (const Bytes section : sections) {
    for (size_t start = 0; start == 0 || start < section.size(); start += kChecksumPieceBytes) {
      pieces.push_back(section.subspan(start, std::min(kChecksumPieceBytes, section.size() - start)));
    }
    ends.push_back(pieces.size());
    total += section.size();
  }
  std::vector<Digest> digests(pieces.size());
  share_out(pieces.size(), total, runtime::default_thread_count(),
            [&](size_t k) { digests[k] = digest_of(pieces[k]); });
  std::vector<Digest> checksums;
  checksums.reserve(ends.size());
  for (size_t first = 0; const size_t end : ends) {
    const std::span own = std::span(digests).subspan(first, end - first);
    checksums.push_back(own.size() == 1 ? own[0] : digest_of(std::as_bytes(own)));
    first = end;
  }
  return checksums;
}

bool is_all_zero(Bytes bytes) {
  return bytes.empty() ||
         (bytes[0] == std::byte{} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace spotweld::weld
