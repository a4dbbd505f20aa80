#include "weld/contents.h"

#include <algorithm>
#include <set>

#include "index/shape.h"
#include "runtime/overlap.h"
#include "support/error.h"

namespace spotweld::weld {
namespace {

class DistinctNames {
 public:
  explicit DistinctNames(const char* things) : things_(things) {}

  void add(const std::string& name) {
    // C could not ask for it.
    if (name.find('\0') != std::string::npos)
      fail(ErrorKind::Value, "one of the {} has a zero byte in its name", things_);
    if (!seen_.insert(name).second) fail(ErrorKind::Value, "two {} are named '{}'", things_, name);
  }

 private:
  const char* things_;
  std::set<std::string_view> seen_;
};

void verify_layout(const SavedTensor& saved, bool is_state) {
  if (saved.names.empty()) fail(ErrorKind::Value, "a tensor has no name");
  const auto is_negative = [](int64_t number) { return number < 0; };
  const bool is_well_formed = saved.shape.size() == saved.strides.size() && saved.shape.size() <= kMaxRank &&
                              std::ranges::none_of(saved.shape, is_negative) &&
                              std::ranges::none_of(saved.strides, is_negative);
  const std::optional<Extent> extent = is_well_formed ? extent_of(saved.tensor()) : std::nullopt;
  if (!extent || (extent->end != std::ssize(saved.bytes) && !(is_state && saved.bytes.empty()))) {
    fail(ErrorKind::Value, "the layout of the tensor '{}' does not agree with its bytes", saved.name());
  }
  if (is_state && runtime::may_overlap_itself(saved.shape, saved.strides)) {
    fail(ErrorKind::Value, "the elements of the state '{}' overlap in memory", saved.name());
  }
}

// Returns how many there are.
size_t verify_variants(const Contents& contents, const Entry& entry) {
  if (entry.variants.empty()) fail(ErrorKind::Value, "the entry '{}' has no variant", entry.name);
  for (const Variant& variant : entry.variants) {
    std::set<uint32_t> state;
    for (const uint32_t tensor : variant.tensors) {
      if (tensor >= contents.weights.size() + contents.state.size()) {
        fail(ErrorKind::Value, "the entry '{}' takes a tensor that does not exist", entry.name);
      }
      if (contents.position_in_state(tensor) && !state.insert(tensor).second) {
        fail(ErrorKind::Value, "the entry '{}' takes the state '{}' twice", entry.name, contents.tensor(tensor).name());
      }
    }
  }
  return entry.variants.size();
}

}  // namespace

void verify(const Contents& contents) {
  for (const SavedTensor& weight : contents.weights) verify_layout(weight, false);
  DistinctNames state("tensors of the state");
  for (const SavedTensor& tensor : contents.state) {
    verify_layout(tensor, true);
    for (const std::string& name : tensor.names) state.add(name);
  }
  DistinctNames attachments("attachments");
  for (const Attachment& attachment : contents.attachments) attachments.add(attachment.name);
  DistinctNames entries("entries");
  size_t variants = 0;
  for (const Entry& entry : contents.entries) {
    entries.add(entry.name);
    variants += verify_variants(contents, entry);
  }
  if (contents.entries.empty()) fail(ErrorKind::Value, "it has no entry");
  if (contents.code.empty()) fail(ErrorKind::Value, "it holds no code");
  for (const Code& code : contents.code) {
    if (code.plans.size() != variants)
      fail(ErrorKind::Value, "its code for '{}' lacks a plan for each variant", code.target);
  }
}

}  // namespace spotweld::weld
