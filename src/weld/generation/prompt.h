// Turns what a user gives into checked rows of tokens, filling in what transformers would.
#pragma once

#include "weld/generation/conversation.h"

namespace spotweld::weld {

using Table = std::vector<Tokens>;  // A row of integers for each sequence. An empty table stands for none.

struct Prompt {
  Table tokens = {};  // Of the decoder.
  Table mask = {};
  Table positions = {};
  // For an encoder: either tokens, or features with a row for each sequence. They are borrowed.
  Table source_tokens = {};
  Table source_mask = {};
  std::optional<DLTensor> features = {};
};

// From tensors with transformers' names, such as "input_ids" and "attention_mask". Any other name is a Value error.
Prompt prompt_of(const TextModel& model, std::span<const std::string_view> names, std::span<const DLTensor> tensors);

// Any mismatch is a Value error. There are none for a decoder alone.
std::vector<Source> sources_of(const TextModel& model, const Prompt& prompt);
// Likewise. Without positions, they count all tokens, or with `skips_padding` those that the mask shows.
std::vector<Row> rows_of(const TextModel& model, const Prompt& prompt, bool skips_padding);

// The prompt that `generate` continues: with the decoder's first tokens, and a mask if the pad token shows one.
// `next_logits` serves to detect the language of speech.
using NextLogits = std::function<Tensor(const Batch&)>;
Batch batch_for(const TextModel& model, Prompt prompt, const Settings& settings, const NextLogits& next_logits);

}  // namespace spotweld::weld
