// The length of a header in 8 bytes, that header as JSON, and the tensors' elements.
#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/tensor_files.h"
#include "support/digest.h"
#include "support/error.h"
#include "support/memory.h"

namespace spotweld::cli {
namespace {

using nlohmann::json;

constexpr std::string_view kMetadata = "__metadata__";
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kMaxDepth = 3;                       // The header, a tensor, its shape.

// 0 if nothing follows it.
uint64_t header_length(std::span<const std::byte> file) {
  uint64_t length = 0;
  if (file.size() > sizeof(length)) std::memcpy(&length, file.data(), sizeof(length));
  return length;
}

std::vector<int64_t> sizes(const json& list) {
  const auto is_size = [](const json& item) { return item.is_number_unsigned() && item.get<int64_t>() >= 0; };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    fail(ErrorKind::Value, "a shape or a pair of offsets is no list of sizes");
  }
  return list.get<std::vector<int64_t>>();
}

// `unclaimed` keeps tensors that overlap from taking more memory than the file's size.
weld::Tensor read_tensor(const json& entry, std::span<const std::byte> data, int64_t& unclaimed) {
  const auto name = entry.at("dtype").get<std::string>();
  const std::optional<DType> dtype = parse_dtype(name, &DTypeTraits::safetensors_name);
  if (!dtype) fail(ErrorKind::Value, "the dtype {:?} is not supported", name);
  const std::vector<int64_t> offsets = sizes(entry.at("data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1] || offsets[1] > std::ssize(data) ||
      (unclaimed -= offsets[1] - offsets[0]) < 0) {
    fail(ErrorKind::Value, "it is truncated, or a tensor's offsets are wrong");
  }
  return read_dense(*dtype, sizes(entry.at("shape")), false, data.subspan(offsets[0], offsets[1] - offsets[0]));
}

}  // namespace

bool starts_as_safetensors(std::span<const std::byte> file) {
  const uint64_t length = header_length(file);
  return length > 0 && length <= kMaxHeaderBytes && file[sizeof(length)] == std::byte{'{'};
}

std::vector<NamedTensor> parse_safetensors(std::span<const std::byte> file) {
  if (!starts_as_safetensors(file)) fail(ErrorKind::Value, "it is not a safetensors file");
  const uint64_t length = header_length(file);
  if (length > file.size() - sizeof(length)) fail(ErrorKind::Value, "it is truncated");
  const std::span<const std::byte> data = file.subspan(sizeof(length) + length);
  const auto limit_depth = [](int depth, json::parse_event_t, json&) {
    if (depth > kMaxDepth) fail(ErrorKind::Value, "its header is nested deeper than {}", kMaxDepth);
    return true;
  };
  try {
    const json header = json::parse(text_of(file.subspan(sizeof(length), length)), limit_depth);
    std::vector<NamedTensor> tensors;
    int64_t unclaimed = std::ssize(data);
    for (const auto& item : header.items()) {
      if (item.key() != kMetadata) tensors.push_back({item.key(), read_tensor(item.value(), data, unclaimed)});
    }
    return tensors;
  } catch (const json::exception& error) {
    fail(ErrorKind::Value, "its header is malformed: {}", error.what());
  }
}

std::string to_safetensors(std::span<const NamedTensor> tensors) {
  json header = json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    if (name == kMetadata || header.contains(name))
      fail(ErrorKind::Value, "safetensors cannot hold a second {:?}", name);
    const size_t start = data.size();
    append_row_major(tensor, data);
    header[name] = {{"dtype", traits_of(tensor.dtype).safetensors_name},
                    {"shape", tensor.shape},
                    {"data_offsets", {start, data.size()}}};
  }
  std::string text = header.dump(-1, ' ', false, json::error_handler_t::replace);
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  std::string file = std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
  const size_t start = file.size();
  resize(file, std::ssize(file) + std::ssize(data), "the contents of a safetensors file");
  data.copy(&file[start], data.size());
  return file;
}

}  // namespace spotweld::cli
