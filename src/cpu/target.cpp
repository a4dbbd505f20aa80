#include "cpu/target.h"

#include <fmt/format.h>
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
  target.bfloat16 = isa == Isa::Avx512 && has_feature(kBfloat16Feature) == true;
  target.amx = target.dot_product && target.bfloat16 && has_feature(kAmxFeature) == true;
  return target;
}

std::optional<Target> emulated_target(std::string_view name) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"emulated-avx512", "emulated-vnni", "emulated-bf16", "emulated-amx"});
  const auto level = std::ranges::find(kNames, name) - kNames.begin();
  if (level == std::ssize(kNames)) return std::nullopt;
  Target target = host_target("avx2");
  target.isa = Isa::Avx512;
  target.dot_product = level >= 1;
  target.bfloat16 = level >= 2;
  target.amx = level >= 3;
  target.emulated = true;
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
  if (const std::optional<Target> emulated = emulated_target(name)) return *emulated;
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

std::vector<std::string> extra_features(const Target& target) {
  std::vector<std::string> features;
  if (target.dot_product) features.emplace_back(dot_product_feature(target.isa));
  if (target.bfloat16) features.emplace_back(kBfloat16Feature);
  if (target.amx) features.emplace_back(kAmxFeature);
  return features;
}

std::string to_string(const Target& target) {
  std::string extra;
  for (const std::string& feature : extra_features(target)) extra += ", " + feature;
  return fmt::format("{} (L1 {} KiB, L2 {} KiB{}{})", name_of(target.isa), target.l1_bytes >> 10, target.l2_bytes >> 10,
                     extra, target.emulated ? ", emulated" : "");
}

}  // namespace spotweld::cpu
