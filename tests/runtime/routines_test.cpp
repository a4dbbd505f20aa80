#include "runtime/routines.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "plan/abi.h"

namespace spotweld::runtime {
namespace {

template <class Function>
Function* routine(Routine which) {
  return reinterpret_cast<Function*>(const_cast<void*>(routine_table()[static_cast<int>(which)]));
}
using Sort = void(SortItem*, int64_t, int64_t);

// Keys of both signs, with `bits` significant bits.
std::vector<SortItem> random_items(std::mt19937_64& random, int64_t length, int bits) {
  std::vector<SortItem> items(length);
  for (int64_t i = 0; i < length; ++i) items[i] = {static_cast<int64_t>(random()) >> (64 - bits), i};
  return items;
}

std::vector<int64_t> first(const std::vector<SortItem>& items, int64_t count, int64_t SortItem::* field) {
  std::vector<int64_t> found(count);
  for (int64_t i = 0; i < count; ++i) found[i] = items[i].*field;
  return found;
}

TEST(Routines, StableSortKeepsEqualKeysInOrder) {
  std::mt19937_64 random(1);
  for (const int64_t length : {0, 1, 7, 8, 9, 100, 255, 256, 3000}) {
    for (const int bits : {1, 4, 12, 32, 64}) {
      std::vector<SortItem> expected = random_items(random, length, bits);
      std::vector<SortItem> items = expected;
      items.resize(2 * length);
      routine<Sort>(Routine::stable_sort)(items.data(), length, length);
      std::ranges::sort(expected, {}, [](const SortItem& item) { return std::pair(item.key, item.position); });
      EXPECT_EQ(first(items, length, &SortItem::position), first(expected, length, &SortItem::position));
    }
  }
}

TEST(Routines, TopFindsTheSmallestKeys) {
  std::mt19937_64 random(2);
  for (const int64_t count : {0, 1, 4, 5, 300}) {
    for (const Routine which : {Routine::top_sorted, Routine::top_unsorted}) {
      std::vector<SortItem> items = random_items(random, 300, 6);
      std::vector<int64_t> expected = first(items, 300, &SortItem::key);
      std::ranges::sort(expected);
      expected.resize(count);
      routine<Sort>(which)(items.data(), 300, count);
      std::vector<int64_t> found = first(items, count, &SortItem::key);
      if (which == Routine::top_unsorted) std::ranges::sort(found);
      EXPECT_EQ(found, expected);
    }
  }
}

TEST(Routines, AreWhereTheirNamesSay) {
  EXPECT_DOUBLE_EQ(routine<double(double)>(Routine::sin)(0.5), std::sin(0.5));
  EXPECT_DOUBLE_EQ(routine<double(double)>(Routine::lgamma)(4), std::log(6.0));
  EXPECT_EQ(routine<double(double, double)>(Routine::pow)(2, 5), 32);
  EXPECT_EQ(routine<double(double, double)>(Routine::hypot)(3, 4), 5);
}

}  // namespace
}  // namespace spotweld::runtime
