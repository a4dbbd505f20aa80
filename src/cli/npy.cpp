// A magic string, a version, the length of a header, that header as a Python dict, and the elements.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "cli/tensor_files.h"
#include "support/digest.h"
#include "support/error.h"

namespace spotweld::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kHeaderAlignment = 64;
constexpr std::array<std::pair<DType, std::string_view>, 9> kDescriptions{{
    {DType::Bool, "|b1"},
    {DType::U8, "|u1"},
    {DType::I8, "|i1"},
    {DType::I16, "<i2"},
    {DType::I32, "<i4"},
    {DType::I64, "<i8"},
    {DType::F16, "<f2"},
    {DType::F32, "<f4"},
    {DType::F64, "<f8"},
}};

class HeaderScanner {
 public:
  explicit HeaderScanner(std::string_view text) : rest_(text) {}

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) malformed();
  }

  std::string_view string() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::string_view text = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(text.size());
    expect(quote);
    return text;
  }

  DType dtype() {
    const std::string_view description = string();
    for (const auto& [dtype, known] : kDescriptions) {
      if (description == known) return dtype;
    }
    fail(ErrorKind::Value, "its dtype {:?} is not supported", description.substr(0, 20));
  }

  bool boolean() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  std::vector<int64_t> tuple() {
    std::vector<int64_t> numbers;
    expect("(");
    while (!accept(")")) {
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), numbers.emplace_back());
      if (error != std::errc()) malformed();
      rest_.remove_prefix(end - rest_.data());
      accept(",");
    }
    return numbers;
  }

  [[noreturn]] void malformed() const {
    fail(ErrorKind::Value, "its header is malformed at {:?}", rest_.substr(0, 20));
  }

 private:
  std::string_view rest_;
};

}  // namespace

weld::Tensor parse_npy(std::span<const std::byte> file) {
  const std::string_view text = text_of(file);
  if (!text.starts_with(kMagic)) fail(ErrorKind::Value, "it is not a .npy file");
  if (text.size() < kMagic.size() + 6) fail(ErrorKind::Value, "it is truncated");
  const int version = static_cast<int>(file[kMagic.size()]);
  if (version < 1 || version > 3) fail(ErrorKind::Value, "it has the unknown .npy version {}", version);
  uint32_t length = 0;
  const size_t length_bytes = version == 1 ? 2 : 4;
  std::memcpy(&length, &file[kMagic.size() + 2], length_bytes);
  const size_t start = kMagic.size() + 2 + length_bytes;
  if (length > text.size() - start) fail(ErrorKind::Value, "it is truncated");

  std::optional<DType> dtype;
  std::optional<bool> column_major;
  std::optional<std::vector<int64_t>> shape;
  HeaderScanner header(text.substr(start, length));
  header.expect("{");
  for (; !header.accept("}"); header.accept(",")) {
    const std::string_view key = header.string();
    header.expect(":");
    if (key == "descr") {
      dtype = header.dtype();
    } else if (key == "fortran_order") {
      column_major = header.boolean();
    } else if (key == "shape") {
      shape = header.tuple();
    } else {
      header.malformed();
    }
  }
  if (!dtype || !column_major || !shape) fail(ErrorKind::Value, "its header lacks the dtype, the order or the shape");
  return read_dense(*dtype, *shape, *column_major, file.subspan(start + length));
}

std::string to_npy(const weld::Tensor& tensor) {
  const auto* known = std::ranges::find(kDescriptions, tensor.dtype, [](const auto& row) { return row.first; });
  if (known == kDescriptions.end()) fail(ErrorKind::Value, "a .npy file cannot hold bfloat16; use .safetensors");
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}", known->second,
                                   fmt::join(tensor.shape, ", "), tensor.shape.size() == 1 ? "," : "");
  header.append(kHeaderAlignment - 1 - (kMagic.size() + 4 + header.size()) % kHeaderAlignment, ' ').append("\n");
  std::string file(kMagic);
  file += {1, 0, static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  file += header;
  append_row_major(tensor, file);
  return file;
}

}  // namespace spotweld::cli
