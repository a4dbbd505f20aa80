#include "graph/schema.h"

#include "graph/graph_text.h"

namespace spotweld {
namespace {

// The first branch writes its second operand.
constexpr std::string_view kCond = R"(
  input %p: bool[]
  input %x: f32[4]
  input %y: f32[4]
  %view: f32[4] = call %x "aten.alias.default" (self=$0) aliases=[0]
  %r: f32[4], %new: f32[4] = call %p, %x, %y "higher_order.cond" ("*args"=[$0, ^0, ^1, [$1, $2, 7]]) {
    input %a: f32[4]
    input %b: f32[4]
    input %n: number i64[]
    %w: f32[4] = call %b, %a "aten.copy_.default" (self=$0, src=$1) aliases=[0] effectful
    return %a
  } {
    input %a: f32[4]
    input %b: f32[4]
    input %n: number i64[]
    %c: f32[4] = call %b "aten.neg.default" (self=$0)
    return %c
  }
  return %r)";

constexpr std::string_view kWhile = R"(
  input %x: f32[4]
  %r: f32[4] = call %x "higher_order.while_loop" ("*args"=[^0, ^1, [$0], []]) {
    input %a: f32[4]
    %go: bool[] = call %a "aten.any.default" (self=$0)
    return %go
  } {
    input %a: f32[4]
    %next: f32[4] = call %a "aten.neg.default" (self=$0)
    return %next
  }
  return %r)";

Graph changed(std::string_view text, std::string_view from, std::string_view to) {
  std::string result(text);
  return parse_graph(result.replace(result.find(from), from.size(), to));
}

TEST(Schema, FollowsFromOperandsAndRegions) {
  const Graph graph = parse_graph(kCond);
  verify(graph);
  EXPECT_EQ(to_string(schemas(graph).at(0)),
            "cond(Tensor pred, Any true_fn, Any false_fn, Tensor operand0, Tensor(a4!) operand1, int operand2) -> "
            "((Tensor))");
  EXPECT_FALSE(has_effect(graph.ops().back()));
}

TEST(Schema, TellsOfAnOpaqueCallThatOverwritesItsOperand) {
  const Graph graph = parse_graph(R"(
    input %x: f32[4]
    call %x "higher_order.outer" ("*args"=[^0, $0], mode="fast") opaque {
      input %a: f32[4]
      call %a "higher_order.inner" ("*args"=[^0, $0]) opaque {
        input %b: f32[4]
        %w: f32[4] = call %b "aten.copy_.default" (self=$0, src=$0) aliases=[0] effectful
        return
      }
      return
    }
    return)");
  const Schema schema = schemas(graph).at(0);
  EXPECT_EQ(to_string(schema), R"(outer(Any subgraph, Tensor(a1!) arg0, *, str mode="fast") -> ())");
  EXPECT_TRUE(schema.overwrites);
}

TEST(Schema, NamesTheValueThatBreaksIt) {
  const auto refuses = [](const Graph& graph, const std::string& message) {
    EXPECT_THAT([&] { verify(graph); }, fails_with(ErrorKind::Internal, message));
  };
  refuses(changed(kCond, "%c: f32[4]", "%c: f64[4]"),
          "disagree on result 0: 'true_fn' gives f32[4], and 'false_fn' f64[4]");
  refuses(changed(kCond, "%p, %x, %y", "%p, %x, %view"),
          "'operand1' is written, and shares its memory with 'operand0'");
  refuses(changed(kCond, "%p, %x, %y", "%y, %x, %y"), "'pred' is not a single number");
  refuses(changed(kCond, "input %y: f32[4]", "input %y: f32[5]"),
          "'true_fn' takes 'operand1' as f32[4], but it is f32[5]");
  refuses(changed(kCond, ", %new: f32[4]", ""), "new values of the written arguments are not among the results");
  refuses(changed(kWhile, "%next: f32[4]", "%next: f32[3]"),
          "the state 'carried_input0' changes from f32[4] to f32[3]");
  refuses(changed(kWhile, "%go: bool[]", "%go: f32[]"), "'cond_fn' does not return a single bool");
}

}  // namespace
}  // namespace spotweld
