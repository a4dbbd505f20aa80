#include "driver/save.h"

#include <fmt/format.h>

#include <set>

#include "plan/serialize.h"
#include "weld/program.h"

namespace spotweld {
namespace {

void refuse_eager(const Plan& plan) {
  std::set<std::string> names;
  for (const Step& any : plan.steps) {
    if (const auto* call = std::get_if<step::Opaque>(&any)) names.insert(call->name);
  }
  if (names.empty()) return;
  fail(ErrorKind::Unsupported, "cannot save the program, because it leaves {} to eager, and a saved one has no PyTorch",
       fmt::join(names, ", "));
}

void refuse_object(const Type& type, const std::string& name) {
  if (type.form != Form::Object) return;
  fail(ErrorKind::Unsupported, "cannot save the program, because '{}' is no number or tensor that kernels can read",
       name);
}

}  // namespace

void save(const Graph& graph, weld::Contents contents, std::span<const Isa> targets, const Options& options,
          const std::optional<DiskCache>& cache, const std::filesystem::path& path) {
  ensure(graph.inputs().size() == contents.arguments.size() + contents.weights.size() &&
             graph.outputs().size() == contents.outputs.size(),
         "each input and output of a saved graph has a name");
  std::vector<std::vector<std::byte>> plans;
  for (const Isa isa : targets) {
    const Plan plan = compile_cached(graph, cpu::target_for(isa), options, cache).plan;
    refuse_eager(plan);
    contents.code.push_back({std::string(name_of(isa)), plans.emplace_back(serialize(plan))});
  }
  for (size_t i = 0; i < contents.arguments.size(); ++i) {
    refuse_object(graph.type(graph.inputs()[i].value), contents.arguments[i].name);
  }
  for (size_t i = 0; i < contents.outputs.size(); ++i) {
    const Type& type = graph.type(graph.outputs()[i]);
    refuse_object(type, contents.outputs[i].name);
    contents.outputs[i].is_number = type.form == Form::Number;
  }
  try {
    for (const weld::Code& code : contents.code) weld::load_code(contents, code);
  } catch (const Error& error) {
    fail(ErrorKind::Unsupported, "cannot save the program, because it would not load: {}", error.what());
  }
  weld::write_file(contents, path);
}

}  // namespace spotweld
