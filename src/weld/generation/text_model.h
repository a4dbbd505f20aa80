// The entries of a file that spotweld.for_generation has made. docs/format.md specifies them.
#pragma once

#include "weld/generation/settings.h"
#include "weld/module.h"

namespace spotweld::weld {

bool can_generate(const Contents& contents);

class TextModel {
 public:
  // Unsupported unless the module can generate, and a Value error if its entries are not as they should be.
  explicit TextModel(std::shared_ptr<Module> module);

  const Description& description() const { return description_; }
  int64_t capacity() const { return capacity_; }  // The longest sequence.
  int64_t chunk() const { return chunk_; }        // The most tokens of one row that `decode` takes at once.
  int64_t vocabulary() const { return vocabulary_; }
  const LoadedEntry* encoder() const { return encode_; }  // Null for a decoder alone.
  bool masks_source() const { return encode_ != nullptr && encode_->saved().arguments.size() > 1; }

  // Each is [rows, heads, capacity, width], and takes memory only where it is written.
  std::vector<Tensor> empty_cache(int64_t rows) const;
  // What `decode` needs of one row of a source.
  std::vector<Tensor> encode(std::span<const Tensor> arguments, const Caller& caller) const;
  // Takes tokens, positions, mask and the positions to keep, then the cache, then what `encode` gave. Gives logits.
  Tensor decode(std::span<const Tensor> arguments, const Caller& caller) const;

 private:
  std::vector<Tensor> run(const LoadedEntry& entry, std::span<const Tensor> arguments, const Caller& caller) const;

  std::shared_ptr<Module> module_;
  Description description_;
  const LoadedEntry* decode_;
  const LoadedEntry* encode_ = nullptr;
  std::vector<Tensor> cache_layouts_;
  int64_t capacity_ = 0;
  int64_t chunk_ = 0;
  int64_t vocabulary_ = 0;
};

}  // namespace spotweld::weld
