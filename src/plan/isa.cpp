#include "plan/isa.h"

#include <charconv>

#include "plan/features.h"
#include "support/error.h"

namespace spotweld {

bool is_for_this_architecture(Isa isa) {
#if defined(__aarch64__)
  return isa == Isa::Neon;
#else
  return isa != Isa::Neon;
#endif
}

std::string_view name_of(Isa isa) {
  static constexpr std::array kNames = {"avx2", "avx512", "neon"};
  return kNames.at(static_cast<size_t>(isa));
}

std::optional<Isa> find_isa(std::string_view name) {
  for (const Isa isa : kIsas) {
    if (name == name_of(isa)) return isa;
  }
  return std::nullopt;
}

Isa parse_isa(std::string_view name) {
  const std::optional<Isa> isa = find_isa(name);
  if (!isa) fail(ErrorKind::Value, "unknown target '{}'; the targets are 'avx2', 'avx512' and 'neon'", name);
  return *isa;
}

std::optional<int> find_architecture(std::string_view name) {
  int number = 0;
  if (name.starts_with("sm_")) std::from_chars(name.data() + 3, name.data() + name.size(), number);
  return number > 0 && name == fmt::format("sm_{}", number) ? std::optional(number) : std::nullopt;
}

std::string missing_instructions(Isa isa) { return missing_features(features_of(isa)); }

}  // namespace spotweld
