#include "runtime/routines.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "plan/abi.h"

namespace spotweld::runtime {
namespace {

constexpr int64_t kInsertionLength = 8;  // Items in the runs that merging starts from.
constexpr int64_t kRadixLength = 256;    // Items: from here on, a pass costs more than its 256 counters.

constexpr auto by_key = [](const SortItem& a, const SortItem& b) { return a.key < b.key; };

void insertion_sort(SortItem* items, int64_t length) {
  for (int64_t i = 1; i < length; ++i) {
    const SortItem item = items[i];
    int64_t place = i;
    for (; place > 0 && item.key < items[place - 1].key; --place) items[place] = items[place - 1];
    items[place] = item;
  }
}

// Both sorts go back and forth between two arrays, and return the one that holds the result.
SortItem* merge_sort(SortItem* from, SortItem* to, int64_t length) {
  for (int64_t i = 0; i < length; i += kInsertionLength) {
    insertion_sort(from + i, std::min(kInsertionLength, length - i));
  }
  for (int64_t run = kInsertionLength; run < length; run *= 2, std::swap(from, to)) {
    for (int64_t i = 0; i < length; i += 2 * run) {
      SortItem* middle = from + std::min(i + run, length);
      std::merge(from + i, middle, middle, from + std::min(i + 2 * run, length), to + i, by_key);
    }
  }
  return from;
}

// Sorts by the distance from the least key, one byte at a time, and skips the bytes in which no keys differ.
SortItem* radix_sort(SortItem* from, SortItem* to, int64_t length) {
  const auto least = static_cast<uint64_t>(std::min_element(from, from + length, by_key)->key);
  const auto distance = [least](const SortItem& item) { return static_cast<uint64_t>(item.key) - least; };
  uint64_t used_bits = 0;
  for (int64_t i = 0; i < length; ++i) used_bits |= distance(from[i]);
  for (int shift = 0; shift < 64; shift += 8) {
    if ((used_bits >> shift & 0xff) == 0) continue;
    std::array<int64_t, 256> places{};
    for (int64_t i = 0; i < length; ++i) ++places[distance(from[i]) >> shift & 0xff];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (int64_t i = 0; i < length; ++i) to[places[distance(from[i]) >> shift & 0xff]++] = from[i];
    std::swap(from, to);
  }
  return from;
}

void stable_sort(SortItem* items, int64_t length, int64_t /*count*/) {
  const SortItem* sorted = (length < kRadixLength ? merge_sort : radix_sort)(items, items + length, length);
  if (sorted != items) std::copy_n(sorted, length, items);
}

// The order of ties falls out of the algorithms, so these are the ones that eager picks, in the same cases.
template <bool kSorted>
void top(SortItem* items, int64_t length, int64_t count) {
  if (count == 0) return;
  if (count * 64 <= length) {
    std::partial_sort(items, items + count, items + length, by_key);
    return;
  }
  std::nth_element(items, items + count - 1, items + length, by_key);
  if (kSorted) std::sort(items, items + count - 1, by_key);
}

// The C library's own lgamma writes a global, on which threads would race.
namespace libm {
using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::cos, std::cosh, std::erf,
    std::erfc, std::exp, std::exp2, std::expm1, std::fmod, std::hypot, std::log, std::log10, std::log1p, std::log2,
    std::pow, std::sin, std::sinh, std::tan, std::tanh;

double lgamma(double x) {
  int sign = 0;
  return lgamma_r(x, &sign);
}
}  // namespace libm

template <class Function>
const void* address_of(Function* function) {
  return reinterpret_cast<const void*>(function);
}

}  // namespace

const void* const* routine_table() {
#define SPOTWELD_UNARY(name) address_of(+[](double x) { return libm::name(x); }),
#define SPOTWELD_BINARY(name) address_of(+[](double x, double y) { return libm::name(x, y); }),
  static const std::array table = {address_of(stable_sort), address_of(top<true>), address_of(top<false>),
                                   SPOTWELD_UNARY_ROUTINES(SPOTWELD_UNARY) SPOTWELD_BINARY_ROUTINES(SPOTWELD_BINARY)};
#undef SPOTWELD_UNARY
#undef SPOTWELD_BINARY
  return table.data();
}

}  // namespace spotweld::runtime
