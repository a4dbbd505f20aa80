#include "graph/graph_text.h"

namespace spotweld {
namespace {

constexpr std::string_view kInputs = R"(size s0 in [2, 99]
input %x: f32[4, 6]{6, 1}
input %row: f32[6]
input %long: f32[s0]
input %half: f16[6]
input %index: i64[6]
input %object: object f32[]
)";

void verify_ops(std::string_view ops) { verify(parse_graph(fmt::format("{}{}\nreturn", kInputs, ops))); }

TEST(Verify, RefusesEachBrokenContract) {
  const std::vector<std::pair<std::string_view, std::string>> cases = {
      {"%y: f32[6] = add %row, %x", "differ in shape, in add(f32[6], f32[4, 6]{6, 1})"},
      {"%y: f32[6] = add %row, %index", "differ in dtype"},
      {"%y: f32[6] = add %row", "wrong number of operands"},
      {"%y: f16[6] = exp %half", "does not accept this dtype"},
      {"%y: f32[6] = lt %row, %row", "lt gives bool[6], not f32[6]"},
      {"%y: f32[6]{1} = neg %row", "not f32[6]{1}"},
      {"%y: f32[6] = frexp %row", "wrong number of results"},
      {"%y: f32[6] = select %row, %row, %row", "not Bool"},
      {"%y: f64[6] = bitcast %row", "differ in size"},
      {"%y: f32[] = neg %object", "only calls take objects"},
      {"%y: f32[-1] = constant 0.0", "negative"},
      {"%y: f32[6] = view %row [d0 + 1]", "reaches 6"},
      {"%y: f32[2, 3] = view %row [d0 - d1 + 1]", "reaches -1"},
      {"%y: f32[s0] = view %long [d0 + 1]", "reaches s0 in a dimension of size s0"},
      {"%y: f32[6] = view %x [d0]", "one entry for each dimension"},
      {"%y: f32[7] = pad %row [2] 0.0", "does not fit"},
      {"%y: f32[10, 6] = concat %x, %row", "ranks differ"},
      {"%y: f32[] = reduce %x sum [1, 0]", "must ascend"},
      {"%y: f32[4, 6] = reduce %x sum [2]", "axis is out of range"},
      {"%y: f32[6] = scan %row initial=[0.0]", "one region"},
      {"%y: f32[6] = scan %row initial=[0.0] {\ninput %a: f32[]\ninput %b: f64[]\nreturn %a\n}", "operands' dtypes"},
      {"%y: i64[6] = sort %row ordering=top count=7", "count is out of range"},
      {"%y: i64[6] = search %x, %row", "batch dimensions"},
      {"%y: f32[6] = gather %x, %row [0, _]", "indices are integers"},
      {"%y: f32[6] = gather %x, %index [d0, _]", "reaches 5"},
      {"%y: f32[6] = gather %x, %index [_, _]", "wrong number of operands"},
      {"%y: f32[6] = scatter %row, %row, %index [_] combine=sub", "cannot be combined"},
      {"%y: f32[4, 6] = matmul %x, %x", "inner dimensions"},
      {"%y: f32[4, 4] = convolution %x, %x groups=2", "do not match the groups"},
      {"%y: f32[6]{0} = place %row", "overlap"},
      {"%y: f32[6] = neg %row\n%z: f32[6]{1} = alias %y", "not a tensor of the host's"},
      {"%y: f32[6]{1} = alias %x\n%z: f32[6] = neg %y", "never read an alias"},
      {"%y: f32[6] = neg %row\nwrite %y, %row", "only an input"},
      {"%y: i64[] = random\n%z: i64[] = random", "share a stream"},
      {"call %x \"f\" (a=[$1])", "operand that does not exist, in f("},
      {"%y: f32[6] = call %x \"f\" () {\ninput %a: f32[4, 6]\nreturn %a\n}", "outputs do not match"},
      {"call \"f\" () {\n%a: f32[] = iota 0\nreturn\n}", "iota gives i64[]"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { verify_ops(entry.first); }, fails_with(ErrorKind::Internal, entry.second)) << entry.first;
  }
}

TEST(Verify, NamesTheUsersLine) {
  EXPECT_THAT([] { verify_ops("%y: f64[6] = neg %row @ \"model.py\":12"); },
              fails_with(ErrorKind::Internal, "at op 0 from model.py:12"));
}

TEST(Verify, AcceptsMapsWhoseRangesOverstateTheirReach) {
  EXPECT_NO_THROW(verify_ops("%y: f32[6] = view %row [d0 + 1 - 2*(d0%2)]"));
  EXPECT_NO_THROW(verify_ops("%y: f32[s0] = view %long [s0 - 1 - d0]"));
}

TEST(Verify, RefusesValuesThatDoNotExistYet) {
  Graph graph;
  graph.add_op(op::Elementwise{Arith::Neg}, {Value{0}}, {Type{}});
  EXPECT_THAT([&] { verify(graph); }, fails_with(ErrorKind::Internal, "before it is defined"));
  Graph without_ops;
  without_ops.set_outputs({Value{3}});
  EXPECT_THAT([&] { verify(without_ops); }, fails_with(ErrorKind::Internal, "not a value of the graph"));
}

}  // namespace
}  // namespace spotweld
