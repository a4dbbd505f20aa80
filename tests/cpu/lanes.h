// Runs a test for every target and every number of lanes, on arrays of any dtype.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "cpu/executable.h"

namespace spotweld::cpu {

inline void for_each_shape(std::initializer_list<int> lane_counts,
                           const std::function<void(const Target&, DType, int)>& test) {
  for (const Target& target : runnable_targets()) {
    for (const DTypeTraits& row : kDTypes) {
      const DType dtype = row.dtype;
      if (is_complex(dtype)) continue;
      for (const int lanes : lane_counts) {
        SCOPED_TRACE(fmt::format("{} lanes of {} on {}", lanes, name_of(dtype), to_string(target)));
        test(target, dtype, lanes);
      }
    }
  }
}

// Elements that end at an inaccessible page.
class Elements {
 public:
  Elements(DType dtype, size_t count) : size_(byte_size(dtype)), memory_(count * size_) {}
  explicit Elements(const std::vector<Scalar>& values) : Elements(values.at(0).dtype(), values.size()) {
    for (size_t i = 0; i < values.size(); ++i) set_bits(i, values[i].bits());
  }

  void* data() const { return memory_.data(); }
  void set_bits(size_t i, uint64_t bits) const { std::memcpy(memory_.data() + i * size_, &bits, size_); }
  uint64_t bits(size_t i) const {
    uint64_t bits = 0;
    std::memcpy(&bits, memory_.data() + i * size_, size_);
    return bits;
  }

 private:
  size_t size_;
  GuardedMemory memory_;
};

// Values that tell their positions apart, as far as the dtype can.
inline std::vector<Scalar> numbered(DType dtype, int count) {
  std::vector<Scalar> values(count);
  for (int i = 0; i < count; ++i) values[i] = Scalar::of_int(dtype, (i + 1) % (dtype == DType::Bool ? 3 : 251));
  return values;
}

}  // namespace spotweld::cpu
