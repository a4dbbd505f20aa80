#include "cpu/target.h"

#include <unistd.h>

#include <algorithm>

#include "plan/features.h"
#include "support/error.h"

namespace spotweld::cpu {
namespace {

// Virtual machines may report no size, or that of a cache which many cores share.
int64_t cache_bytes(int name, int64_t usual) {
  const int64_t reported = sysconf(name);
  return reported > 0 ? std::clamp(reported, usual / 2, usual * 4) : usual;
}

Target with_present_features(Isa isa) {
  Target target = target_for(isa);
  target.dot_product = has_feature(dot_product_feature(isa)) == true;
  return target;
}

}  // namespace

Target target_for(Isa isa) {
  // Arm's server cores, from Neoverse N1 on, have at least these caches.
  const Target usual = isa == Isa::Neon ? Target{isa, int64_t{64} << 10, int64_t{1} << 20} : Target{isa};
  if (!is_for_this_architecture(isa)) return usual;
  return {isa, cache_bytes(_SC_LEVEL1_DCACHE_SIZE, usual.l1_bytes), cache_bytes(_SC_LEVEL2_CACHE_SIZE, usual.l2_bytes)};
}

Target host_target(std::string_view name) {
  if (!name.empty()) {
    const Isa isa = parse_isa(name);
    const std::string missing = missing_instructions(isa);
    if (!missing.empty()) fail(ErrorKind::Value, "the target '{}' needs {}, which this processor lacks", name, missing);
    return isa == Isa::Neon ? with_present_features(isa) : target_for(isa);
  }
  const auto best =
      std::find_if(kIsas.rbegin(), kIsas.rend(), [](Isa isa) { return missing_instructions(isa).empty(); });
  if (best == kIsas.rend()) {
    fail(ErrorKind::Unsupported, "Spotweld's kernels need x86-64-v3, and this processor lacks {}",
         missing_instructions(Isa::Avx2));
  }
  return with_present_features(*best);
}

std::string to_string(const Target& target) {
  const std::string extra = fmt::format(", {}{}", target.emulated ? "emulated " : "", dot_product_feature(target.isa));
  return fmt::format("{} (L1 {} KiB, L2 {} KiB{})", name_of(target.isa), target.l1_bytes >> 10, target.l2_bytes >> 10,
                     target.dot_product ? extra : "");
}

}  // namespace spotweld::cpu
