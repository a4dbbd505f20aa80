// The processor features that machine code may need, by the names that files give them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plan/isa.h"

namespace spotweld {

// All that code for the instruction set may use. The first is the architecture: "x86-64" or "AArch64".
std::vector<std::string> features_of(Isa isa);

// The feature that adds dot products of bytes to the instruction set.
std::string_view dot_product_feature(Isa isa);

constexpr std::string_view kBfloat16Feature = "AVX-512BF16";
constexpr std::string_view kAmxFeature = "AMX";  // Its tiles, with their products of bytes and of BF16.

// Whether this processor has the feature, and the system lets programs use it. None for an unknown name.
std::optional<bool> has_feature(std::string_view name);

// As in "AVX-512F, AVX-512BW", or only the architecture if that differs. Unknown names are left out.
std::string missing_features(const std::vector<std::string>& names);

}  // namespace spotweld
