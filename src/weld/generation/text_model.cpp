#include "weld/generation/text_model.h"

#include <algorithm>

#include "weld/sections.h"
#include "weld/session.h"

namespace spotweld::weld {
namespace {

enum DecodeArgument : uint8_t { kTokens, kPositions, kMask, kKeep, kFirstOfCache };

const Attachment* find_description(const Contents& contents) {
  const auto found = std::ranges::find(contents.attachments, "spotweld.generation", &Attachment::name);
  return found != contents.attachments.end() ? &*found : nullptr;
}

std::string_view description_in(const Contents& contents) {
  if (const Attachment* found = find_description(contents)) return text_of(found->bytes);
  fail(ErrorKind::Unsupported,
       "the file cannot generate, since it is not from spotweld.for_generation or from `spotweld compile MODEL`");
}

void require_form(bool holds) {
  if (!holds) fail(ErrorKind::Value, "the file's entries are not those that generation needs");
}

int64_t fixed_size(const Buffer& buffer, size_t rank, size_t dim) {
  require_form(buffer.shape.size() == rank && buffer.shape[dim].is_constant() && buffer.shape[dim].value() > 0);
  return buffer.shape[dim].value();
}

}  // namespace

bool can_generate(const Contents& contents) { return find_description(contents) != nullptr; }

TextModel::TextModel(std::shared_ptr<Module> module)
    : module_(std::move(module)),
      description_(description_in(module_->contents())),
      decode_(&module_->entry("decode")) {
  if (module_->entries().size() > 1) encode_ = &module_->entry("encode");
  const size_t count = decode_->saved().arguments.size();
  const size_t memory = encode_ != nullptr ? encode_->saved().outputs.size() : 0;
  require_form(!module_->is_for_gpu() && module_->contents().state.empty() && count > kFirstOfCache + memory &&
               decode_->saved().outputs.size() == 1 && (encode_ == nullptr || !encode_->saved().arguments.empty()));
  for (const LoadedVariant& variant : decode_->variants()) {
    require_form(variant.argument(kTokens).shape.size() == 2 && variant.output(0).dtype == DType::F32);
  }
  capacity_ = fixed_size(decode_->argument(kFirstOfCache), 4, 2);
  chunk_ = std::max<int64_t>(decode_->range_of(kTokens, 1).hi, 1);
  vocabulary_ = fixed_size(decode_->variants()[0].output(0), 3, 2);
  for (size_t position = kFirstOfCache; position < count - memory; ++position) {
    const Buffer& held = decode_->argument(position);
    cache_layouts_.push_back({held.dtype, {1, fixed_size(held, 4, 1), capacity_, fixed_size(held, 4, 3)}});
  }
}

std::vector<Tensor> TextModel::empty_cache(int64_t rows) const {
  std::vector<Tensor> cache = cache_layouts_;
  for (Tensor& tensor : cache) {
    tensor.shape[0] = rows;
    tensor.strides = row_major(tensor.shape);
    tensor = untouched_zeros(std::move(tensor), "the cache of keys and values");
  }
  return cache;
}

std::vector<Tensor> TextModel::run(const LoadedEntry& entry, std::span<const Tensor> arguments,
                                   const Caller& caller) const {
  std::vector<DLTensor> flat(arguments.size());
  std::ranges::transform(arguments, flat.begin(), [](const Tensor& tensor) { return to_dlpack(tensor); });
  std::vector<Tensor> results = Session(module_).run(entry, flat, caller).tensors;
  for (Tensor& result : results) {
    const std::vector<int64_t> strides = row_major(result.shape);
    if (!result.owner || !lies_as(result, strides)) result = copy_of(result, strides);
    result.strides = strides;
  }
  return results;
}

std::vector<Tensor> TextModel::encode(std::span<const Tensor> arguments, const Caller& caller) const {
  std::vector<Tensor> memory = run(*encode_, arguments, caller);
  for (const Tensor& tensor : memory) require_form(!tensor.shape.empty() && tensor.shape[0] == 1);
  return memory;
}

Tensor TextModel::decode(std::span<const Tensor> arguments, const Caller& caller) const {
  Tensor logits = std::move(run(*decode_, arguments, caller)[0]);
  require_form(logits.shape == std::vector{arguments[kTokens].shape[0], arguments[kKeep].shape[0], vocabulary_});
  return logits;
}

}  // namespace spotweld::weld
