#include "cpu/target.h"

#include <unistd.h>

#include <algorithm>
#include <optional>

#include "support/error.h"

namespace spotweld::cpu {
namespace {

// The best that this machine runs. The compiler's test also asks whether the system saves the registers.
std::optional<Isa> host_isa() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return std::nullopt;
  }
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  return wide ? Isa::Avx512 : Isa::Avx2;
}

// Virtual machines may report no size, or that of a cache which many cores share.
int64_t cache_bytes(int name, int64_t usual) {
  const int64_t reported = sysconf(name);
  return reported > 0 ? std::clamp(reported, usual / 2, usual * 4) : usual;
}

}  // namespace

Target host_target(std::string_view name) {
  if (!name.empty() && name != "avx2" && name != "avx512") {
    fail(ErrorKind::Value, "unknown target '{}'; the targets are 'avx2' and 'avx512'", name);
  }
  const std::optional<Isa> best = host_isa();
  if (!best) fail(ErrorKind::Unsupported, "Spotweld's kernels need AVX2, FMA and BMI2, which this processor lacks");
  if (name == "avx512" && best != Isa::Avx512) {
    fail(ErrorKind::Value, "the target 'avx512' needs AVX-512, which this processor lacks; use 'avx2'");
  }
  const Target usual;
  return {name == "avx2" ? Isa::Avx2 : *best, cache_bytes(_SC_LEVEL1_DCACHE_SIZE, usual.l1_bytes),
          cache_bytes(_SC_LEVEL2_CACHE_SIZE, usual.l2_bytes)};
}

std::string to_string(const Target& target) {
  return fmt::format("{} (L1 {} KiB, L2 {} KiB)", target.isa == Isa::Avx512 ? "avx512" : "avx2", target.l1_bytes >> 10,
                     target.l2_bytes >> 10);
}

}  // namespace spotweld::cpu
