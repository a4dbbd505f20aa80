// What one call of `generate` is to do. The names and meanings are those of transformers' GenerationConfig.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace spotweld::weld {

using Token = int64_t;
using Tokens = std::vector<Token>;

struct Settings {
  std::optional<int64_t> max_length, max_new_tokens, min_length, min_new_tokens;
  std::optional<double> max_time;
  int64_t num_return_sequences = 1;

  bool do_sample = false;
  std::optional<uint64_t> seed;
  double temperature = 1;
  int64_t top_k = 50;  // 0 for all.
  double top_p = 1;
  double min_p = 0;

  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;
  std::vector<Tokens> bad_words_ids;
  Tokens suppress_tokens, begin_suppress_tokens;
  std::optional<Token> forced_bos_token_id;
  Tokens forced_eos_token_id;

  std::optional<Token> bos_token_id, pad_token_id, decoder_start_token_id;
  Tokens eos_token_id;

  // The rest is for a decoder whose prompt says what to do with the source, as in speech recognition.
  std::vector<std::optional<Token>> forced_decoder_ids;  // From position 1 on.
  std::optional<std::string> language, task;
  std::map<std::string, Token> lang_to_id, task_to_id;
  std::optional<Token> no_timestamps_token_id;
};

// The attachment "spotweld.generation" of a file.
class Description {
 public:
  explicit Description(std::string_view json);

  // The model's settings, but for those in the JSON object `overrides`, which may be empty. Null gives a setting its
  // neutral value. An unknown name or a bad value is a Value error, and a setting that the loop lacks is Unsupported.
  Settings settings(std::string_view overrides) const;

  const std::string& source() const { return source_; }  // The name of an encoder's input.
  // Whether the model, when it is given no positions, counts only the tokens that the mask shows.
  bool positions_skip_padding() const { return positions_skip_padding_; }

 private:
  std::string defaults_;
  std::string source_;
  bool positions_skip_padding_ = false;
};

}  // namespace spotweld::weld
