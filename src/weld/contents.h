// What a .weld file holds. Every span points into memory that someone else keeps alive.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weld/host_functions.h"
#include "weld/tensor.h"

namespace spotweld::weld {

constexpr uint64_t kFormatVersion = 2;

using Bytes = std::span<const std::byte>;

// A weight, or the saved value of a tensor of the state.
struct SavedTensor {
  std::vector<std::string> names;  // At least one. Tied tensors have several.
  DType dtype = DType::F32;
  std::vector<int64_t> shape = {};
  std::vector<int64_t> strides = {};
  Bytes bytes = {};         // From its first element to the end of its last. State has none if they are all zero.
  std::string format = {};  // How it was packed or quantised, for people to read. Empty if it is as PyTorch had it.

  const std::string& name() const { return names.front(); }
  // It borrows `bytes`, which must not be written through it.
  Tensor tensor() const { return {dtype, shape, strides, const_cast<std::byte*>(bytes.data())}; }
};

struct Argument {
  std::string name;
  std::optional<double> fixed = std::nullopt;  // Of a float whose value the code assumes.
  bool is_addressed = false;                   // The program calls as_strided, whose result depends on its strides.
  std::optional<int64_t> storage_offset = std::nullopt;  // In elements, if that result depends on this too.
  std::optional<uint64_t> default_bits = std::nullopt;   // Of one without dimensions, as Scalar::bits gives them.
  std::vector<double> excluded = {};                     // Of a float: the code assumes that it has none of these.
};

struct Output {
  std::string name;
  bool is_number = false;  // A plan gives it as a tensor without dimensions, or as a number.
};

// One way to compute an entry, for some of its sizes. Its plans' inputs are the entry's arguments, and then `tensors`.
struct Variant {
  std::vector<uint32_t> tensors;  // Positions in the weights, followed by the state.
};

struct Entry {
  std::string name;
  std::vector<Argument> arguments = {};
  std::vector<Output> outputs = {};
  std::string convention = {};  // How Python's arguments and results map to the flat ones. Only Python reads it.
  std::vector<Variant> variants = {};
};

// All the code for one kind of processor.
struct Code {
  std::string target;                 // A GPU's architecture, such as "sm_90". For a CPU it is only a label.
  std::vector<std::string> features;  // Those that a CPU must have.
  std::vector<Bytes> plans = {};      // Serialised. One for each variant of each entry, in order.
};

struct Attachment {
  std::string name;
  Bytes bytes;
};

struct Contents {
  std::string producer = {};
  std::vector<SavedTensor> weights = {};
  std::vector<SavedTensor> state = {};
  std::vector<Entry> entries = {};
  std::vector<Code> code = {};
  std::vector<Attachment> attachments = {};
  std::vector<HostCall> calls = {};
  uint64_t version = kFormatVersion;  // Of the file that it was read from.

  // These take a number from Variant::tensors.
  std::optional<size_t> position_in_state(size_t tensor) const {
    return tensor < weights.size() ? std::nullopt : std::optional(tensor - weights.size());
  }
  const SavedTensor& tensor(size_t tensor) const {
    return tensor < weights.size() ? weights[tensor] : state[tensor - weights.size()];
  }
};

// Throws a Value error unless names are distinct, references exist and each tensor has the bytes that its layout needs.
// It does not look inside the plans.
void verify(const Contents& contents);

}  // namespace spotweld::weld
