#include "cli/inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <random>

#include "cli/tensor_files.h"
#include "weld/arguments.h"

namespace spotweld::cli {
namespace {

using weld::Tensor;

template <class Parse>
auto read_file(const std::string& path, const Parse& parse) {
  const MappedFile file(path);
  try {
    return parse(file.bytes());
  } catch (const Error& error) {
    fail(error.kind(), "cannot read '{}': {}", path, error.what());
  }
}

void store(const Scalar& value, std::byte* address) {
  const uint64_t bits = value.bits();
  std::memcpy(address, &bits, byte_size(value.dtype()));
}

Tensor tensor_of(const Scalar& number) {
  Tensor tensor = weld::allocate_tensor(number.dtype(), {}, {});
  store(number, tensor.data);
  return tensor;
}

template <class Number>
bool parse_whole(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

Scalar parse_number(const Buffer& input, std::string_view text) {
  if (input.dtype == DType::Bool && (text == "true" || text == "false")) {
    return Scalar::of_int(input.dtype, text == "true" ? 1 : 0);
  }
  if (double real = 0; is_float(input.dtype) && parse_whole(text, real)) return Scalar::of_float(input.dtype, real);
  if (int64_t whole = 0; parse_whole(text, whole) && Scalar::of_int(input.dtype, whole).as_int() == whole) {
    return Scalar::of_int(input.dtype, whole);
  }
  fail(ErrorKind::Value, "'{}' is no value for the {} input '{}'", text, weld::to_string(weld::to_dlpack(input.dtype)),
       input.name);
}

Tensor read_value(const Buffer& input, const std::string& word) {
  if (word.ends_with(".safetensors")) {
    std::vector<NamedTensor> tensors = read_file(word, parse_safetensors);
    if (tensors.size() != 1) fail(ErrorKind::Value, "'{}' holds {} tensors, and not one", word, tensors.size());
    return std::move(tensors[0].tensor);
  }
  if (!input.shape.empty() || word.ends_with(".npy")) return read_file(word, parse_npy);
  return tensor_of(parse_number(input, word));
}

// Ones are indices into almost anything, and masks that hide nothing.
Tensor invented(const Buffer& input, std::mt19937& random) {
  if (is_sized(input)) fail(ErrorKind::Value, "the input '{}' has dynamic sizes, so it must be given", input.name);
  const Tensor layout = weld::layout_of(input, {});
  Tensor tensor = weld::allocate_tensor(layout.dtype, layout.shape, layout.strides);
  std::normal_distribution<double> normal;
  for (int64_t at = 0, end = weld::extent_of(tensor).value().end; at < end; at += byte_size(tensor.dtype)) {
    store(is_float(tensor.dtype) ? Scalar::of_float(tensor.dtype, normal(random)) : Scalar::of_int(tensor.dtype, 1),
          tensor.data + at);
  }
  return tensor;
}

}  // namespace

std::vector<Tensor> read_inputs(const weld::Program& program, const std::vector<std::string>& words, bool invent) {
  const std::vector<weld::Argument>& arguments = program.contents().arguments;
  std::vector<std::string> names(arguments.size());
  std::ranges::transform(arguments, names.begin(), &weld::Argument::name);
  const std::string listed = fmt::format("The inputs are: {}", fmt::join(names, ", "));
  std::vector<Tensor> inputs(names.size());
  const auto give = [&](size_t position, Tensor tensor) {
    if (inputs[position].owner) fail(ErrorKind::Value, "the input '{}' is given twice", names[position]);
    inputs[position] = std::move(tensor);
  };

  std::vector<std::string> unnamed;
  for (const std::string& word : words) {
    const auto named = std::ranges::find_if(names, [&](const auto& name) { return word.starts_with(name + "="); });
    if (const size_t position = named - names.begin(); named != names.end()) {
      give(position, read_value(program.argument(position), word.substr(named->size() + 1)));
    } else if (std::error_code error; word.find('=') != std::string::npos && !std::filesystem::exists(word, error)) {
      fail(ErrorKind::Value, "there is no input '{}'. {}", word.substr(0, word.find('=')), listed);
    } else if (word.ends_with(".safetensors")) {
      for (auto& [name, tensor] : read_file(word, parse_safetensors)) {
        const auto found = std::ranges::find(names, name);
        if (found == names.end()) fail(ErrorKind::Value, "'{}' holds {:?}, which is no input. {}", word, name, listed);
        give(found - names.begin(), std::move(tensor));
      }
    } else {
      unnamed.push_back(word);
    }
  }

  std::mt19937 random;
  auto next = unnamed.begin();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].owner) continue;
    if (next != unnamed.end()) {
      inputs[i] = read_value(program.argument(i), *next++);
    } else if (const auto& fixed = arguments[i].fixed) {
      inputs[i] = tensor_of(Scalar::of_float(DType::F64, *fixed));
    } else if (invent) {
      inputs[i] = invented(program.argument(i), random);
    } else {
      fail(ErrorKind::Value, "the input '{}' is missing. {}", names[i], listed);
    }
  }
  if (next != unnamed.end()) fail(ErrorKind::Value, "'{}' is one input too many. {}", *next, listed);
  return inputs;
}

}  // namespace spotweld::cli
