#include "weld/generation/prompt.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace spotweld::weld {
namespace {

void check_table(const Table& table, const char* name) {
  if (table.empty() || table[0].empty()) fail(ErrorKind::Value, "the {} has no tokens", name);
  for (const Tokens& row : table) {
    if (row.size() == table[0].size()) continue;
    fail(ErrorKind::Value, "the {} has rows of {} and of {} tokens. Pad them, and pass an attention_mask", name,
         table[0].size(), row.size());
  }
}

void check_alike(const Table& table, const char* name, const Table& tokens) {
  const auto size = [](const Tokens& row) { return row.size(); };
  if (table.empty() || std::ranges::equal(table, tokens, {}, size, size)) return;
  fail(ErrorKind::Value, "the {} must have the shape of the tokens, [{}, {}]", name, tokens.size(), tokens[0].size());
}

template <class Element>
Tensor row_tensor(DType dtype, const Tokens& values) {
  const Tensor tensor = allocate_tensor(dtype, {1, std::ssize(values)}, {std::ssize(values), 1});
  std::ranges::transform(values, reinterpret_cast<Element*>(tensor.data),
                         [](Token value) { return static_cast<Element>(value); });
  return tensor;
}

std::vector<Source> sources_of_features(const TextModel& model, const DLTensor& given) {
  const Buffer& expected = model.encoder()->argument(0);
  if (!is_in_cpu_memory(given)) fail(ErrorKind::Value, "the encoder's input is not in the CPU's memory");
  if (find_dtype(given.dtype) != expected.dtype) {
    fail(ErrorKind::Value, "the encoder's input has dtype {}, but must have {}", to_string(given.dtype),
         traits_of(expected.dtype).torch_name);
  }
  const Tensor features = from_dlpack(given, [] { return "the encoder's input"; });
  std::vector<int64_t> wanted;
  for (size_t dim = 1; dim < expected.shape.size(); ++dim) wanted.push_back(estimate(expected.shape[dim]));
  if (features.shape.empty() || features.empty() || !std::ranges::equal(std::span(features.shape).subspan(1), wanted)) {
    fail(ErrorKind::Value, "the encoder's input has shape [{}], but must have [batch, {}]",
         fmt::join(features.shape, ", "), fmt::join(wanted, ", "));
  }
  std::vector<Source> sources;
  for (int64_t row = 0; row < features.shape[0]; ++row) {
    const Tensor own = narrow(features, 0, row, 1);
    sources.push_back({copy_of(own, row_major(own.shape))});
  }
  return sources;
}

Table table_of(const DLTensor& given, std::string_view name) {
  const DType dtype = find_dtype(given.dtype).value_or(DType::F32);
  if (!is_in_cpu_memory(given) || is_float(dtype) || is_complex(dtype) || given.ndim != 2) {
    fail(ErrorKind::Value, "'{}' must be integers of shape [batch, length] in the CPU's memory", name);
  }
  const Tensor tensor = from_dlpack(given, [&] { return fmt::format("'{}'", name); });
  if (tensor.empty()) fail(ErrorKind::Value, "'{}' is empty", name);
  Table table(tensor.shape[0], Tokens(tensor.shape[1]));
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    for (int64_t k = 0; k < tensor.shape[1]; ++k) {
      uint64_t bits = 0;
      std::memcpy(&bits, tensor.data + (row * tensor.strides[0] + k * tensor.strides[1]) * byte_size(dtype),
                  byte_size(dtype));
      const int unused = 64 - 8 * static_cast<int>(byte_size(dtype));
      table[row][k] = is_signed(dtype) ? static_cast<int64_t>(bits << unused) >> unused : static_cast<int64_t>(bits);
    }
  }
  return table;
}

Token look_up(const std::map<std::string, Token>& table, const std::string& key, const char* setting) {
  for (const std::string& spelling : {key, "<|" + key + "|>"}) {
    if (const auto found = table.find(spelling); found != table.end()) return found->second;
  }
  std::vector<std::string> keys;
  for (const auto& [name, token] : table) keys.push_back(name);
  fail(ErrorKind::Value, "the model has no {} {:?}. It has: {}", setting, key,
       keys.empty() ? "none" : fmt::to_string(fmt::join(keys, " ")));
}

// For each source, the language whose token the model likes best.
Tokens best_languages(const Tensor& logits, const Settings& settings) {
  Tokens languages;
  for (int64_t row = 0; row < logits.shape[0]; ++row) {
    const auto score = [&](const auto& entry) {
      if (entry.second >= logits.shape[2]) fail(ErrorKind::Value, "the language {:?} has no token", entry.first);
      return reinterpret_cast<const float*>(logits.data)[row * logits.shape[2] + entry.second];
    };
    languages.push_back(std::ranges::max_element(settings.lang_to_id, {}, score)->second);
  }
  return languages;
}

// The start token, and then whichever the model has of forced tokens, language, task and the token for plain text.
Table decoder_prompts(Token start, const std::vector<Source>& sources, const Settings& settings,
                      const NextLogits& next_logits) {
  std::vector<std::optional<Token>> after;
  if (!settings.language && !settings.task) after = settings.forced_decoder_ids;
  if (after.empty()) after.emplace_back();
  if (settings.language) after[0] = look_up(settings.lang_to_id, *settings.language, "language");
  if (settings.task || (settings.language && !settings.task_to_id.empty())) {
    after.emplace_back(look_up(settings.task_to_id, settings.task.value_or("transcribe"), "task"));
  }
  if (after.back() != settings.no_timestamps_token_id) after.push_back(settings.no_timestamps_token_id);
  Table prompts(sources.size(), {start});
  if (!after[0] && !settings.lang_to_id.empty()) {
    const Batch starts{std::vector(sources.size(), Row{{start}}), sources};
    const Tokens languages = best_languages(next_logits(starts), settings);
    for (size_t row = 0; row < prompts.size(); ++row) prompts[row].push_back(languages[row]);
  }
  for (const std::optional<Token>& token : after) {
    for (size_t row = 0; token && row < prompts.size(); ++row) prompts[row].push_back(*token);
  }
  return prompts;
}

// Unless one of its rows does.
void begin_with(Token start, Prompt& prompt) {
  check_table(prompt.tokens, "prompt");
  if (std::ranges::any_of(prompt.tokens, [&](const Tokens& row) { return row[0] == start; })) return;
  for (Tokens& row : prompt.tokens) row.insert(row.begin(), start);
  for (Tokens& row : prompt.mask) row.insert(row.begin(), 1);
}

// Unless the pad token is also an end token, which a prompt may hold as text.
Table mask_of_padding(const Table& tokens, const Settings& settings) {
  if (!settings.pad_token_id || std::ranges::count(settings.eos_token_id, *settings.pad_token_id) > 0) return {};
  Table mask = tokens;
  for (Tokens& row : mask) {
    for (Token& token : row) token = token != settings.pad_token_id ? 1 : 0;
  }
  return mask;
}

}  // namespace

Prompt prompt_of(const TextModel& model, std::span<const std::string_view> names, std::span<const DLTensor> tensors) {
  Prompt prompt;
  const std::string prefix = model.encoder() != nullptr ? "decoder_" : "";
  std::map<std::string, Table*, std::less<>> places{{prefix + "input_ids", &prompt.tokens},
                                                    {prefix + "attention_mask", &prompt.mask},
                                                    {prefix + "position_ids", &prompt.positions}};
  if (model.encoder() != nullptr) {
    places[model.description().source()] = model.masks_source() ? &prompt.source_tokens : nullptr;
    if (model.masks_source()) places["attention_mask"] = &prompt.source_mask;
  }
  for (size_t k = 0; k < names.size(); ++k) {
    const auto place = places.find(names[k]);
    if (place == places.end()) {
      std::vector<std::string> known;
      for (const auto& [name, table] : places) known.push_back(name);
      fail(ErrorKind::Value, "there is no input {:?}. The inputs are: {}", names[k], fmt::join(known, ", "));
    }
    if (std::ranges::count(names, names[k]) > 1) fail(ErrorKind::Value, "input '{}' is given twice", names[k]);
    if (place->second != nullptr) {
      *place->second = table_of(tensors[k], names[k]);
    } else {
      prompt.features = tensors[k];
    }
  }
  return prompt;
}

std::vector<Source> sources_of(const TextModel& model, const Prompt& prompt) {
  if (model.encoder() == nullptr) {
    if (prompt.features || !prompt.source_tokens.empty()) fail(ErrorKind::Value, "the model has no encoder");
    return {};
  }
  if (!model.masks_source()) {
    if (!prompt.features) fail(ErrorKind::Value, "the model's encoder takes features, and none were given");
    return sources_of_features(model, *prompt.features);
  }
  check_table(prompt.source_tokens, "encoder's input");
  check_alike(prompt.source_mask, "attention_mask", prompt.source_tokens);
  std::vector<Source> sources;
  for (const Tokens& tokens : prompt.source_tokens) {
    const Tokens mask = prompt.source_mask.empty() ? Tokens(tokens.size(), 1) : prompt.source_mask[sources.size()];
    sources.push_back({row_tensor<int64_t>(DType::I64, tokens), row_tensor<bool>(DType::Bool, mask)});
  }
  return sources;
}

std::vector<Row> rows_of(const TextModel& model, const Prompt& prompt, bool skips_padding) {
  check_table(prompt.tokens, "prompt");
  check_alike(prompt.mask, "attention_mask", prompt.tokens);
  check_alike(prompt.positions, "position_ids", prompt.tokens);
  if (std::ssize(prompt.tokens[0]) > model.capacity()) {
    fail(ErrorKind::Value, "the sequence has {} tokens, but the model was compiled with max_length={}",
         prompt.tokens[0].size(), model.capacity());
  }
  std::vector<Row> rows(prompt.tokens.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    int64_t counted = 0;
    for (size_t k = 0; k < prompt.tokens[row].size(); ++k) {
      const bool is_shown = prompt.mask.empty() || prompt.mask[row][k] != 0;
      const int64_t position = is_shown || !skips_padding ? counted++ : 0;
      rows[row].push_back(
          {prompt.tokens[row][k], prompt.positions.empty() ? position : prompt.positions[row][k], is_shown});
    }
  }
  return rows;
}

Batch batch_for(const TextModel& model, Prompt prompt, const Settings& settings, const NextLogits& next_logits) {
  std::vector<Source> sources = sources_of(model, prompt);
  const bool is_decoder = model.encoder() == nullptr;
  if (prompt.tokens.empty() && is_decoder && settings.bos_token_id) {
    prompt.tokens = {{*settings.bos_token_id}};
  } else if (prompt.mask.empty() && is_decoder) {
    prompt.mask = mask_of_padding(prompt.tokens, settings);
  } else if (!is_decoder) {
    const std::optional<Token> start =
        settings.decoder_start_token_id ? settings.decoder_start_token_id : settings.bos_token_id;
    if (prompt.tokens.empty()) {
      if (!start) fail(ErrorKind::Value, "the decoder needs a decoder_start_token_id, or a prompt");
      prompt.tokens = decoder_prompts(*start, sources, settings, next_logits);
    } else if (start && model.masks_source()) {
      begin_with(*start, prompt);
    }
  }
  if (is_decoder && (settings.language || settings.task)) fail(ErrorKind::Value, "the model has no language or task");
  return {rows_of(model, prompt, is_decoder), std::move(sources)};
}

}  // namespace spotweld::weld
