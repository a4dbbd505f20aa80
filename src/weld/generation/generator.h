// The loop that generates tokens, for Python, C and the command. Any number of threads may use a generator at once.
#pragma once

#include <list>
#include <mutex>

#include "weld/generation/prompt.h"

namespace spotweld::weld {

// Why the last sequence ended.
enum class Stop : uint8_t { EndToken, Length, Capacity, Time, Listener };

struct Generated {
  Table sequences;  // Each starts with its prompt. Those that ended early are filled with the pad token.
  int64_t prompt_length = 0;
  int64_t reused = 0;  // The tokens of the first prompt that were in the cache.
  Stop stop = Stop::EndToken;
};

struct Listener {
  std::function<void(const Table& prompts)> on_prompt = {};
  std::function<bool(const Tokens& tokens)> on_tokens = {};  // One for each sequence. False ends them all.
};

class Generator {
 public:
  explicit Generator(std::shared_ptr<Module> module) : model_(std::move(module)) {}

  const TextModel& model() const { return model_; }

  Generated generate(const Prompt& prompt, const Settings& settings, const Listener& listener, const Caller& caller);
  // Of each sequence's last `count` tokens, or of all for 0, as [sequences, tokens, vocabulary].
  Tensor logits(const Prompt& prompt, int64_t count, const Caller& caller);
  // Frees the caches that no call is using.
  void reset();

 private:
  class Loan;

  TextModel model_;
  std::mutex mutex_;              // Whoever holds it has a ForkDelay too.
  std::list<Conversation> idle_;  // There are as many as calls have run at once. The least recently used is first.
};

}  // namespace spotweld::weld
