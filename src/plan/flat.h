// Reads FlatBuffers that come from outside. An absent string or list is an empty one.
#pragma once

#include <flatbuffers/flatbuffers.h>

#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/error.h"

namespace spotweld::flat {

// `bytes` start at a multiple of 8.
template <class Root>
const Root& verified_root(std::span<const std::byte> bytes, const char* identifier) {
  constexpr flatbuffers::uoffset_t kMaxDepth = 256;  // Each level of steps within steps takes two.
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  // A table takes four bytes at least, so the limit on tables stops only a buffer that uses one many times.
  const auto tables = static_cast<flatbuffers::uoffset_t>(bytes.size() / 4);
  if (bytes.size() < 8 || bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE ||
      !flatbuffers::Verifier(data, bytes.size(), kMaxDepth, tables).VerifyBuffer<Root>(identifier)) {
    fail(ErrorKind::Value, "its {} tables are malformed", identifier);
  }
  return *flatbuffers::GetRoot<Root>(data);
}

inline std::string text(const flatbuffers::String* stored) { return stored != nullptr ? stored->str() : ""; }

template <class T>
std::span<const T> items(const flatbuffers::Vector<T>* stored) {
  return stored != nullptr ? std::span(stored->data(), stored->size()) : std::span<const T>();
}

// The verifier does not check that a list of 8-byte numbers is aligned.
template <class T>
std::vector<T> copy(const flatbuffers::Vector<T>* stored) {
  std::vector<T> list(stored != nullptr ? stored->size() : 0);
  if (!list.empty()) std::memcpy(list.data(), stored->Data(), list.size() * sizeof(T));
  return list;
}

template <class Table, class Read>
auto each(const flatbuffers::Vector<flatbuffers::Offset<Table>>* stored, const Read& read) {
  std::vector<std::invoke_result_t<Read, const Table&>> results;
  if (stored == nullptr) return results;
  results.reserve(stored->size());
  for (const Table* item : *stored) results.push_back(read(*item));
  return results;
}

}  // namespace spotweld::flat
