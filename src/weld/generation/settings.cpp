#include "weld/generation/settings.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "support/error.h"

namespace spotweld::weld {
namespace {

using Json = nlohmann::json;

constexpr int kDescriptionVersion = 1;
constexpr int kMaxJsonDepth = 8;
constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max();

// transformers' other settings, each with the value at which it does nothing.
constexpr std::string_view kLacking = R"({
  "num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0, "dola_layers": null,
  "typical_p": 1, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0, "guidance_scale": 1, "sequence_bias": null,
  "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null,
  "stop_strings": null, "force_words_ids": null, "constraints": null, "token_healing": false,
  "remove_invalid_values": false, "watermarking_config": null, "prompt_lookup_num_tokens": null,
  "assistant_early_exit": null, "return_timestamps": false, "return_dict_in_generate": false, "output_scores": false,
  "output_logits": false, "output_attentions": false, "output_hidden_states": false,
  "logits_processor": [], "stopping_criteria": [], "prefix_allowed_tokens_fn": null, "assistant_model": null,
  "inputs_embeds": null, "encoder_outputs": null, "cache": null, "past_key_values": null})";

// They matter only to beam search or to how transformers computes, and never change the loop's tokens.
bool has_no_bearing(std::string_view name) {
  return name == "length_penalty" || name == "early_stopping" || name == "use_cache" || name == "renormalize_logits";
}

Json parse_object(std::string_view text, const char* subject) {
  const auto limit = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxJsonDepth) fail(ErrorKind::Value, "{} nest too deeply", subject);
    return true;
  };
  Json object = Json::parse(text, limit, false);
  if (!object.is_object()) fail(ErrorKind::Value, "{} are no JSON object", subject);
  return object;
}

// Takes the settings out of a JSON object, so that those which nothing takes remain.
class SettingsReader {
 public:
  explicit SettingsReader(Json object) : object_(std::move(object)) {}

  template <class Field, class Convert>
  void read(const char* name, Field& field, const Convert& convert) {
    const auto found = object_.find(name);
    if (found == object_.end()) return;
    name_ = name;
    given_ = *found;
    object_.erase(found);
    if (!given_.is_null()) field = convert(given_);
  }

  auto integer(int64_t least) const {
    return [this, least](const Json& value) {
      const bool fits = value.is_number_integer() && value.get<double>() <= kMaxCount && value.get<int64_t>() >= least;
      demand(fits, fmt::format("an integer from {} to {}", least, kMaxCount));
      return value.get<int64_t>();
    };
  }
  auto number(double least, double most, const char* words) const {
    return [=, this](const Json& value) {
      demand(value.is_number() && least <= value.get<double>() && value.get<double>() <= most, words);
      return value.get<double>();
    };
  }
  auto tokens() const {
    return [this](const Json& value) {
      Tokens list;
      for (const Json& item : value.is_array() ? value : Json::array({value})) {
        demand(item.is_number_integer(), "a token id, or a list of them");
        list.push_back(item.get<Token>());
      }
      return list;
    };
  }
  void demand(bool holds, std::string_view words) const {
    if (!holds) fail(ErrorKind::Value, "the setting '{}' is {}, but must be {}", name_, given_.dump(), words);
  }

  void refuse_the_rest() const {
    const Json lacking = Json::parse(kLacking);
    for (const auto& [name, value] : object_.items()) {
      if (has_no_bearing(name)) continue;
      if (!lacking.contains(name)) fail(ErrorKind::Value, "generate has no setting {:?}", name);
      if (value.is_null() || value == lacking[name]) continue;
      fail(ErrorKind::Unsupported,
           "a saved model cannot generate with {}={}. Set it to {}, or use what spotweld.for_generation returns", name,
           value.dump(), lacking[name].dump());
    }
  }

 private:
  Json object_;
  const char* name_ = "";
  Json given_;
};

void read_lengths(SettingsReader& in, Settings& out) {
  in.read("max_length", out.max_length, in.integer(1));
  in.read("max_new_tokens", out.max_new_tokens, in.integer(1));
  in.read("min_length", out.min_length, in.integer(0));
  in.read("min_new_tokens", out.min_new_tokens, in.integer(0));
  in.read("max_time", out.max_time, in.number(0, INFINITY, "a number of seconds"));
  in.read("num_return_sequences", out.num_return_sequences, in.integer(1));
}

void read_sampling(SettingsReader& in, Settings& out) {
  in.read("do_sample", out.do_sample, [&](const Json& value) {
    in.demand(value.is_boolean(), "true or false");
    return value.get<bool>();
  });
  in.read("seed", out.seed, [&](const Json& value) {
    in.demand(value.is_number_integer(), "an integer of 64 bits");
    return value.get<uint64_t>();
  });
  const double least = out.do_sample ? std::numeric_limits<double>::min() : 0;
  in.read("temperature", out.temperature, in.number(least, INFINITY, "above 0. For greedy tokens, turn do_sample off"));
  in.read("top_k", out.top_k, in.integer(0));
  in.read("top_p", out.top_p, in.number(0, 1, "a number from 0 to 1"));
  in.read("min_p", out.min_p, in.number(0, 1, "a number from 0 to 1"));
  if (out.num_return_sequences > 1 && !out.do_sample) {
    fail(ErrorKind::Value, "num_return_sequences={} needs do_sample", out.num_return_sequences);
  }
}

void read_tokens(SettingsReader& in, Settings& out) {
  in.read("repetition_penalty", out.repetition_penalty,
          in.number(std::numeric_limits<float>::min(), std::numeric_limits<float>::max(), "a number above 0"));
  in.read("no_repeat_ngram_size", out.no_repeat_ngram_size, in.integer(0));
  in.read("bad_words_ids", out.bad_words_ids, [&](const Json& value) {
    std::vector<Tokens> words;
    for (const Json& word : value) {
      in.demand(value.is_array() && word.is_array() && !word.empty(), "a list of lists of token ids");
      words.push_back(in.tokens()(word));
    }
    return words;
  });
  in.read("suppress_tokens", out.suppress_tokens, in.tokens());
  in.read("begin_suppress_tokens", out.begin_suppress_tokens, in.tokens());
  in.read("forced_bos_token_id", out.forced_bos_token_id, in.integer(0));
  in.read("forced_eos_token_id", out.forced_eos_token_id, in.tokens());
  in.read("bos_token_id", out.bos_token_id, in.integer(-1));
  in.read("pad_token_id", out.pad_token_id, in.integer(-1));
  in.read("decoder_start_token_id", out.decoder_start_token_id, in.integer(0));
  in.read("eos_token_id", out.eos_token_id, in.tokens());
}

void read_decoder_prompt(SettingsReader& in, Settings& out) {
  in.read("forced_decoder_ids", out.forced_decoder_ids, [&](const Json& value) {
    in.demand(value.is_array(), "a list");
    std::vector<std::optional<Token>> forced;
    for (const Json& pair : value) {
      in.demand(pair.is_array() && pair.size() == 2 && pair[0] == forced.size() + 1,
                "pairs of a position and a token, from position 1 on");
      forced.push_back(pair[1].is_null() ? std::nullopt : std::optional(in.integer(0)(pair[1])));
    }
    return forced;
  });
  const auto text = [&](const Json& value) {
    in.demand(value.is_string(), "a string");
    return value.get<std::string>();
  };
  const auto table = [&](const Json& value) {
    in.demand(value.is_object(), "token ids by name");
    std::map<std::string, Token> ids;
    for (const auto& [name, id] : value.items()) ids[name] = in.integer(0)(id);
    return ids;
  };
  in.read("language", out.language, text);
  in.read("task", out.task, text);
  in.read("lang_to_id", out.lang_to_id, table);
  in.read("task_to_id", out.task_to_id, table);
  in.read("no_timestamps_token_id", out.no_timestamps_token_id, in.integer(0));
}

}  // namespace

Description::Description(std::string_view json) {
  const Json object = parse_object(json, "the file's generation settings");
  if (object.value("version", Json()) != kDescriptionVersion) {
    fail(ErrorKind::Unsupported, "the file's generation settings are not of version {}. Upgrade Spotweld",
         kDescriptionVersion);
  }
  defaults_ = object.value("settings", Json::object()).dump();
  if (const Json source = object.value("source", Json()); source.is_string()) source_ = source;
  positions_skip_padding_ = object.value("positions_skip_padding", Json()) == true;
}

Settings Description::settings(std::string_view overrides) const {
  Json merged = parse_object(defaults_, "the file's generation settings");
  const Json given = overrides.empty() ? Json::object() : parse_object(overrides, "the settings");
  merged.update(given);
  Settings settings;
  if (merged.contains("top_k")) settings.top_k = 0;  // Its neutral value is not its default.
  SettingsReader reader(std::move(merged));
  read_lengths(reader, settings);
  read_sampling(reader, settings);
  read_tokens(reader, settings);
  read_decoder_prompt(reader, settings);
  reader.refuse_the_rest();
  return settings;
}

}  // namespace spotweld::weld
