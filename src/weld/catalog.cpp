#include "weld/catalog.h"

#include <algorithm>

namespace spotweld::weld {

Catalog::Catalog(const Module& module) {
  for (const LoadedEntry& entry : module.entries()) entries_.push_back(describe(entry));
  for (const SavedTensor& tensor : module.contents().state) {
    for (const std::string& name : tensor.names) {
      state_.push_back({.name = name.c_str(),
                        .dtype = to_dlpack(tensor.dtype),
                        .ndim = static_cast<int32_t>(tensor.shape.size()),
                        .shape = tensor.shape.data(),
                        .strides = tensor.strides.data(),
                        .is_written = 1});
    }
  }
  for (const auto& [name, bytes] : module.contents().attachments) {
    attachments_.push_back({name.c_str(), bytes.data(), bytes.size()});
  }
}

SpotweldEntry Catalog::describe(const LoadedEntry& entry) {
  const auto in_variants = [&](auto buffer_of, size_t position) {
    std::vector<const Buffer*> buffers;
    for (const LoadedVariant& variant : entry.variants()) buffers.push_back(&(variant.*buffer_of)(position));
    return buffers;
  };
  std::vector<const SpotweldValue*>& inputs = value_lists_.emplace_back();
  for (const Argument& argument : entry.saved().arguments) {
    const size_t position = inputs.size();
    SpotweldValue& input = describe(argument.name, in_variants(&LoadedVariant::argument, position));
    input.is_number = entry.argument(position).storage == Storage::Number ? 1 : 0;
    input.is_written = entry.may_write(position) ? 1 : 0;
    input.fixed = argument.fixed ? &*argument.fixed : nullptr;
    input.default_value = entry.default_of(position).value_or(DLTensor{}).data;
    inputs.push_back(&input);
  }
  std::vector<const SpotweldValue*>& outputs = value_lists_.emplace_back();
  for (const Output& saved : entry.saved().outputs) {
    SpotweldValue& output = describe(saved.name, in_variants(&LoadedVariant::output, outputs.size()));
    output.is_number = saved.is_number ? 1 : 0;
    outputs.push_back(&output);
  }
  return {entry.saved().name.c_str(), inputs.size(), inputs.data(), outputs.size(), outputs.data()};
}

// What all variants agree on.
SpotweldValue& Catalog::describe(const std::string& name, const std::vector<const Buffer*>& in_variants) {
  const Buffer& first = *in_variants[0];
  SpotweldValue& value =
      values_.emplace_back(SpotweldValue{.name = name.c_str(), .dtype = to_dlpack(first.dtype), .ndim = -1});
  const auto is_alike = [&](const Buffer* other) {
    return other->dtype == first.dtype && other->shape.size() == first.shape.size();
  };
  if (!std::ranges::all_of(in_variants, is_alike)) return value;
  const auto common = [&](std::vector<Expr> Buffer::* sizes) {
    std::vector<int64_t>& list = size_lists_.emplace_back();
    for (const Expr& size : first.*sizes) {
      const auto agrees = [&](const Buffer* other) { return (other->*sizes)[list.size()] == size; };
      list.push_back(size.is_constant() && std::ranges::all_of(in_variants, agrees) ? size.value() : -1);
    }
    return list.data();
  };
  value.ndim = static_cast<int32_t>(first.shape.size());
  value.shape = common(&Buffer::shape);
  value.strides = common(&Buffer::strides);
  return value;
}

}  // namespace spotweld::weld
