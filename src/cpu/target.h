// The processor that code is generated for. Scheduling reads this value and never the live machine.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plan/isa.h"

namespace spotweld::cpu {

struct Target {
  Isa isa = Isa::Avx2;
  int64_t l1_bytes = int64_t{32} << 10;  // Data cache of one core.
  int64_t l2_bytes = int64_t{512} << 10;

  // Whether one instruction adds four products of bytes to each 32-bit lane: VNNI, or Arm's dot product.
  bool dot_product = false;
  bool bfloat16 = false;  // AVX-512's dot product of BF16 pairs.
  bool amx = false;       // Only with AVX-512.
  // Those instructions and AVX-512's own are expanded into plain code, so that AVX2 is enough to test their schedules.
  bool emulated = false;

  bool emits_avx512() const { return isa == Isa::Avx512 && !emulated; }
  int vector_bytes() const { return isa == Isa::Avx512 ? 64 : (isa == Isa::Avx2 ? 32 : 16); }
  int vector_registers() const { return isa == Isa::Avx2 ? 16 : 32; }
  bool operator==(const Target&) const = default;
};

// This machine, with the instruction set `name`, or its best if `name` is empty. An unknown name,
// or one that the machine lacks, is a Value error; a machine without AVX2 is Unsupported. Tests may also name an
// emulated target: "emulated-avx512", "emulated-vnni", "emulated-bf16" or "emulated-amx", each of which includes those
// before.
Target host_target(std::string_view name = {});
// A machine with the instruction set `isa`, which this one may lack. It has this one's caches if it is of the same
// kind.
Target target_for(Isa isa);
// The features that it has besides those of its instruction set.
std::vector<std::string> extra_features(const Target& target);
std::string to_string(const Target& target);

}  // namespace spotweld::cpu
