// A magic string, a version, the length of a header, that header as a Python dict, and the elements.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "cli/tensor_files.h"
#include "support/digest.h"
#include "support/error.h"
#include "support/scanner.h"

namespace spotweld::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kHeaderAlignment = 64;

// NumPy's code for a dtype, such as "f4".
std::string code_of(const DTypeTraits& type) {
  switch (type.kind) {
    case DTypeKind::Bool: return "b1";
    case DTypeKind::Unsigned: return fmt::format("u{}", type.bytes);
    case DTypeKind::Signed: return fmt::format("i{}", type.bytes);
    case DTypeKind::Complex: return fmt::format("c{}", type.bytes);
    case DTypeKind::Float: break;
  }
  return fmt::format("f{}", type.bytes);
}

struct Description {
  DType dtype;
  bool is_big_endian;
};

// NumPy writes a dtype as a code, a letter or a name. A byte order may come before the first two.
Description parse_description(std::string_view text) {
  const std::string_view bare = text.substr(text.find_first_of("<>=|") == 0 ? 1 : 0);
  for (const DTypeTraits& type : kDTypes) {
    if (type.numpy_letter.empty()) continue;
    if (bare == code_of(type) || bare == type.numpy_letter || text == type.torch_name)
      return {type.dtype, text.starts_with('>')};
  }
  fail(ErrorKind::Value,
       "its dtype {:?} is not supported. Convert it to bool, uint8, int8 to int64, float16 to float64, complex64 or "
       "complex128",
       text.substr(0, 20));
}

void swap_bytes(const weld::Tensor& dense) {
  const int64_t bytes = byte_size(part_type(dense.dtype));
  const int64_t end = weld::bytes_to_allocate(dense);
  for (int64_t at = 0; at < end; at += bytes) std::reverse(dense.data + at, dense.data + at + bytes);
}

std::string read_string(Scanner& in) { return in.quoted(in.at("\"") ? '"' : '\''); }

bool read_bool(Scanner& in) {
  if (in.accept_word("True")) return true;
  if (!in.accept_word("False")) in.expected("True or False");
  return false;
}

std::vector<int64_t> read_tuple(Scanner& in) {
  std::vector<int64_t> numbers;
  for (in.expect("("); !in.accept(")"); in.accept(",")) {
    numbers.push_back(in.integer<int64_t>());
    in.accept("L");  // From Python 2.
  }
  return numbers;
}

struct Header {
  std::optional<std::string> description;
  std::optional<bool> column_major;
  std::optional<std::vector<int64_t>> shape;
  bool is_structured = false;  // Then the rest is not read.
};

Header parse_header(std::string_view text) try {
  Header header;
  Scanner in(text);
  for (in.expect("{"); !in.accept("}"); in.accept(",")) {
    const std::string key = read_string(in);
    in.expect(":");
    if (key == "descr") {
      if (in.at("[")) return {.is_structured = true};
      header.description = read_string(in);
    } else if (key == "fortran_order") {
      header.column_major = read_bool(in);
    } else if (key == "shape") {
      header.shape = read_tuple(in);
    } else {
      Scanner::malformed("descr, fortran_order or shape", key);
    }
  }
  return header;
} catch (const Error& error) {
  fail(ErrorKind::Value, "its header is malformed: {}", error.what());
}

}  // namespace

bool starts_as_npy(std::span<const std::byte> file) { return text_of(file).starts_with(kMagic); }

weld::Tensor parse_npy(std::span<const std::byte> file) {
  const std::string_view text = text_of(file);
  if (!starts_as_npy(file)) fail(ErrorKind::Value, "it is not a .npy file");
  if (text.size() < kMagic.size() + 6) fail(ErrorKind::Value, "it is truncated");
  const int version = static_cast<int>(file[kMagic.size()]);
  if (version < 1 || version > 3) fail(ErrorKind::Value, "it has the unknown .npy version {}", version);
  uint32_t length = 0;
  const size_t length_bytes = version == 1 ? 2 : 4;
  std::memcpy(&length, &file[kMagic.size() + 2], length_bytes);
  const size_t start = kMagic.size() + 2 + length_bytes;
  if (length > text.size() - start) fail(ErrorKind::Value, "it is truncated");

  const auto [description, column_major, shape, is_structured] = parse_header(text.substr(start, length));
  if (is_structured) fail(ErrorKind::Value, "it holds a structured array. Save one of its fields");
  if (!description || !column_major || !shape)
    fail(ErrorKind::Value, "its header lacks the dtype, the order or the shape");
  const auto [dtype, is_big_endian] = parse_description(*description);
  weld::Tensor tensor = read_dense(dtype, *shape, *column_major, file.subspan(start + length));
  if (is_big_endian) swap_bytes(tensor);
  return tensor;
}

std::string to_npy(const weld::Tensor& tensor) {
  const DTypeTraits& type = traits_of(tensor.dtype);
  if (type.numpy_letter.empty())
    fail(ErrorKind::Value, "a .npy file cannot hold {}; use .safetensors", type.torch_name);
  std::string header = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                   byte_size(tensor.dtype) == 1 ? '|' : '<', code_of(type),
                                   fmt::join(tensor.shape, ", "), tensor.shape.size() == 1 ? "," : "");
  header.append(kHeaderAlignment - 1 - (kMagic.size() + 4 + header.size()) % kHeaderAlignment, ' ').append("\n");
  std::string file(kMagic);
  file += {1, 0, static_cast<char>(header.size() % 256), static_cast<char>(header.size() / 256)};
  file += header;
  append_row_major(tensor, file);
  return file;
}

}  // namespace spotweld::cli
