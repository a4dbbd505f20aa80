#include "cli/inputs.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "cli/numbers.h"
#include "cli/tensor_files.h"
#include "weld/arguments.h"

namespace spotweld::cli {
namespace {

using weld::Tensor;

void store(const Scalar& value, std::byte* address) {
  const uint64_t bits = value.bits();
  std::memcpy(address, &bits, byte_size(value.dtype()));
}

Tensor tensor_of(const Scalar& number) {
  Tensor tensor = weld::allocate_tensor(number.dtype(), {}, {});
  store(number, tensor.data);
  return tensor;
}

// Ones are indices into almost anything, and masks that hide nothing.
Tensor invented(const Buffer& input, std::mt19937& random) {
  if (is_sized(input)) fail(ErrorKind::Value, "the input '{}' has dynamic sizes, so it must be given", input.name);
  const Tensor layout = weld::layout_of(input, {});
  Tensor tensor = weld::allocate_tensor(layout.dtype, layout.shape, layout.strides);
  std::normal_distribution<double> normal;
  const DType dtype = part_type(tensor.dtype);
  for (int64_t at = 0, end = weld::extent_of(tensor).value().end; at < end; at += byte_size(dtype)) {
    store(is_float(dtype) ? Scalar::of_float(dtype, normal(random)) : Scalar::of_int(dtype, 1), tensor.data + at);
  }
  return tensor;
}

bool is_file(const std::string& path) {
  std::error_code error;
  return std::filesystem::is_regular_file(path, error);
}

class InputReader {
 public:
  explicit InputReader(const weld::LoadedEntry& entry) : entry_(entry) {
    for (const weld::Argument& argument : entry.saved().arguments) names_.push_back(argument.name);
    inputs_.tensors.resize(names_.size());
  }

  void take(const std::string& word) {
    if (const std::optional<size_t> position = named_by(word)) {
      give(*position, read_value(*position, word.substr(names_[*position].size() + 1)));
    } else if (!is_number(word) && is_file(word)) {
      take_file(word);
    } else if (const size_t equals = word.find('='); equals != std::string::npos) {
      fail(ErrorKind::Value, "there is no input '{}', and no file '{}'. {}", word.substr(0, equals), word, listed());
    } else if (format_named_by(word)) {
      take_file(word);  // For the system's reason why it cannot be read.
    } else {
      unnamed_.push_back({word});
    }
  }

  Inputs finish(bool invent) && {
    std::mt19937 random;
    auto next = unnamed_.begin();
    for (size_t i = 0; i < names_.size(); ++i) {
      if (inputs_.tensors[i].owner) continue;
      if (next != unnamed_.end()) {
        give(i, next->tensor ? *next->tensor : read_value(i, next->word));
        ++next;
      } else if (const std::optional<DLTensor> value = entry_.default_of(i)) {
        give(i, weld::copy_of({entry_.argument(i).dtype, {}, {}, static_cast<std::byte*>(value->data)}, {}));
      } else if (invent) {
        give(i, invented(entry_.argument(i), random));
      } else {
        fail(ErrorKind::Value, "the input '{}' is missing. {}", names_[i], listed());
      }
    }
    if (next != unnamed_.end()) fail(ErrorKind::Value, "'{}' is one input too many. {}", next->word, listed());
    return std::move(inputs_);
  }

 private:
  struct Unnamed {
    std::string word;
    std::optional<Tensor> tensor = std::nullopt;  // If the word is a file that has been read.
  };

  std::string listed() const { return fmt::format("The inputs are: {}", fmt::join(names_, ", ")); }

  // The input that a word of the form NAME=VALUE names. A path may have that form too, as "scale=2/x.npy" has.
  std::optional<size_t> named_by(const std::string& word) const {
    const auto found = std::ranges::find_if(names_, [&](const auto& name) { return word.starts_with(name + "="); });
    if (found == names_.end()) return std::nullopt;
    const std::string value = word.substr(found->size() + 1);
    if (is_number(value) || !is_file(word)) return found - names_.begin();
    if (!is_file(value)) return std::nullopt;
    fail(ErrorKind::Value,
         "'{0}' is a file, and so is '{1}'. Write './{0}' for the first, or '{2}=./{1}' for the second", word, value,
         *found);
  }

  TensorFile read_file(const std::string& path) {
    inputs_.files.push_back(path);
    return read_tensor_file(path);
  }

  void take_file(const std::string& path) {
    TensorFile file = read_file(path);
    if (file.format == TensorFormat::Npy) return unnamed_.push_back({path, std::move(file.tensors[0].tensor)});
    for (auto& [name, tensor] : file.tensors) {
      const auto found = std::ranges::find(names_, name);
      if (found == names_.end()) fail(ErrorKind::Value, "'{}' holds {:?}, which is no input. {}", path, name, listed());
      give(found - names_.begin(), std::move(tensor));
    }
  }

  Tensor read_value(size_t position, const std::string& word) {
    const Buffer& input = entry_.argument(position);
    const bool is_path = format_named_by(word) || (is_file(word) && (!is_number(word) || !input.shape.empty()));
    if (!is_path && is_complex(input.dtype)) {
      fail(ErrorKind::Value, "the input '{}' is complex, and there is no file '{}'. Name a .npy file", input.name,
           word);
    }
    if (!is_path && input.shape.empty()) return tensor_of(parse_number(word, input.dtype, input.name));
    if (!is_path && is_number(word)) {
      fail(ErrorKind::Value, "'{}' is a number, but the input '{}' has shape {}. Name a .npy file", word, input.name,
           to_string(input.shape));
    }
    std::vector<NamedTensor> tensors = read_file(word).tensors;
    if (tensors.size() != 1) fail(ErrorKind::Value, "'{}' holds {} tensors, and not one", word, tensors.size());
    return std::move(tensors[0].tensor);
  }

  void give(size_t position, Tensor tensor) {
    if (inputs_.tensors[position].owner) fail(ErrorKind::Value, "the input '{}' is given twice", names_[position]);
    inputs_.tensors[position] = std::move(tensor);
  }

  const weld::LoadedEntry& entry_;
  std::vector<std::string> names_;
  std::vector<Unnamed> unnamed_;
  Inputs inputs_;
};

}  // namespace

Inputs read_inputs(const weld::LoadedEntry& entry, const std::vector<std::string>& words, bool invent) {
  InputReader reader(entry);
  for (const std::string& word : words) reader.take(word);
  return std::move(reader).finish(invent);
}

}  // namespace spotweld::cli
