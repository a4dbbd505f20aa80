#include "plan/features.h"

#include <algorithm>

#include "plan/probes.h"

#if defined(__x86_64__)
#include <cpuid.h>
#define SPOTWELD_ON_X86(test) static_cast<bool>(test)
#else
#include <sys/auxv.h>
#define SPOTWELD_ON_X86(test) false
#endif

namespace spotweld {
namespace {

#if defined(__x86_64__)
// For the features that `__builtin_cpu_supports` has no name for in Clang.
unsigned cpuid_ecx(unsigned leaf) {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(leaf, &eax, &ebx, &ecx, &edx) != 0 ? ecx : 0;
}

bool has_arm_dot_product() { return false; }
#else
bool has_arm_dot_product() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#endif

struct Feature {
  std::string_view name;     // Files store it, so it never changes.
  std::optional<Isa> first;  // The least instruction set that includes it, if any does.
  bool is_present;
};

// The sets for x86-64 are the psABI's levels. The compiler's test also asks whether the system saves the registers.
const auto& known_features() {
  static const auto features = std::to_array<Feature>({
      {"x86-64", Isa::Avx2, is_for_this_architecture(Isa::Avx2)},
      {"SSE3", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("sse3"))},
      {"SSSE3", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("ssse3"))},
      {"SSE4.1", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("sse4.1"))},
      {"SSE4.2", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("sse4.2"))},
      {"POPCNT", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("popcnt"))},
      {"CMPXCHG16B", Isa::Avx2, SPOTWELD_ON_X86((cpuid_ecx(1) & bit_CMPXCHG16B) != 0)},
      {"LAHF", Isa::Avx2, SPOTWELD_ON_X86((cpuid_ecx(0x80000001) & bit_LAHF_LM) != 0)},
      {"AVX", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("avx"))},
      {"AVX2", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("avx2"))},
      {"FMA", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("fma"))},
      {"BMI1", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("bmi"))},
      {"BMI2", Isa::Avx2, SPOTWELD_ON_X86(__builtin_cpu_supports("bmi2"))},
      {"F16C", Isa::Avx2, SPOTWELD_ON_X86((cpuid_ecx(1) & bit_F16C) != 0)},
      {"LZCNT", Isa::Avx2, SPOTWELD_ON_X86((cpuid_ecx(0x80000001) & bit_LZCNT) != 0)},
      {"MOVBE", Isa::Avx2, SPOTWELD_ON_X86((cpuid_ecx(1) & bit_MOVBE) != 0)},
      {"AVX-512F", Isa::Avx512, SPOTWELD_ON_X86(__builtin_cpu_supports("avx512f"))},
      {"AVX-512BW", Isa::Avx512, SPOTWELD_ON_X86(__builtin_cpu_supports("avx512bw"))},
      {"AVX-512CD", Isa::Avx512, SPOTWELD_ON_X86(__builtin_cpu_supports("avx512cd"))},
      {"AVX-512DQ", Isa::Avx512, SPOTWELD_ON_X86(__builtin_cpu_supports("avx512dq"))},
      {"AVX-512VL", Isa::Avx512, SPOTWELD_ON_X86(__builtin_cpu_supports("avx512vl"))},
      {"AArch64", Isa::Neon, is_for_this_architecture(Isa::Neon)},
      {dot_product_feature(Isa::Avx2), std::nullopt, SPOTWELD_ON_X86(__builtin_cpu_supports("avxvnni"))},
      {dot_product_feature(Isa::Avx512), std::nullopt, SPOTWELD_ON_X86(__builtin_cpu_supports("avx512vnni"))},
      {dot_product_feature(Isa::Neon), std::nullopt, has_arm_dot_product()},
  });
  return features;
}

}  // namespace

std::vector<std::string> features_of(Isa isa) {
  std::vector<std::string> names;
  for (const Feature& feature : known_features()) {
    if (feature.first == isa || (feature.first == Isa::Avx2 && isa == Isa::Avx512)) names.emplace_back(feature.name);
  }
  return names;
}

std::string_view dot_product_feature(Isa isa) {
  return isa == Isa::Neon ? "DotProd" : (isa == Isa::Avx2 ? "AVX-VNNI" : "AVX-512VNNI");
}

std::optional<bool> has_feature(std::string_view name) {
  // These are probed when they are first asked for.
  if (name == kBfloat16Feature) {
    // On Emerald Rapids the instruction takes twice as long as multiply-adds, so there it only comes along with AMX.
    static const bool works = bfloat16_dot_product_works() &&
                              (!SPOTWELD_ON_X86(__builtin_cpu_is("intel")) || has_feature(kAmxFeature) == true);
    return works;
  }
  if (name == kAmxFeature) {
    static const bool works = amx_works();
    return works;
  }
  for (const Feature& feature : known_features()) {
    if (feature.name == name) return feature.is_present;
  }
  return std::nullopt;
}

std::string missing_features(const std::vector<std::string>& names) {
  const std::string other = is_for_this_architecture(Isa::Neon) ? "x86-64" : "AArch64";
  if (std::ranges::count(names, other) > 0) return other;
  std::string missing;
  for (const std::string& name : names) {
    if (has_feature(name) == false) missing.append(missing.empty() ? "" : ", ").append(name);
  }
  return missing;
}

}  // namespace spotweld
