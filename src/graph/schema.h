// The schema of one call of a higher-order operator, such as `cond` or `scan`, derived from its operands and regions.
//
// Such a Call has its positional arguments, nested as PyTorch takes them, in a first argument named kPositional, and
// then its keywords. Each region takes the arguments that the operator passes on, and then the operands that no
// argument names, which are the regions' constants. A region writes an input with "aten.copy_.default". The Call then
// returns the new values of the written arguments after its own results, or else it is opaque and overwrites them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/graph.h"

namespace spotweld {

constexpr std::string_view kPositional = "*args";
constexpr std::string_view kCopyInto = "aten.copy_.default";
// How deep higher-order calls may nest. The rest of kMaxNesting is for the decompositions within them.
constexpr int kMaxControlNesting = 16;

enum class HigherOrder : uint8_t { Cond, Switch, WhileLoop, Scan, Map, AssociativeScan, InvokeSubgraph, Other };

struct Schema {
  // How an argument reaches the regions.
  enum class Role : uint8_t {
    None,
    Passed,   // As it is.
    Carried,  // As the first value of a loop's state.
    Sliced,   // A slice along its first dimension at a time.
  };

  struct Parameter {
    std::string name;
    std::string
        type;  // As PyTorch spells it: "Tensor", "int", "SymInt", "float", "bool", "str", or "Any" for a region.
    std::optional<op::Argument> default_value = std::nullopt;
    bool keyword_only = false;
    bool written = false;
    Role role = Role::None;
    op::Argument argument = {};  // What the call gives for it.
  };

  // How flat parameters nest.
  struct Tree {
    enum class Kind : uint8_t { Leaf, Tuple, List } kind = Kind::Leaf;
    std::vector<Tree> children = {};
  };

  std::string name;
  std::vector<Parameter> parameters = {};
  std::vector<std::string> results = {};  // Their types, without the new values of written arguments.
  HigherOrder kind = HigherOrder::Other;
  Tree positional = {Tree::Kind::Tuple};
  std::vector<std::pair<std::string, Tree>> keywords = {};
  size_t named_operands = 0;  // The operands after these are the regions' constants.
  bool overwrites = false;    // It changes its written arguments themselves.

  std::vector<Parameter> with_role(Role role) const;
  // What the regions' first inputs stand for, in order.
  std::vector<Parameter> region_parameters() const;
};

bool is_higher_order(const op::Call& call);
bool is_higher_order(const Op& op);

// For a higher-order Call on values of `graph`. Arguments that do not fit the operator are a Value error.
Schema derive_schema(const Graph& graph, const op::Call& call, std::span<const Value> operands,
                     std::span<const Type> results, std::span<const Graph> regions);
Schema derive_schema(const Graph& graph, const Op& op);

// Of each higher-order call in the graph, in order, with a call before those in its regions.
std::vector<Schema> schemas(const Graph& graph);

// In the notation of PyTorch's operator schemas. What that cannot spell, such as a name with a space, is a Value error.
std::string to_string(const Schema& schema);

// Checks a higher-order Call against its schema, and throws a Value error that names the value. Nothing written has an
// alias; and unless the Call is opaque, regions take what the operator passes, branches agree and state keeps its type.
void check_higher_order(const Graph& graph, const op::Call& call, std::span<const Value> operands,
                        std::span<const Type> results, std::span<const Graph> regions);

// Follows native views back to the value that owns the memory in eager.
Value root_of(const Graph& graph, Value value);

}  // namespace spotweld
