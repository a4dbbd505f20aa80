// A cache of keys and values, with the tokens that it holds. It has no lock of its own.
#pragma once

#include "weld/generation/text_model.h"

namespace spotweld::weld {

// A token in its place.
struct Slot {
  Token token = 0;
  int64_t position = 0;
  bool is_shown = true;  // False for padding.
  bool operator==(const Slot&) const = default;
};
using Row = std::vector<Slot>;

// What an encoder takes for one row: the source and perhaps its mask, row-major and with a batch of 1.
using Source = std::vector<Tensor>;

// Whole sequences of one length.
struct Batch {
  std::vector<Row> rows;
  std::vector<Source> sources = {};  // One for each row, if the model has an encoder.

  int64_t length() const { return std::ssize(rows[0]); }
};

class Conversation {
 public:
  explicit Conversation(const TextModel& model) : model_(model) {}

  // The logits of each row's last `count` tokens, as [rows, count, vocabulary]. Whatever beginning a row shares with
  // any earlier row is not computed again, which also serves beams that change places.
  Tensor read(const Batch& batch, int64_t count, const Caller& caller);
  // The same for one token, where `batch` is the one that was last read, with one more in each row.
  Tensor read_next(const Batch& batch, const Caller& caller);

  // How much work `read` would be spared.
  int64_t worth_for(const Batch& batch) const;
  int64_t reused() const { return reused_; }  // The tokens of its first row that the last `read` found in the cache.

 private:
  struct Encoded {
    Source source;
    std::vector<Tensor> memory;
  };
  struct Held {
    Row slots;
    std::shared_ptr<const Encoded> encoded;
  };
  struct Origin {
    size_t row = 0;
    int64_t length = 0;
  };

  std::shared_ptr<const Encoded> encode(const Source& source, std::span<const Held> more, const Caller& caller) const;
  void adopt(const Batch& batch, int64_t limit, const Caller& caller);
  void move_rows(std::span<const Origin> origins);
  void stack_memory(std::span<const Held> rows);
  void read_row(const Batch& batch, size_t row, const Tensor& logits, const Caller& caller);
  Tensor decode(const Batch& batch, size_t first, size_t rows, Range tokens, int64_t count, const Caller& caller);

  const TextModel& model_;
  std::vector<Held> held_;
  std::vector<Tensor> cache_;
  std::vector<Tensor> memory_;  // Of all rows.
  int64_t reused_ = 0;
};

}  // namespace spotweld::weld
