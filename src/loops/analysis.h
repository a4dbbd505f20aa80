// What a kernel can tell about itself: its accesses, its work and the variables behind each value.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>

#include "loops/body.h"

namespace spotweld::loops {

// A set of Loop variables. Those with more than one value number at most 63, as their product fits in an int64.
using VarSet = uint64_t;
constexpr VarSet var_bit(int id) { return VarSet{1} << id; }
VarSet row_vars(const Kernel& kernel);
// For each instruction, the variables that its value changes with.
std::vector<VarSet> dependences(const Kernel& kernel);

// The iterations that the variables in `vars` have together, estimated where sizes decide.
int64_t iterations(const Kernel& kernel, VarSet vars);

// The distance given to a step that follows data, and so may land anywhere.
constexpr int64_t kFarStride = int64_t{1} << 40;

struct Access {
  Id id = 0;
  int buffer = 0;
  Expr index;
  bool writes = false;
  int64_t bytes = 0;             // An upper bound on the distinct bytes that it touches.
  std::vector<int64_t> strides;  // For each variable, how far a typical step moves the address, in elements.
};
std::vector<Access> accesses(const Kernel& kernel);
// Sorted, without repeats. The first two leave out the third.
std::vector<int> buffers_read(const Kernel& kernel);
std::vector<int> buffers_written(const Kernel& kernel);
std::vector<int> buffers_between_stages(const Kernel& kernel);

// Along how many different variables its large accesses are contiguous.
int contiguous_directions(const Kernel& kernel);
inline bool transposes(const Kernel& kernel) { return contiguous_directions(kernel) > 1; }

// Whether every access outside the row is contiguous, or stays put, over each aligned run of `width` values of `var`.
bool is_contiguous(const Kernel& kernel, int var, int width);

std::string mnemonic(const Instr& instr);  // "load", "exp", "sum"...
std::map<std::string, int> op_counts(const Body& body);
int cost_of(const Instr& instr);  // Roughly, in vector instructions.
int64_t cost_of(const Body& body);
const Fault* fault_of(const Instr& instr);
bool can_fault(const Body& body);

// The first instruction of a kind.
template <class Kind>
std::optional<Id> find(const Kernel& kernel) {
  const auto found = std::ranges::find_if(kernel.body, [](const Instr& instr) { return instr.is<Kind>(); });
  return found == kernel.body.end() ? std::nullopt : std::optional(static_cast<Id>(found - kernel.body.begin()));
}
template <class Kind>
bool contains(const Kernel& kernel) {
  return find<Kind>(kernel).has_value();
}

// Whether the kernel only moves elements, from one load to one store.
bool is_copy(const Kernel& kernel);
// Whether it is attention that leaves its softmax unfinished.
bool attends_in_pieces(const Kernel& kernel);
// Whether the result depends on the order of the row.
bool has_ordered_row(const Kernel& kernel);

}  // namespace spotweld::loops
