#include "cpu/sort_items.h"

#include <limits>

#include "cpu/vec.h"

namespace spotweld::cpu {
namespace {

// An I64 that orders as the element does, with the wanted end smallest.
Vec sort_key(const Vec& key, bool descending) {
  Vec ordered;
  if (is_float(key.dtype)) {
    const Vec largest = key.function->index(std::numeric_limits<int64_t>::max());
    const Vec bits = bitcast(cast(key, DType::F64) + 0.0, DType::I64);  // Adding zero makes the two zeros one.
    // NOLINTNEXTLINE(misc-redundant-expression): true for NaN
    ordered = select(key != key, largest, select(bits < 0, bits ^ largest, bits));
  } else {
    ordered = cast(key, DType::I64);
  }
  return descending ? ~ordered : ordered;
}

}  // namespace

void store_sort_items(const Pointer& items, const Vec& elements, bool descending, const Vec& first_position,
                      int lanes) {
  Function& function = *items.function;
  const Vec keys = broadcast(sort_key(elements, descending), lanes);
  const Vec positions = lanes == 1 ? first_position : function.ramp(DType::I64, lanes) + first_position;
  std::vector<int> picks;
  for (int lane = 0; lane < lanes; ++lane) picks.insert(picks.end(), {lane, lanes + lane});
  function.store(items, shuffle(keys, positions, picks));
}

Vec load_sorted_positions(const Pointer& items, int lanes) {
  const Vec pairs = items.function->load(items, 2 * lanes);
  std::vector<int> picks(lanes);
  for (int lane = 0; lane < lanes; ++lane) picks[lane] = 2 * lane + 1;
  return shuffle(pairs, pairs, picks);
}

}  // namespace spotweld::cpu
