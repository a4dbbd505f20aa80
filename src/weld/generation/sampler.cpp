#include "weld/generation/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "support/error.h"

namespace spotweld::weld {
namespace {

constexpr int64_t kDefaultNewTokens = 20;  // As in transformers.

bool is_in(std::span<const float> logits, Token token) { return token >= 0 && token < std::ssize(logits); }

void suppress(std::span<float> logits, std::span<const Token> tokens) {
  for (const Token token : tokens) {
    if (is_in(logits, token)) logits[token] = -INFINITY;
  }
}

void force(std::span<float> logits, std::span<const Token> tokens) {
  std::ranges::fill(logits, -INFINITY);
  for (const Token token : tokens) {
    if (!is_in(logits, token)) fail(ErrorKind::Value, "the forced token {} is not in the vocabulary", token);
    logits[token] = 0;
  }
}

// Rules out the last token of `word` if the sequence ends with the others.
void suppress_completion(std::span<float> logits, std::span<const Token> sequence, std::span<const Token> word) {
  const size_t start = word.size() - 1;
  if (start <= sequence.size() && std::ranges::equal(sequence.last(start), word.first(start))) {
    suppress(logits, word.last(1));
  }
}

// NaN if any is. Independent lanes let the compiler vectorise it.
float highest_of(std::span<const float> logits) {
  constexpr size_t kLanes = 16;
  std::array<float, kLanes> highest{};
  highest.fill(-INFINITY);
  std::array<int32_t, kLanes> unordered{};
  const auto take = [&](size_t lane, float x) {
    highest[lane] = x > highest[lane] ? x : highest[lane];
    unordered[lane] |= static_cast<int32_t>(std::isnan(x));
  };
  size_t k = 0;
  for (; k + kLanes <= logits.size(); k += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) take(lane, logits[k + lane]);
  }
  for (; k < logits.size(); ++k) take(0, logits[k]);
  return std::ranges::max(unordered) != 0 ? NAN : std::ranges::max(highest);
}

}  // namespace

Lengths lengths_for(const Settings& settings, int64_t prompt) {
  const int64_t most = settings.max_new_tokens ? prompt + *settings.max_new_tokens
                                               : settings.max_length.value_or(prompt + kDefaultNewTokens);
  if (most <= prompt) {
    fail(ErrorKind::Value, "the prompt has {} tokens, and the setting max_length is {}. Set max_new_tokens", prompt,
         most);
  }
  return {prompt, settings.min_new_tokens ? prompt + *settings.min_new_tokens : settings.min_length.value_or(0), most};
}

// Once for each token, however often it occurs.
void Sampler::penalize(std::span<float> logits, std::span<const Token> text) {
  const auto penalty = static_cast<float>(settings_.repetition_penalty);
  candidates_.clear();
  for (const Token token : text) {
    if (is_in(logits, token)) candidates_.push_back({logits[token], static_cast<int32_t>(token)});
  }
  for (const auto [logit, token] : candidates_) logits[token] = logit < 0 ? logit * penalty : logit / penalty;
}

void Sampler::rule_out(std::span<float> logits, std::span<const Token> sequence) const {
  const int64_t length = std::ssize(sequence);
  if (const int64_t size = settings_.no_repeat_ngram_size; size > 0) {
    for (int64_t k = 0; k + size <= length; ++k) suppress_completion(logits, sequence, sequence.subspan(k, size));
  }
  for (const Tokens& word : settings_.bad_words_ids) {
    const bool is_end = word.size() == 1 && std::ranges::count(settings_.eos_token_id, word[0]) > 0;
    if (!is_end && std::ssize(word) <= length) suppress_completion(logits, sequence, word);
  }
  if (length < lengths_.least) suppress(logits, settings_.eos_token_id);
  const std::optional<Token>& first = settings_.forced_bos_token_id;
  if (first && length == 1) force(logits, {&*first, 1});
  if (!settings_.forced_eos_token_id.empty() && length == lengths_.most - 1) {
    force(logits, settings_.forced_eos_token_id);
  }
  suppress(logits, settings_.suppress_tokens);
  const int64_t begin = lengths_.prompt == 1 && first ? 2 : lengths_.prompt;
  if (length == begin) suppress(logits, settings_.begin_suppress_tokens);
}

// With all that tie for the last place.
void Sampler::keep_top_k(std::span<const float> logits) {
  float least = -INFINITY;
  if (settings_.top_k > 0 && settings_.top_k < std::ssize(logits)) {
    scratch_.resize(settings_.top_k);
    std::ranges::partial_sort_copy(logits, scratch_, std::greater());
    least = scratch_.back();
  }
  candidates_.clear();
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= least && logits[token] > -INFINITY) candidates_.push_back({logits[token], token});
  }
}

// The fewest of the best that have `top_p` of the weight.
void Sampler::keep_top_p() {
  double total = 0;
  for (const Candidate& candidate : candidates_) total += candidate.weight;
  // Those below this have less than the rest of the weight between them, so they need no sorting. The best weighs 1.
  const double negligible = std::min(1.0, (1 - settings_.top_p) * total / static_cast<double>(candidates_.size()));
  std::erase_if(candidates_, [&](const Candidate& candidate) { return candidate.weight < negligible; });
  std::ranges::stable_sort(candidates_, std::greater(), &Candidate::weight);
  size_t kept = 1;
  for (double sum = candidates_[0].weight; kept < candidates_.size() && sum < settings_.top_p * total; ++kept) {
    sum += candidates_[kept].weight;
  }
  candidates_.resize(kept);
}

Token Sampler::draw(std::span<const float> logits, float best, double uniform) {
  keep_top_k(logits);
  for (Candidate& candidate : candidates_) {
    candidate.weight = std::exp(static_cast<float>((candidate.weight - best) / settings_.temperature));
  }
  if (settings_.top_p < 1) keep_top_p();
  std::erase_if(candidates_, [&](const Candidate& one) { return one.weight < settings_.min_p || one.weight == 0; });
  double remaining = 0;
  for (const Candidate& candidate : candidates_) remaining += candidate.weight;
  remaining *= uniform;
  for (const auto [weight, token] : candidates_) {
    remaining -= weight;
    if (remaining < 0) return token;
  }
  return candidates_.back().token;
}

Token Sampler::choose(std::span<float> logits, std::span<const Token> sequence, int64_t padding, double uniform) {
  if (settings_.repetition_penalty != 1) penalize(logits, sequence.subspan(padding));
  rule_out(logits, sequence);
  const float best = highest_of(logits);
  if (best == -INFINITY) fail(ErrorKind::Runtime, "the settings rule out every token at position {}", sequence.size());
  if (!std::isfinite(best)) {
    fail(ErrorKind::Runtime, "the model's logits for position {} hold NaN or infinity", sequence.size());
  }
  return settings_.do_sample ? draw(logits, best, uniform) : std::ranges::find(logits, best) - logits.begin();
}

}  // namespace spotweld::weld
