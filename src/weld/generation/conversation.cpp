#include "weld/generation/conversation.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace spotweld::weld {
namespace {

int64_t common_length(const Row& a, const Row& b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

bool are_equal(const Source& a, const Source& b) {
  return std::ranges::equal(a, b, [](const Tensor& x, const Tensor& y) {
    return x.dtype == y.dtype && x.shape == y.shape && std::memcmp(x.data, y.data, bytes_to_allocate(x)) == 0;
  });
}

// Tokens [begin, end) of one row of a tensor of the cache.
Tensor stretch_of(const Tensor& held, size_t row, int64_t begin, int64_t end) {
  return narrow(narrow(held, 0, static_cast<int64_t>(row), 1), 2, begin, end - begin);
}

template <class Element>
std::span<Element> add_dense(std::vector<Tensor>& list, DType dtype, const std::vector<int64_t>& shape) {
  const Tensor& tensor = list.emplace_back(allocate_tensor(dtype, shape, row_major(shape)));
  return {reinterpret_cast<Element*>(tensor.data), bytes_to_allocate(tensor) / sizeof(Element)};
}

}  // namespace

int64_t Conversation::worth_for(const Batch& batch) const {
  int64_t worth = 0;
  for (const Held& held : held_) {
    if (held.encoded && !are_equal(held.encoded->source, batch.sources[0])) continue;
    worth = std::max(worth, common_length(held.slots, batch.rows[0]) + (held.encoded ? 1 : 0));
  }
  return worth;
}

// Rows with equal sources share one result.
std::shared_ptr<const Conversation::Encoded> Conversation::encode(const Source& source, std::span<const Held> more,
                                                                  const Caller& caller) const {
  for (const std::span<const Held> rows : {more, std::span<const Held>(held_)}) {
    for (const Held& held : rows) {
      if (are_equal(held.encoded->source, source)) return held.encoded;
    }
  }
  if (caller.check_interrupt) caller.check_interrupt();
  Encoded encoded{{}, model_.encode(source, caller)};
  for (const Tensor& given : source) encoded.source.push_back(copy_of(given, given.strides));
  return std::make_shared<const Encoded>(std::move(encoded));
}

void Conversation::stack_memory(std::span<const Held> rows) {
  memory_ = rows[0].encoded->memory;
  for (size_t k = 0; k < memory_.size() && rows.size() > 1; ++k) {
    std::vector<int64_t> shape = memory_[k].shape;
    shape[0] = std::ssize(rows);
    const Tensor stacked = allocate_tensor(memory_[k].dtype, shape, row_major(shape));
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const Tensor& own = rows[row].encoded->memory[k];
      if (own.shape != memory_[k].shape) fail(ErrorKind::Value, "the encoder gives each row another shape");
      copy_elements(own, narrow(stacked, 0, row, 1));
    }
    memory_[k] = stacked;
  }
}

// Gives each row the beginning of the old row that is its origin.
void Conversation::move_rows(std::span<const Origin> origins) {
  const bool stays = origins.size() == held_.size();
  const std::vector<Tensor> target = stays ? cache_ : model_.empty_cache(std::ssize(origins));
  std::vector<int64_t> present(origins.size());
  for (size_t row = 0; stays && row < origins.size(); ++row) {
    const Held& origin = held_[origins[row].row];
    if (origin.encoded == held_[row].encoded) present[row] = common_length(origin.slots, held_[row].slots);
  }
  for (size_t k = 0; k < cache_.size(); ++k) {
    std::vector<std::pair<Tensor, Tensor>> copies;  // Rows may change places, so all are read before any is written.
    for (size_t row = 0; row < origins.size(); ++row) {
      if (present[row] >= origins[row].length) continue;
      const Tensor from = stretch_of(cache_[k], origins[row].row, present[row], origins[row].length);
      copies.emplace_back(stays ? copy_of(from, row_major(from.shape)) : from,
                          stretch_of(target[k], row, present[row], origins[row].length));
    }
    for (const auto& [from, to] : copies) copy_elements(from, to);
  }
  cache_ = target;
}

// Afterwards each row of the cache holds a beginning of the batch's, of at most `limit` tokens.
void Conversation::adopt(const Batch& batch, int64_t limit, const Caller& caller) {
  std::vector<Held> rows;
  std::vector<Origin> origins;
  for (size_t row = 0; row < batch.rows.size(); ++row) {
    const auto encoded = batch.sources.empty() ? nullptr : encode(batch.sources[row], rows, caller);
    Origin best;
    for (size_t step = 0; step < held_.size() && best.length < limit; ++step) {
      const size_t old = (row + step) % held_.size();  // A row's own place comes first, as it needs no copy.
      if (held_[old].encoded != encoded) continue;
      const int64_t length = std::min(common_length(held_[old].slots, batch.rows[row]), limit);
      if (length > best.length) best = {old, length};
    }
    origins.push_back(best);
    rows.push_back({{batch.rows[row].begin(), batch.rows[row].begin() + best.length}, encoded});
  }
  try {
    if (rows[0].encoded && !std::ranges::equal(rows, held_, {}, &Held::encoded, &Held::encoded)) stack_memory(rows);
    move_rows(origins);
  } catch (...) {
    held_.clear();
    throw;
  }
  held_ = std::move(rows);
  reused_ = origins[0].length;
}

// Puts tokens [lo, hi) of some rows in the cache, and gives the logits of the last `count`.
Tensor Conversation::decode(const Batch& batch, size_t first, size_t rows, Range tokens, int64_t count,
                            const Caller& caller) {
  if (caller.check_interrupt) caller.check_interrupt();
  const auto height = static_cast<int64_t>(rows);
  const int64_t width = tokens.hi - tokens.lo;
  std::vector<Tensor> arguments;
  auto id = add_dense<int64_t>(arguments, DType::I64, {height, width}).begin();
  auto position = add_dense<int64_t>(arguments, DType::I64, {height, width}).begin();
  auto shown = add_dense<bool>(arguments, DType::Bool, {height, tokens.hi}).begin();
  const std::span<int64_t> keep = add_dense<int64_t>(arguments, DType::I64, {count});
  std::iota(keep.begin(), keep.end(), width - count);
  for (size_t row = first; row < first + rows; ++row) {
    const std::span<const Slot> slots = std::span(batch.rows[row]).first(tokens.hi);
    id = std::ranges::transform(slots.last(width), id, &Slot::token).out;
    position = std::ranges::transform(slots.last(width), position, &Slot::position).out;
    shown = std::ranges::transform(slots, shown, &Slot::is_shown).out;
    held_[row].slots.resize(tokens.lo);  // The rest is overwritten, even if the call fails.
  }
  for (const std::vector<Tensor>* list : {&cache_, &memory_}) {
    for (const Tensor& tensor : *list) arguments.push_back(narrow(tensor, 0, static_cast<int64_t>(first), height));
  }
  Tensor logits = model_.decode(arguments, caller);
  for (size_t row = first; row < first + rows; ++row) {
    const auto slots = batch.rows[row].begin();
    held_[row].slots.insert(held_[row].slots.end(), slots + tokens.lo, slots + tokens.hi);
  }
  return logits;
}

// In chunks. `logits` is the row's part of the result.
void Conversation::read_row(const Batch& batch, size_t row, const Tensor& logits, const Caller& caller) {
  const Row& slots = batch.rows[row];
  const int64_t length = batch.length();
  const int64_t wanted = length - logits.shape[1];
  Row& held = held_[row].slots;
  for (size_t earlier = 0; earlier < row; ++earlier) {
    if (held_[earlier].encoded != held_[row].encoded) continue;
    const int64_t shared = std::min(common_length(batch.rows[earlier], slots), wanted);
    if (shared <= std::ssize(held)) continue;
    for (const Tensor& tensor : cache_) {
      copy_elements(stretch_of(tensor, earlier, std::ssize(held), shared),
                    stretch_of(tensor, row, std::ssize(held), shared));
    }
    held.assign(slots.begin(), slots.begin() + shared);
  }
  // Nothing attends to padding, so zeros stand for it. What was there before may not be finite.
  const int64_t padding = std::min(std::ranges::find(slots, true, &Slot::is_shown) - slots.begin(), wanted);
  if (padding > std::ssize(held)) {
    for (const Tensor& tensor : cache_) fill_with_zeros(stretch_of(tensor, row, std::ssize(held), padding));
    held.assign(slots.begin(), slots.begin() + padding);
  }
  for (int64_t begin = std::ssize(held); begin < length;) {
    const int64_t end = std::min(begin + model_.chunk(), length);
    const int64_t count = end - std::max(begin, wanted);
    const Tensor part = decode(batch, row, 1, {begin, end}, std::max<int64_t>(count, 1), caller);
    if (count > 0) copy_elements(part, narrow(logits, 1, end - count - wanted, count));
    begin = end;
  }
}

Tensor Conversation::read(const Batch& batch, int64_t count, const Caller& caller) {
  const int64_t length = batch.length();
  const int64_t rows = std::ssize(batch.rows);
  adopt(batch, length - count, caller);
  const std::vector<int64_t> shape{rows, count, model_.vocabulary()};
  Tensor logits = allocate_tensor(DType::F32, shape, row_major(shape));
  int64_t known = length;
  for (const Held& held : held_) known = std::min(known, std::ssize(held.slots));
  // A call takes one row or one column of tokens, and reads all the weights. So the fewer calls are the faster.
  if (length - known > rows) {
    for (int64_t row = 0; row < rows; ++row) read_row(batch, row, narrow(logits, 0, row, 1), caller);
    return logits;
  }
  for (int64_t column = known; column < length; ++column) {
    const Tensor part = decode(batch, 0, rows, {column, column + 1}, 1, caller);
    if (column >= length - count) copy_elements(part, narrow(logits, 1, column - (length - count), 1));
  }
  return logits;
}

Tensor Conversation::read_next(const Batch& batch, const Caller& caller) {
  return decode(batch, 0, batch.rows.size(), {batch.length() - 1, batch.length()}, 1, caller);
}

}  // namespace spotweld::weld
