// Everything invariant is copied in front of the loop, and the loop captures the results that are worth their memory.
// What is cheap stays inside too, where it fuses, and its copy is dead code.
#include <algorithm>

#include "graph/regions.h"
#include "graph/rewrite.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

// Vector instructions: clearly more than the time to load a stored result.
constexpr int kMinHoistedCost = 8;

class Hoister {
 public:
  Hoister(Builder& outer, const Op& loop, const std::vector<Value>& operands)
      : outer_(outer),
        body_(loop.regions[0]),
        closure_(outer),
        outside_(body_.value_count(), kDropped),
        inside_(body_.value_count(), kDropped),
        repeats_(body_.value_count()) {
    for (size_t k = 0; k < body_.inputs().size(); ++k) {
      const Value input = body_.inputs()[k].value;
      if (k < loop.results.size()) {
        inside_[input.id] = closure_.add_parameter(body_.type(input));
        state_.push_back(operands[operand_for_input(k)]);
      } else {
        outside_[input.id] = operands[operand_for_input(k)];
      }
    }
  }

  std::vector<Value> run(Value go) {
    for (const Op& op : body_.ops()) {
      const bool invariant = !op.is<op::Random>() && !may_fail(op) && !has_effect(op) &&
                             std::ranges::all_of(op.operands, [&](Value v) { return outside_[v.id] != kDropped; });
      if (invariant) {
        std::vector<Value> operands = op.operands;
        for (Value& operand : operands) operand = outside_[operand.id];
        define(outside_, op, copy_op(outer_, body_, op, std::move(operands)));
        for (const Value result : op.results) repeats_[result.id] = repeats(op);
      }
      if (!invariant || !is_costly(op))
        define(inside_, op, copy_op(closure_.builder(), body_, op, inside(op.operands)));
    }
    Graph body = closure_.finish(inside(body_.outputs()));
    return outer_.loop(go, state_, closure_.captured(), std::move(body));
  }

 private:
  static void define(std::vector<Value>& renamed, const Op& op, const std::vector<Value>& results) {
    for (size_t k = 0; k < results.size(); ++k) renamed[op.results[k].id] = results[k];
  }

  static bool needs_memory(const Op& op) {
    return op.is<op::Pack>() || op.is<op::Codelet>() || op.is<op::Reduce>() || op.is<op::Scan>() || op.is<op::Sort>() ||
           op.is<op::Scatter>() || op.is<op::Attention>() || op.is<op::Library>() || op.is<op::Quantize>() ||
           op.is<op::QuantizedDot>();
  }

  // Whether the op's result may be far larger than the memory that it is computed from, as after a broadcast.
  bool repeats(const Op& op) const {
    if (needs_memory(op)) return false;
    if (op.is<op::Constant>()) return false;
    if (!op.is<op::View>() && !op.is<op::Elementwise>()) return true;
    const Expr count = element_count(body_.type(op.results[0]).shape);
    return std::ranges::any_of(op.operands, [&](Value operand) {
      return repeats_[operand.id] || (count - element_count(body_.type(operand).shape)).range().hi > 0;
    });
  }

  bool is_costly(const Op& op) const {
    const auto* elementwise = op.as<op::Elementwise>();
    return needs_memory(op) ||
           (elementwise != nullptr && info(elementwise->arith).cost >= kMinHoistedCost && !repeats_[op.results[0].id]);
  }

  std::vector<Value> inside(std::vector<Value> values) {
    for (Value& value : values) {
      value = inside_[value.id] != kDropped ? inside_[value.id] : closure_.capture(outside_[value.id]);
    }
    return values;
  }

  Builder& outer_;
  const Graph& body_;
  Closure closure_;
  std::vector<Value> state_;
  std::vector<Value> outside_;  // For each invariant value of the body, its copy in front of the loop.
  std::vector<Value> inside_;
  std::vector<bool> repeats_;
};

}  // namespace

Graph hoist_invariants(const Graph& graph) {
  return rewrite(graph, [](Builder& builder, const Op& op, const std::vector<Value>& operands) {
    return op.is<op::Loop>() ? std::optional(Hoister(builder, op, operands).run(operands[0])) : std::nullopt;
  });
}

}  // namespace spotweld
