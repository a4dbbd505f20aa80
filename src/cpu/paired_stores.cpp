#include "cpu/paired_stores.h"

#include <unordered_map>

namespace spotweld::cpu {

std::map<loops::Id, loops::Id> paired_stores(const loops::Kernel& kernel) {
  std::map<loops::Id, loops::Id> pairs;
  if (kernel.scatters) return pairs;
  std::map<int, std::unordered_map<Expr, loops::Id>> unpaired;  // By buffer and index.
  for (loops::Id id = 0; id < std::ssize(kernel.body); ++id) {
    const loops::Instr& instr = kernel.body[id];
    if (!instr.is<loops::ins::Store>() || instr.mask != loops::kNoMask) continue;
    auto& earlier = unpaired[instr.buffer];
    if (const auto first = earlier.find(instr.index - 1); first != earlier.end()) {
      pairs.emplace(first->second, id);
      earlier.erase(first);
    } else {
      earlier.emplace(instr.index, id);
    }
  }
  return pairs;
}

}  // namespace spotweld::cpu
