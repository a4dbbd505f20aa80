#include "loops/merge_kernels.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "loops/analysis.h"
#include "loops/body_builder.h"
#include "loops/match_domains.h"
#include "loops/reindex.h"

namespace spotweld::loops {
namespace {

// Vector instructions. By this size the saved memory traffic is noise, and code generation slows down.
constexpr int64_t kMaxKernelCost = 1500;
// More streams than this overflow the address registers and the hardware prefetchers.
constexpr size_t kMaxKernelBuffers = 24;
// Lanes: no target's vectors span more, so an epilogue that is contiguous over this many is contiguous enough.
constexpr int kWidestVector = 16;

std::optional<Refusal> refuse_outright(const Kernel& first, const Kernel& second) {
  if (first.prepare != second.prepare) return "one runs once and the other in every call";
  if (!first.stages.empty() || !second.stages.empty()) return "one is tiled with other kernels";
  if (first.scatters || second.scatters) return "a scatter needs all of its target";
  if (contains<ins::Sort>(first) || contains<ins::Sort>(second)) return "a sort runs one element at a time";
  if (contains<ins::Quantize>(first) || contains<ins::Quantize>(second)) return "quantising works on whole groups";
  if (attends_in_pieces(first)) return "the pieces of a softmax must all be finished first";
  if (second.tile) return "a contraction reads each element many times";
  if (cost_of(first.body) + cost_of(second.body) > kMaxKernelCost) return "the kernel would be too long";
  if ((first.has_row() && transposes(second) && !second.has_row()) ||
      (second.has_row() && transposes(first) && !first.has_row())) {
    return "a transpose runs in tiles, and a row does not";
  }
  return std::nullopt;
}

// Overwriting an input, or state, is safe if each iteration reads only the element that it then writes.
std::optional<Refusal> refuse_in_place(const Kernel& kernel, const std::vector<Buffer>& buffers) {
  for (const Instr& store : kernel.body) {
    if (!store.is<ins::Store>()) continue;
    const bool input = buffers[store.buffer].origin == Origin::Input;
    if (!input && !buffers[store.buffer].updated) continue;
    if (input && can_fault(kernel.body)) return "a fault would leave an input half written";
    for (const Instr& read : kernel.body) {
      if (read.buffer < 0 || read.is<ins::Store>()) continue;
      const bool same_element = read.is<ins::Load>() && read.index == store.index && !kernel.has_row();
      if ((input && buffers[read.buffer].origin == Origin::Opaque) || (read.buffer == store.buffer && !same_element)) {
        return input ? "a write to an input could overtake a read of it"
                     : "a write to state could overtake a read of it";
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::variant<Kernel, Refusal> merge_kernels(const Kernel& first, const Kernel& second,
                                            const std::vector<Buffer>& buffers, const std::vector<int>& internal) {
  if (const auto refusal = refuse_outright(first, second)) return *refusal;
  const std::optional<SharedDomain> domain = match_domains(first, second);
  if (!domain) return "their loops do not line up";

  BodyBuilder builder;
  builder.splice(first.body, domain->first);
  std::multimap<int, Instr> stores;
  for (const Instr& instr : builder.body()) {
    if (instr.is<ins::Store>()) stores.emplace(instr.buffer, instr);
  }
  bool forwarded = true;
  builder.splice(second.body, domain->second, [&](const Instr& instr) -> std::optional<Id> {
    const auto [begin, end] = stores.equal_range(instr.buffer);
    if (begin == end || instr.is<ins::Store>()) return std::nullopt;
    const auto store = std::find_if(begin, end, [&](const auto& entry) { return entry.second.index == instr.index; });
    if (store == end || !instr.is<ins::Load>()) {
      forwarded = false;
      return std::nullopt;
    }
    const Id value = store->second.operands[0];
    if (instr.mask == kNoMask) return value;
    return builder.select(instr.mask, value, builder.constant(Scalar::of_int(instr.dtype, 0)));
  });
  if (!forwarded) return "the consumer reads elements that other iterations write";

  Kernel merged{domain->extents, domain->parallel, {}, first.tile, false, first.prepare, first.locations};
  merged.body = without_dead_code(builder.body(),
                                  [&](const Instr& store) { return std::ranges::count(internal, store.buffer) == 0; });
  for (const Location& location : second.locations) {
    if (std::ranges::count(merged.locations, location) == 0) merged.locations.push_back(location);
  }
  if (buffers_read(merged).size() + buffers_written(merged).size() > kMaxKernelBuffers) {
    return "the kernel would use too many buffers";
  }
  if (const auto refusal = refuse_in_place(merged, buffers)) return *refusal;
  if (merged.tile && !is_contiguous(merged, merged.parallel - 1, std::gcd(merged.tile->lanes, kWidestVector))) {
    return "the epilogue would cross the tile's lanes";
  }
  if (!merged.has_row() && contiguous_directions(merged) > 2 && contiguous_directions(first) <= 2 &&
      contiguous_directions(second) <= 2) {
    return "a transpose has only two directions";
  }
  return normalize_loops(std::move(merged));
}

}  // namespace spotweld::loops
