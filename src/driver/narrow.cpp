#include "driver/narrow.h"

#include <algorithm>
#include <map>

#include "support/error.h"

namespace spotweld {
namespace {

class Narrower {
 public:
  explicit Narrower(std::map<int, Var> narrowed) : narrowed_(std::move(narrowed)) {}

  bool breaks_a_guard() const { return breaks_a_guard_; }

  Graph rewrite(const Graph& graph) {
    Graph result;
    std::vector<Value> renamed(graph.value_count());
    const auto rename = [&](std::vector<Value> values) {
      for (Value& value : values) value = renamed[value.id];
      return values;
    };
    for (const Input& input : graph.inputs()) {
      renamed[input.value.id] = result.add_input(input, rewrite(graph.type(input.value)));
    }
    for (const Op& op : graph.ops()) {
      op::Kind kind = op.kind;
      if (!edit(kind)) continue;
      std::vector<Type> types;
      for (const Value value : op.results) types.push_back(rewrite(graph.type(value)));
      std::vector<Graph> regions;
      for (const Graph& region : op.regions) regions.push_back(rewrite(region));
      const Op& added = result.add_op(kind, rename(op.operands), std::move(types), op.location, std::move(regions));
      for (size_t k = 0; k < op.results.size(); ++k) renamed[op.results[k].id] = added.results[k];
    }
    result.set_outputs(rename(graph.outputs()));
    return result;
  }

 private:
  // The sizes that remain are numbered without gaps.
  void edit(Expr& e) const {
    e = substitute(e, [&](const Var& old) -> std::optional<Expr> {
      if (old.kind != VarKind::Size) return std::nullopt;
      Var var = narrowed_.contains(old.id) ? narrowed_.at(old.id) : old;
      for (const auto& [id, other] : narrowed_) var.id -= id < old.id && other.range.lo == other.range.hi ? 1 : 0;
      return Expr(var);
    });
  }

  Type rewrite(Type type) const {
    for (Expr& size : type.shape) edit(size);
    if (!type.layout) return type;
    for (Expr& stride : type.layout->strides) edit(stride);
    edit(type.layout->offset);
    return type;
  }

  void edit(op::Argument& argument) const {
    if (auto* list = std::get_if<std::vector<op::Argument>>(&argument.value)) {
      for (op::Argument& item : *list) edit(item);
    } else if (auto* size = std::get_if<Expr>(&argument.value)) {
      edit(*size);
      if (size->is_constant()) argument.value = size->value();
    }
  }

  // False if the op has become needless.
  bool edit(op::Kind& kind) {
    if (auto* call = std::get_if<op::Call>(&kind)) {
      for (op::NamedArgument& named : call->arguments) edit(named.argument);
    } else if (auto* read = std::get_if<op::ReadSize>(&kind)) {
      edit(read->size);
    } else {
      auto* require = std::get_if<op::Require>(&kind);
      ensure(require != nullptr, "a graph is narrowed before it is lowered");
      edit(require->margin);
      breaks_a_guard_ |= require->fault.kind == ErrorKind::Guard && require->margin.range().hi < 0;
      return !always_at_most(0, require->margin);
    }
    return true;
  }

  std::map<int, Var> narrowed_;
  bool breaks_a_guard_ = false;
};

}  // namespace

std::optional<Graph> narrowed(const Graph& graph, std::span<const Narrowing> narrowings) {
  std::map<int, Var> vars;
  for (const auto& [input, dim, range, example] : narrowings) {
    const Expr& size = graph.type(graph.inputs().at(input).value).shape.at(dim);
    const Range known = size.kind() == ExprKind::Var ? vars.emplace(size.var().id, size.var()).first->second.range
                                                     : Range{size.value(), size.value()};
    const Range both{std::max(range.lo, known.lo), std::min(range.hi, known.hi)};
    if (both.lo > both.hi) return std::nullopt;
    if (!size.is_constant())
      vars[size.var().id] = {VarKind::Size, size.var().id, both, std::clamp(example, both.lo, both.hi)};
  }
  Narrower narrower(std::move(vars));
  Graph result = narrower.rewrite(graph);
  return narrower.breaks_a_guard() ? std::nullopt : std::optional(std::move(result));
}

}  // namespace spotweld
