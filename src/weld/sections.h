// A file's data: runs of bytes that each have a checksum of their own.
#pragma once

#include <map>

#include "support/digest.h"
#include "weld/contents.h"

namespace spotweld::weld {

struct Section {
  uint64_t offset = 0;  // From the start of the data.
  uint64_t bytes = 0;
  Digest checksum = {};
};

// Lays sections end to end. Equal bytes are stored once.
class SectionList {
 public:
  uint32_t add(Bytes bytes);  // Returns its position.

  const std::vector<Bytes>& contents() const { return contents_; }
  const std::vector<Section>& sections() const { return sections_; }  // Without their checksums.
  int64_t total_bytes() const { return total_bytes_; }

 private:
  std::vector<Bytes> contents_;
  std::vector<Section> sections_;
  std::multimap<std::pair<size_t, Digest>, uint32_t> by_start_;  // By their size, and the hash of their first bytes.
  int64_t total_bytes_ = 0;
};

// The bytes of each section. It is a Value error unless they lie as SectionList lays them and fill `data`, with zeros
// between them.
std::vector<Bytes> locate(std::span<const Section> sections, Bytes data);

// Large data is shared among threads that last only for this call.
std::vector<Digest> checksums_of(std::span<const Bytes> sections);

bool is_all_zero(Bytes bytes);

}  // namespace spotweld::weld
