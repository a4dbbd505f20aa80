#include "driver/memory.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace spotweld {
namespace {

// Each goes to the lowest offset that is free for its whole life. Low offsets are reused most, which also keeps them
// in the cache.
void place_fixed(std::span<const Lifetime> buffers, std::span<const size_t> order, ArenaLayout& layout) {
  int steps = 0;
  for (const Lifetime& buffer : buffers) steps = std::max(steps, buffer.last + 1);
  std::vector<std::vector<size_t>> alive(steps);     // The placed buffers at each step...
  std::vector<std::vector<size_t>> starting(steps);  // ...and those that begin there.
  const auto offset_of = [&](size_t k) { return layout.offsets[k].value(); };
  for (const size_t k : order) {
    const Lifetime& buffer = buffers[k];
    std::vector<size_t> rivals = alive[buffer.first];
    for (int step = buffer.first + 1; step <= buffer.last; ++step) {
      rivals.insert(rivals.end(), starting[step].begin(), starting[step].end());
    }
    std::ranges::sort(rivals, {}, offset_of);
    int64_t offset = 0;
    for (const size_t rival : rivals) {
      if (offset + buffer.bytes.value() <= offset_of(rival)) break;
      offset = std::max(offset, offset_of(rival) + buffers[rival].bytes.value());
    }
    layout.offsets[k] = offset;
    layout.bytes = std::max(layout.bytes.value(), offset + buffer.bytes.value());
    starting[buffer.first].push_back(k);
    for (int step = buffer.first; step <= buffer.last; ++step) alive[step].push_back(k);
  }
}

// Which of two buffers is larger can change with the sizes, so these take turns in slots, each as large as its largest
// tenant. A call then evaluates one short expression for each slot, however deep the model is.
void place_sized(std::span<const Lifetime> buffers, std::span<const size_t> order, ArenaLayout& layout) {
  std::vector<std::vector<size_t>> slots;
  for (const size_t k : order) {
    const auto meets = [&](size_t tenant) {
      return buffers[tenant].first <= buffers[k].last && buffers[k].first <= buffers[tenant].last;
    };
    const auto slot =
        std::ranges::find_if(slots, [&](const auto& tenants) { return std::ranges::none_of(tenants, meets); });
    (slot != slots.end() ? *slot : slots.emplace_back()).push_back(k);
  }
  for (const std::vector<size_t>& tenants : slots) {
    std::vector<Expr> seen;
    Expr bytes = 0;
    for (const size_t k : tenants) {
      layout.offsets[k] = layout.bytes;
      if (std::ranges::count(seen, buffers[k].bytes) == 0) bytes = max(bytes, seen.emplace_back(buffers[k].bytes));
    }
    layout.bytes = layout.bytes + bytes;
  }
}

}  // namespace

// Largest first.
ArenaLayout plan_memory(std::span<const Lifetime> buffers) {
  std::vector<std::tuple<bool, int64_t, size_t>> keys;
  keys.reserve(buffers.size());
  for (const Lifetime& buffer : buffers)
    keys.emplace_back(!buffer.bytes.is_constant(), -estimate(buffer.bytes), keys.size());
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t k) { return keys[k]; });
  const auto fixed = std::ranges::count_if(buffers, &Expr::is_constant, &Lifetime::bytes);

  ArenaLayout layout{std::vector<Expr>(buffers.size())};
  place_fixed(buffers, std::span(order).first(fixed), layout);
  place_sized(buffers, std::span(order).subspan(fixed), layout);
  return layout;
}

}  // namespace spotweld
