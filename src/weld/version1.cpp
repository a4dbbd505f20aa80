#include "weld/version1.h"

#include <algorithm>
#include <set>

#include "plan/abi.h"
#include "plan/features.h"
#include "plan/flat.h"
#include "plan/serialize.h"
#include "plan/solutions.h"
#include "version1_generated.h"
#include "weld/arguments.h"

namespace spotweld::weld {
namespace {

namespace old = stored::version1;

Code migrate_code(const old::Code& code) {
  const std::string target = flat::text(code.target());
  std::vector<std::string> features;
  if (!find_architecture(target)) features = find_isa(target) ? features_of(*find_isa(target)) : std::vector{target};
  return {target, features, {std::as_bytes(flat::items(code.plan()))}};
}

// Version 1 has the weights' types only in its plans.
void migrate_weights(const old::Manifest& manifest, Bytes data, const Plan& plan, Contents& contents) {
  Entry& entry = contents.entries[0];
  size_t input = entry.arguments.size();
  std::set<std::string> state_names;
  const auto migrate = [&](const old::Weight& weight) {
    std::string name = flat::text(weight.name());
    if (weight.offset() > data.size() || weight.bytes() > data.size() - weight.offset() ||
        weight.offset() % kBufferAlignment != 0) {
      fail(ErrorKind::Value, "the weight '{}' is misplaced", name);
    }
    if (input >= plan.inputs.size() || is_sized(plan.buffers[plan.inputs[input]])) {
      fail(ErrorKind::Value, "its plan does not agree with its signature");
    }
    const int buffer = plan.inputs[input++];
    const bool is_state = std::ranges::count(plan.written, buffer) > 0;
    while (is_state && !state_names.insert(name).second) name += fmt::format("#{}", input);  // Names could repeat.
    const Tensor layout = layout_of(plan.buffers[buffer], {});
    std::vector<SavedTensor>& table = is_state ? contents.state : contents.weights;
    table.push_back(
        {{name}, layout.dtype, layout.shape, layout.strides, data.subspan(weight.offset(), weight.bytes())});
    return std::pair(is_state, table.size() - 1);
  };
  const auto places = flat::each(manifest.weights(), migrate);
  Variant& variant = entry.variants.emplace_back();
  for (const auto& [is_state, position] : places) {
    variant.tensors.push_back(position + (is_state ? contents.weights.size() : 0));
  }
}

}  // namespace

Contents migrate_version1(Bytes manifest, Bytes data) {
  const auto& root = flat::verified_root<old::Manifest>(manifest, old::ManifestIdentifier());
  const auto migrate_argument = [](const old::Argument& one) {
    return Argument{flat::text(one.name()), one.fixed(), one.is_addressed(), one.storage_offset()};
  };
  const auto migrate_output = [](const old::Output& one) { return Output{flat::text(one.name()), one.is_number()}; };
  Contents contents{.producer = flat::text(root.producer()),
                    .entries = {{"forward", flat::each(root.arguments(), migrate_argument),
                                 flat::each(root.outputs(), migrate_output), flat::text(root.convention())}},
                    .code = flat::each(root.code(), migrate_code),
                    .version = 1};
  if (contents.code.empty()) fail(ErrorKind::Value, "it holds no code");
  migrate_weights(root, data, deserialize(contents.code[0].plans[0]), contents);
  return contents;
}

}  // namespace spotweld::weld
