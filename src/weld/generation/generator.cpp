#include "weld/generation/generator.h"

#include <algorithm>
#include <chrono>

#include "weld/fork_gate.h"
#include "weld/generation/sampler.h"

namespace spotweld::weld {
namespace {

void check_sources(const Batch& batch) {
  if (batch.sources.empty() || batch.sources.size() == batch.rows.size()) return;
  fail(ErrorKind::Value, "the encoder's input has {} rows, but the decoder's has {}", batch.sources.size(),
       batch.rows.size());
}

template <class Item>
std::vector<Item> with_each_repeated(const std::vector<Item>& items, int64_t times) {
  std::vector<Item> repeated;
  for (const Item& item : items) repeated.insert(repeated.end(), times, item);
  return repeated;
}

// The sequences of one call, as they grow.
class Sequences {
 public:
  Sequences(Batch batch, const Settings& settings, Lengths lengths, const Caller& caller)
      : batch_(std::move(batch)), settings_(settings), sampler_(settings, lengths), has_ended_(batch_.rows.size()) {
    for (const Row& row : batch_.rows) {
      std::ranges::transform(row, std::back_inserter(tokens_.emplace_back()), &Slot::token);
    }
    if (settings.seed) {
      draws_.restart(*settings.seed);
    } else if (settings.do_sample && caller.draw_seed) {
      draws_.restart(caller.draw_seed());
    }
  }

  const Batch& batch() const { return batch_; }
  const Table& tokens() const { return tokens_; }
  bool have_ended() const { return std::ranges::count(has_ended_, false) == 0; }

  // Gives the token that each has got.
  Tokens extend(const Tensor& logits) {
    const size_t width = logits.shape[2];
    Tokens added;
    for (size_t row = 0; row < tokens_.size(); ++row) {
      added.push_back(has_ended_[row] ? settings_.pad_token_id.value_or(settings_.eos_token_id[0])
                                      : choose(row, {reinterpret_cast<float*>(logits.data) + row * width, width}));
      tokens_[row].push_back(added.back());
      // A sequence that has ended repeats its end token to the model, since the pad token may have no embedding.
      const Slot last = batch_.rows[row].back();
      batch_.rows[row].push_back({has_ended_[row] ? last.token : added.back(), last.position + 1});
      if (std::ranges::count(settings_.eos_token_id, added.back()) > 0) has_ended_[row] = true;
    }
    return added;
  }

 private:
  Token choose(size_t row, std::span<float> logits) {
    const Row& slots = batch_.rows[row];
    const int64_t padding = std::ranges::find(slots, true, &Slot::is_shown) - slots.begin();
    const double uniform = static_cast<double>(static_cast<uint64_t>(draws_()) >> 11) * 0x1p-53;
    return sampler_.choose(logits, tokens_[row], padding, uniform);
  }

  Batch batch_;
  const Settings& settings_;
  Sampler sampler_;
  Table tokens_;
  std::vector<bool> has_ended_;
  SeedSequence draws_;
};

}  // namespace

// The sole use of a conversation: the idle one that suits the batch best, or else a new one.
class Generator::Loan {
 public:
  Loan(Generator& generator, const Batch& batch) : generator_(generator) {
    const ForkDelay delay;
    const std::scoped_lock lock(generator.mutex_);
    std::list<Conversation>& idle = generator.idle_;
    if (idle.empty()) idle.emplace_back(generator.model_);
    const auto worth = [&](const Conversation& one) { return one.worth_for(batch); };
    borrowed_.splice(borrowed_.end(), idle, std::ranges::max_element(idle, {}, worth));
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    const ForkDelay delay;
    const std::scoped_lock lock(generator_.mutex_);
    generator_.idle_.splice(generator_.idle_.end(), borrowed_);
  }

  Conversation* operator->() { return &borrowed_.front(); }

 private:
  Generator& generator_;
  std::list<Conversation> borrowed_;
};

Generated Generator::generate(const Prompt& prompt, const Settings& settings, const Listener& listener,
                              const Caller& caller) {
  const auto began = std::chrono::steady_clock::now();
  const auto first_logits = [&](const Batch& start) { return Loan(*this, start)->read(start, 1, caller); };
  const Batch given = batch_for(model_, prompt, settings, first_logits);
  check_sources(given);
  const Lengths lengths = lengths_for(settings, given.length());
  if (given.length() == model_.capacity()) {
    fail(ErrorKind::Value,
         "the prompt has {0} tokens, which leaves no room, since the model was compiled with "
         "max_length={0}",
         given.length());
  }
  Sequences sequences({with_each_repeated(given.rows, settings.num_return_sequences),
                       with_each_repeated(given.sources, settings.num_return_sequences)},
                      settings, lengths, caller);
  const auto reason_to_stop = [&](bool goes_on) -> std::optional<Stop> {
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - began;
    if (sequences.have_ended()) return Stop::EndToken;
    if (sequences.batch().length() == lengths.most) return Stop::Length;
    if (sequences.batch().length() == model_.capacity()) return Stop::Capacity;
    if (settings.max_time && spent.count() > *settings.max_time) return Stop::Time;
    return goes_on ? std::nullopt : std::optional(Stop::Listener);
  };
  if (listener.on_prompt) listener.on_prompt(sequences.tokens());
  Loan conversation(*this, sequences.batch());
  for (Tensor logits = conversation->read(sequences.batch(), 1, caller);;
       logits = conversation->read_next(sequences.batch(), caller)) {
    const Tokens added = sequences.extend(logits);
    if (const std::optional<Stop> stop = reason_to_stop(!listener.on_tokens || listener.on_tokens(added))) {
      return {sequences.tokens(), lengths.prompt, conversation->reused(), *stop};
    }
  }
}

Tensor Generator::logits(const Prompt& prompt, int64_t count, const Caller& caller) {
  if (count < 0) fail(ErrorKind::Value, "logits_to_keep is {}, but must not be negative", count);
  const Batch batch{rows_of(model_, prompt, model_.description().positions_skip_padding()), sources_of(model_, prompt)};
  check_sources(batch);
  return Loan(*this, batch)->read(batch, count == 0 ? batch.length() : std::min(count, batch.length()), caller);
}

void Generator::reset() {
  std::list<Conversation> freed;
  const ForkDelay delay;
  const std::scoped_lock lock(mutex_);
  freed.swap(idle_);
}

}  // namespace spotweld::weld
