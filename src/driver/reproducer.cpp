#include "driver/reproducer.h"

#include <fmt/format.h>

#include <charconv>

#include "graph/text.h"
#include "support/atomic_file.h"
#include "support/digest.h"

namespace spotweld {
namespace {

// Calls `visit(name, number, least, most)` for each setting that a plan depends on, but the target's name.
template <class Case, class Visit>
void for_each_setting(Case& reproducer, const Visit& visit) {
  visit("single_op_fusion", reproducer.options.single_op_fusion, 0, 1);
  visit("is_lowered", reproducer.options.is_lowered, 0, 1);
  if (auto* cpu = std::get_if<cpu::Target>(&reproducer.target)) {
    visit("l1_bytes", cpu->l1_bytes, 1 << 10, 1 << 30);
    visit("l2_bytes", cpu->l2_bytes, 1 << 10, 1 << 30);
    visit("dot_product", cpu->dot_product, 0, 1);
    visit("bfloat16", cpu->bfloat16, 0, 1);
    visit("amx", cpu->amx, 0, 1);
    visit("emulated", cpu->emulated, 0, 1);
    return;
  }
  auto& gpu = std::get<cuda::Target>(reproducer.target);
  visit("sm_count", gpu.sm_count, 1, 1 << 16);
  visit("deterministic", gpu.deterministic, 0, 1);
  visit("cublas", reproducer.options.libraries.matmul, 0, 1);
  visit("cudnn_convolution", reproducer.options.libraries.convolution, 0, 1);
  visit("cudnn_attention", reproducer.options.libraries.attention, 0, 1);
}

std::optional<std::string_view> find_setting(std::string_view text, std::string_view name) {
  const std::string start = fmt::format("# {}: ", name);
  while (text.starts_with('#')) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    if (line.starts_with(start)) return line.substr(start.size());
    text.remove_prefix(std::min(text.find_first_not_of("\r\n", line.size()), text.size()));
  }
  return std::nullopt;
}

std::string leave(const Reproducer& reproducer) {
  try {
    const std::string text = to_string(reproducer);
    const Digest digest = digest_of(bytes_of(text));
    const auto path = std::filesystem::temp_directory_path() /
                      fmt::format("spotweld-{:02x}.graph", fmt::join(std::span(digest).first(6), ""));
    AtomicFile file(path, AtomicFile::Access::Private);
    file.write(0, bytes_of(text));
    file.commit();
    return fmt::format("This is a bug in Spotweld. To reproduce it without the model: spotweld replay {}",
                       path.string());
  } catch (const std::exception& error) {
    return fmt::format("No reproducer could be written: {}", error.what());
  }
}

}  // namespace

std::string to_string(const Reproducer& reproducer) {
  std::string text = fmt::format("# target: {}\n# version: {}\n", name_of(reproducer.target), SPOTWELD_VERSION);
  for_each_setting(reproducer, [&](std::string_view name, int64_t number, int64_t /*least*/, int64_t /*most*/) {
    text += fmt::format("# {}: {}\n", name, number);
  });
  return text + to_string(reproducer.graph);
}

Reproducer parse_reproducer(std::string_view text) {
  if (std::ssize(text) > kMaxReproducerBytes) {
    fail(ErrorKind::Value, "it has more than the {} MiB that a reproducer may have", kMaxReproducerBytes >> 20);
  }
  const std::optional<std::string_view> target = find_setting(text, "target");
  Reproducer reproducer{parse_graph(text), target ? target_named(*target) : cpu::host_target()};
  for_each_setting(reproducer, [&]<class Number>(std::string_view name, Number& number, int64_t least, int64_t most) {
    const std::optional<std::string_view> given = find_setting(text, name);
    if (!given) return;
    int64_t value = -1;
    if (std::from_chars(given->begin(), given->end(), value).ptr != given->end() || value < least || value > most) {
      fail(ErrorKind::Value, "{} is {:?}, but must be a number from {} to {}", name, *given, least, most);
    }
    number = static_cast<Number>(value);
  });
  return reproducer;
}

Plan compile_or_leave_reproducer(const Graph& graph, const Target& target, const Options& options) {
  try {
    return compile(graph, target, options);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::Internal) throw;
    fail(ErrorKind::Internal, "{}\n{}", error.what(), leave({graph, target, options}));
  }
}

}  // namespace spotweld
