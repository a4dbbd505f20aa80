#include "weld/checked_file.h"

#include <algorithm>
#include <cstdlib>

#include "plan/features.h"
#include "runtime/gpu/device.h"
#include "weld/file.h"

namespace spotweld::weld {
namespace {

template <class Work>
auto loading(const std::string& name, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.kind(), "cannot load '{}': {}", name, error.what());
  }
}

SharedBytes bytes_in(const std::filesystem::path& path, Loading how) {
  const InputFile file(path);
  loading(path.string(), [&] { check_header(file); });
  return how == Loading::Map ? file.map() : file.copy();
}

std::string gpu_obstacle(int architecture) {
  try {
    const int present = gpu::Device::at(0).architecture();
    return gpu::runs_on(architecture, present) ? "" : fmt::format("this GPU is an older sm_{}", present);
  } catch (const Error& error) {
    return error.what();
  }
}

// Why this machine may not run the code, or nothing if it may.
std::string obstacle(const Code& code, std::optional<Isa> ceiling) {
  if (const auto architecture = find_architecture(code.target)) return gpu_obstacle(*architecture);
  if (std::string lacking = lacking_for(code); !lacking.empty() || !ceiling) return lacking;
  std::vector<std::string> allowed = features_of(*ceiling);
  if (ceiling == Isa::Neon) allowed.emplace_back(dot_product_feature(Isa::Neon));  // Quantised code has no other form.
  const auto is_allowed = [&](const std::string& feature) { return std::ranges::count(allowed, feature) > 0; };
  if (std::ranges::all_of(code.features, is_allowed)) return {};
  return fmt::format("SPOTWELD_TARGET limits this CPU to {}", name_of(*ceiling));
}

}  // namespace

std::string lacking_for(const Code& code) {
  if (const std::string missing = missing_features(code.features); !missing.empty()) return "this CPU lacks " + missing;
  for (const std::string& feature : code.features) {
    if (has_feature(feature).has_value()) continue;
    return fmt::format("it needs the CPU feature {:?}, which this version of Spotweld does not know", feature);
  }
  return code.features.empty() && !find_architecture(code.target) ? "it names no processor that this version knows"
                                                                  : "";
}

CheckedFile::CheckedFile(const std::filesystem::path& path, Loading how)
    : CheckedFile(path.string(), bytes_in(path, how)) {}

CheckedFile::CheckedFile(std::string name, SharedBytes bytes)
    : name_(std::move(name)),
      memory_(std::move(bytes)),
      contents_(loading(name_, [&] { return parse_file(memory_.bytes); })) {}

const Code& CheckedFile::choose_code() const {
  const char* variable = std::getenv("SPOTWELD_TARGET");
  const auto ceiling = variable != nullptr && *variable != 0 ? std::optional(parse_isa(variable)) : std::nullopt;
  const auto rank = [](const Code& code) { return std::pair(find_architecture(code.target), code.features.size()); };
  const Code* best = nullptr;
  std::string reasons;
  for (const Code& code : contents_.code) {
    if (const std::string reason = obstacle(code, ceiling); !reason.empty()) {
      reasons += fmt::format("{}for '{}', and {}", reasons.empty() ? "" : "; ", code.target, reason);
    } else if (best == nullptr || rank(code) > rank(*best)) {
      best = &code;
    }
  }
  if (best != nullptr) return *best;
  fail(ErrorKind::Unsupported, "cannot load '{}': its code is {}. Save it again with a target that runs here", name_,
       reasons);
}

std::vector<LoadedEntry> CheckedFile::load(const Code& code) const {
  return loading(name_, [&] { return load_entries(contents_, code); });
}

}  // namespace spotweld::weld
