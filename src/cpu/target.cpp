#include "cpu/target.h"

#include <unistd.h>

#include <algorithm>

#include "support/error.h"

namespace spotweld::cpu {
namespace {

// Virtual machines may report no size, or that of a cache which many cores share.
int64_t cache_bytes(int name, int64_t usual) {
  const int64_t reported = sysconf(name);
  return reported > 0 ? std::clamp(reported, usual / 2, usual * 4) : usual;
}

}  // namespace

Target target_for(Isa isa) {
  const Target usual;
  return {isa, cache_bytes(_SC_LEVEL1_DCACHE_SIZE, usual.l1_bytes), cache_bytes(_SC_LEVEL2_CACHE_SIZE, usual.l2_bytes)};
}

Target host_target(std::string_view name) {
  const Isa best = missing_instructions(Isa::Avx512).empty() ? Isa::Avx512 : Isa::Avx2;
  const Isa isa = name.empty() ? best : parse_isa(name);
  if (!missing_instructions(Isa::Avx2).empty()) {
    fail(ErrorKind::Unsupported, "Spotweld's kernels need AVX2, FMA and BMI2, which this processor lacks");
  }
  if (isa > best) fail(ErrorKind::Value, "the target 'avx512' needs AVX-512, which this processor lacks; use 'avx2'");
  return target_for(isa);
}

std::string to_string(const Target& target) {
  return fmt::format("{} (L1 {} KiB, L2 {} KiB)", name_of(target.isa), target.l1_bytes >> 10, target.l2_bytes >> 10);
}

}  // namespace spotweld::cpu
