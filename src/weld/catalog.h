// A module's entries, state and attachments, as the structures of the C API.
#pragma once

#include <deque>

#include "spotweld/runtime.h"
#include "weld/module.h"

namespace spotweld::weld {

// It points into the module, which must outlive it.
class Catalog {
 public:
  explicit Catalog(const Module& module);
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  const std::vector<SpotweldEntry>& entries() const { return entries_; }
  const std::vector<SpotweldValue>& state() const { return state_; }
  const std::vector<SpotweldAttachment>& attachments() const { return attachments_; }

 private:
  SpotweldEntry describe(const LoadedEntry& entry);
  SpotweldValue& describe(const std::string& name, const std::vector<const Buffer*>& in_variants);

  std::vector<SpotweldEntry> entries_;
  std::vector<SpotweldValue> state_;
  std::vector<SpotweldAttachment> attachments_;
  // What the entries point to.
  std::deque<std::vector<const SpotweldValue*>> value_lists_;
  std::deque<SpotweldValue> values_;
  std::deque<std::vector<int64_t>> size_lists_;
};

}  // namespace spotweld::weld
