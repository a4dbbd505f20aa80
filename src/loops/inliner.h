// Writes the instructions that compute one element of a graph's value, down to the values that are in memory.
#pragma once

#include <unordered_map>

#include "loops/body_builder.h"

namespace spotweld::loops {

// Where a value lies in memory.
struct Home {
  int buffer = -1;
  Expr address = 0;  // In the value's Dim variables.
  explicit operator bool() const { return buffer >= 0; }
  Expr at(const Coords& coords) const { return substitute(address, VarKind::Dim, coords); }
};

class Inliner {
 public:
  // `homes` has an entry for each value of the graph. Random ops load from `seed_buffer`.
  Inliner(const Graph& graph, const std::vector<Home>& homes, int seed_buffer)
      : graph_(graph), homes_(homes), seed_buffer_(seed_buffer) {}

  // Where the mask is false the result is arbitrary, and the coordinates need not be in range.
  Id element(Value value, const Coords& coords, Id mask = kNoMask);
  // The coordinates in a tensor of `shape` that `addressing` gives for the index operands' element `coords`.
  Coords address(const op::Addressing& addressing, const Shape& shape, std::span<const Value> indices,
                 const Coords& coords, Id mask = kNoMask);  // Whether those indices need no clamping.
  Id in_range(const op::Addressing& addressing, const Shape& shape, std::span<const Value> indices,
              const Coords& coords);

  // The results of a region of 0-d elementwise ops.
  std::vector<Id> call(const Graph& region, const std::vector<Id>& arguments);

  void note(const Location& location);
  BodyBuilder& builder() { return builder_; }
  const std::vector<Location>& locations() const { return locations_; }

 private:
  struct Key {
    Value value;
    Coords coords;
    Id mask;
    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    size_t operator()(const Key& key) const;
  };

  Id compute(const Op& op, Value value, const Coords& coords, Id mask);
  std::vector<Id> elements(std::span<const Value> values, const Coords& coords, Id mask);
  Id inside(const Expr& coordinate, const Expr& extent);
  Id random(const op::Random& random, const Shape& shape, const Coords& coords);
  Id pad(const Op& op, const Coords& coords, Id mask);
  Id concat(const Op& op, Coords coords, Id mask);
  Id unrolled_reduction(const Op& op, const Coords& coords, Id mask);
  Id single_step_scan(const Op& op, size_t result, const Coords& coords, Id mask);
  Id search(const Op& op, const Coords& coords, Id mask);

  const Graph& graph_;
  const std::vector<Home>& homes_;
  int seed_buffer_;
  BodyBuilder builder_;
  std::unordered_map<Key, Id, KeyHash> known_;
  std::vector<Location> locations_;
};

// The region of a Scan as a loop body.
Combine lower_combine(const Graph& region);

// `kept` with `reduced` inserted at `axes`, which ascend.
Coords interleave(Coords kept, std::span<const int> axes, std::span<const Expr> reduced);
Shape select_axes(const Shape& shape, std::span<const int> axes);

}  // namespace spotweld::loops
