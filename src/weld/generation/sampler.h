// Chooses the next token from its logits, with transformers' rules in transformers' order.
#pragma once

#include <span>

#include "weld/generation/settings.h"

namespace spotweld::weld {

// Lengths of the whole sequence, with its prompt.
struct Lengths {
  int64_t prompt = 0;
  int64_t least = 0;  // Before that, no end token is chosen.
  int64_t most = 0;
};
// A Value error if they leave no room for a token.
Lengths lengths_for(const Settings& settings, int64_t prompt);

class Sampler {
 public:
  Sampler(const Settings& settings, Lengths lengths) : settings_(settings), lengths_(lengths) {}

  // `sequence` is all that came before, of which the first `padding` tokens are no text. `logits` are overwritten, and
  // `uniform` is in [0, 1). It is a Runtime error if they hold a NaN, or if the settings rule out every token.
  Token choose(std::span<float> logits, std::span<const Token> sequence, int64_t padding, double uniform);

 private:
  struct Candidate {
    float weight;  // First its logit.
    int32_t token;
  };
  void penalize(std::span<float> logits, std::span<const Token> text);
  void rule_out(std::span<float> logits, std::span<const Token> sequence) const;
  void keep_top_k(std::span<const float> logits);
  void keep_top_p();
  Token draw(std::span<const float> logits, float best, double uniform);

  const Settings& settings_;
  Lengths lengths_;
  std::vector<Candidate> candidates_;
  std::vector<float> scratch_;
};

}  // namespace spotweld::weld
