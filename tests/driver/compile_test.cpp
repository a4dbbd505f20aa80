#include "driver/compile.h"

#include <gmock/gmock.h>

#include "graph/builder.h"

namespace spotweld {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Graph negation(int aliased_operand) {
  Graph graph;
  const Value x = graph.add_input("x", {DType::F32, {8}, Layout{{1}}});
  const op::Call call{"aten.neg.default", {{"self", {op::Argument::Operand{0}}}}, {aliased_operand}};
  graph.set_outputs(graph.add_op(call, {x}, {{DType::F32, {8}, Layout{{1}}}}, {"model.py", 12}).results);
  return graph;
}

TEST(Compile, ABrokenInvariantNamesThePassAndTheUsersLine) {
  EXPECT_THAT([] { compile(negation(5), {}, {}); },
              testing::ThrowsMessage<Error>(AllOf(HasSubstr("the pass 'capture'"), HasSubstr("model.py:12"))));
  EXPECT_EQ(compile(negation(-1), {}, {}).kernels.size(), 1U);
}

}  // namespace
}  // namespace spotweld
