#include "driver/narrow.h"

#include <gtest/gtest.h>

#include "graph/text.h"

namespace spotweld {
namespace {

std::string after_narrowing(const std::vector<Narrowing>& narrowings) {
  Graph graph;
  const Expr rows(Var{VarKind::Size, 0, {1, 64}, 2});
  const Expr columns(Var{VarKind::Size, 1, {1, 64}, 2});
  const Value x = graph.add_input("x", {DType::F32, {rows, columns}, Layout{{columns, 1}}});
  graph.add_op(op::Require{rows + columns - 4, {ErrorKind::Guard, "too small"}}, {}, {});
  const op::Call call{"aten.arange.default", {{"end", {rows * 2}}}, {-1}};
  graph.set_outputs({x, graph.add_op(call, {}, {{DType::I64, {rows * 2}, Layout{{1}}}}).results[0]});
  const std::optional<Graph> result = narrowed(graph, narrowings);
  return result ? to_string(*result) : "none";
}

TEST(Narrow, FixesASizeRenumbersTheRestAndDropsGuardsThatHold) {
  EXPECT_EQ(after_narrowing({{0, 0, {1, 1}, 1}, {0, 1, {3, 100}, 9}}),
            "size s0 in [3, 64] like 9\n"
            "input %0: f32[1, s0]{s0, 1} name=\"x\"\n"
            "%1: i64[2]{1} = call \"aten.arange.default\" (end=2)\n"
            "return %0, %1\n");
}

TEST(Narrow, KeepsAGuardThatMayFail) {
  EXPECT_NE(after_narrowing({{0, 0, {1, 1}, 1}}).find("too small"), std::string::npos);
}

TEST(Narrow, GivesNothingForSizesThatTheGraphDoesNotServe) {
  EXPECT_EQ(after_narrowing({{0, 0, {65, 99}, 70}}), "none");
  EXPECT_EQ(after_narrowing({{0, 0, {1, 1}, 1}, {0, 1, {1, 2}, 1}}), "none");
}

}  // namespace
}  // namespace spotweld
