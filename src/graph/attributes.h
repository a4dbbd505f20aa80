// The name and the attributes of each kind of op, listed once for the printer, the parser and the hash.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <variant>

#include "graph/ops.h"

namespace spotweld::op {

// In the order of Kind. An Elementwise op goes by the name of its operation instead.
constexpr std::array<std::string_view, std::variant_size_v<Kind>> kKindNames = {
    "constant", "iota",  "random", "",         "check",         "view",   "pad",         "concat",    "reduce",
    "scan",     "sort",  "search", "gather",   "scatter",       "matmul", "convolution", "attention", "pack",
    "place",    "alias", "write",  "call",     "undefined",     "branch", "loop",        "read_size", "require",
    "library",  "start", "wait",   "quantize", "quantized_dot", "codelet"};

std::string_view name_of(const Kind& kind);
// Equal kinds have equal hashes.
uint64_t hash(const Kind& kind);
// Whether an attribute of a primitive depends on sizes.
bool uses_sizes(const Kind& kind);

// The names of an enumeration's values, in order.
constexpr auto names_of(Reduction /*tag*/) {
  return std::to_array<std::string_view>({"sum", "prod", "min", "max", "argmin", "argmax", "dot"});
}
constexpr auto names_of(Ordering /*tag*/) { return std::to_array<std::string_view>({"stable", "top", "top_unsorted"}); }
constexpr auto names_of(LibraryRoutine /*tag*/) { return kRoutineNames; }
constexpr auto names_of(Pattern /*tag*/) {
  return std::to_array<std::string_view>({"all_reduce", "reduce", "broadcast", "all_gather", "gather", "reduce_scatter",
                                          "scatter", "all_to_all", "barrier"});
}
constexpr auto names_of(ErrorKind /*tag*/) {
  return std::to_array<std::string_view>({"unsupported", "index", "value", "runtime", "internal", "guard", "linalg"});
}

// Calls visit(name, that attribute of each of `kinds`...), where `kinds` are ops of one kind, for each attribute in
// turn. An attribute without a name is always written, and the others only when they differ from `defaults`.
template <class Visit, class First, class... Rest>
void for_each_attribute(Visit visit, First& first, Rest&... rest) {
  using K = std::remove_const_t<First>;
  const auto field = [&](std::string_view name, auto member) { visit(name, first.*member, rest.*member...); };
  const auto addressing = [&](auto member) {
    visit("", (first.*member).map, (rest.*member).map...);
    visit("wrap", (first.*member).wrap, (rest.*member).wrap...);
    visit("fault", (first.*member).fault, (rest.*member).fault...);
  };
  if constexpr (std::is_same_v<K, Constant> || std::is_same_v<K, Iota>) {
    field("", &K::value);
  } else if constexpr (std::is_same_v<K, Random>) {
    field("stream", &K::stream);
  } else if constexpr (std::is_same_v<K, Check>) {
    field("", &K::fault);
  } else if constexpr (std::is_same_v<K, View>) {
    field("", &K::map);
  } else if constexpr (std::is_same_v<K, Pad>) {
    field("", &K::before);
    field("", &K::fill);
  } else if constexpr (std::is_same_v<K, Concat>) {
    field("axis", &K::axis);
  } else if constexpr (std::is_same_v<K, Reduce>) {
    field("", &K::kind);
    field("", &K::axes);
    field("tile", &K::tile);
  } else if constexpr (std::is_same_v<K, Scan>) {
    field("axis", &K::axis);
    field("initial", &K::initial);
  } else if constexpr (std::is_same_v<K, Sort>) {
    field("axis", &K::axis);
    field("descending", &K::descending);
    field("ordering", &K::ordering);
    field("count", &K::count);
  } else if constexpr (std::is_same_v<K, Search>) {
    field("right", &K::right);
  } else if constexpr (std::is_same_v<K, Gather>) {
    addressing(&K::from);
  } else if constexpr (std::is_same_v<K, Scatter>) {
    addressing(&K::to);
    field("combine", &K::combine);
  } else if constexpr (std::is_same_v<K, Convolution>) {
    field("stride", &K::stride);
    field("dilation", &K::dilation);
    field("groups", &K::groups);
  } else if constexpr (std::is_same_v<K, Attention>) {
    field("zero_if_masked", &K::zero_if_masked);
    field("spans", &K::spans);
    field("partial", &K::partial);
    field("statistics", &K::statistics);
    field("tile", &K::tile);
  } else if constexpr (std::is_same_v<K, QuantizedDot>) {
    field("bits", &K::bits);
    field("group_axes", &K::group_axes);
    field("tile", &K::tile);
  } else if constexpr (std::is_same_v<K, Library>) {
    field("", &K::routine);
    field("stride", &K::stride);
    field("dilation", &K::dilation);
    field("padding", &K::padding);
    field("scale", &K::scale);
    field("causal", &K::causal);
    field("name", &K::builtin);
    field("options", &K::options);
  } else if constexpr (std::is_same_v<K, Pack>) {
    field("", &K::address);
  } else if constexpr (std::is_same_v<K, Alias>) {
    field("byte_offset", &K::byte_offset);
  } else if constexpr (std::is_same_v<K, ReadSize>) {
    field("", &K::size);
    field("", &K::fault);
  } else if constexpr (std::is_same_v<K, Require>) {
    field("", &K::margin);
    field("", &K::fault);
  } else if constexpr (std::is_same_v<K, Start>) {
    field("", &K::pattern);
    field("group", &K::group);
    field("ranks", &K::ranks);
    field("reduction", &K::reduction);
    field("root", &K::root);
    field("members", &K::members);
    field("counts", &K::counts);
    field("pinned", &K::pinned);
  } else if constexpr (std::is_same_v<K, Call>) {
    field("", &K::name);
    field("", &K::arguments);
    field("aliases", &K::aliases);
    field("id", &K::id);
    field("opaque", &K::opaque);
    field("effectful", &K::effectful);
  } else {
    static_assert(std::is_empty_v<K> || std::is_same_v<K, Elementwise>, "list the attributes of this kind of op");
  }
}

// The attributes that go without saying, for an op with so many results.
template <class K>
K defaults([[maybe_unused]] size_t results) {
  K kind{};
  if constexpr (std::is_same_v<K, Call>) kind.aliases.assign(results, -1);
  return kind;
}

}  // namespace spotweld::op
