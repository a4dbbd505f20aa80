#include <algorithm>
#include <sstream>

#include "graph/graph_text.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

// Partitions calls written as "a(x) B(a, x)", and lists them in their new order. A call's name is its result's, in
// capitals if it is opaque; "!" after it marks an effect and "&" an alias of its first operand.
std::string partitioned(const std::string& calls, bool single_op_fusion = true) {
  std::string text = "input %x: f32[]\n";
  std::istringstream words(calls);
  for (std::string call; words >> call;) {
    const auto has = [&](char mark) { return call.find(mark) != std::string::npos; };
    std::string operands;
    for (const char name : call.substr(1)) {
      if (std::isalpha(name) != 0) operands += fmt::format("{}%{}", operands.empty() ? "" : ", ", name);
    }
    text +=
        fmt::format("%{0}: f32[] = call {1} \"{0}\" () {2} {3} {4}\n", call[0], operands, has('&') ? "aliases=[0]" : "",
                    std::isupper(call[0]) != 0 ? "opaque" : "", has('!') ? "effectful" : "");
  }
  const Graph graph = partition(parse_graph(text + "return"), single_op_fusion);
  verify(graph);
  std::string order;
  for (const Op& op : graph.ops()) {
    const auto& call = std::get<op::Call>(op.kind);
    order += static_cast<char>(call.opaque ? std::toupper(call.name[0]) : call.name[0]);
  }
  return order;
}

TEST(Partition, GathersIndependentOpsOfOneSide) {
  EXPECT_EQ(partitioned("a(x) B(x) c(a) D(B) e(c)"), "aceBD");
  EXPECT_EQ(partitioned("a(x) B(a) c(a) d(B,c)"), "acBd");
}

TEST(Partition, StartsOnTheSideThatNeedsFewerRegions) { EXPECT_EQ(partitioned("a(x) B(x) c(a,B)"), "Bac"); }

TEST(Partition, LetsAViewJoinEitherSide) { EXPECT_EQ(partitioned("a(x) B(a) c(B) v&(B) D(v)"), "aBvDc"); }

TEST(Partition, KeepsTheOrderOfRandomDrawsAndMovesOtherOpsPastThem) {
  EXPECT_EQ(partitioned("a!(x) B!(x) c!(x) d(x)"), "adBc");
}

TEST(Partition, MovesNothingAcrossAWrite) {
  EXPECT_EQ(partitioned("a(x) B(a,x) w!&(x,a)"), "aBw");
  EXPECT_EQ(partitioned("a(x) W!&(x) b(x)"), "aWb");
}

TEST(Partition, LeavesALoneOpToEagerWhenAsked) {
  EXPECT_EQ(partitioned("A(x) b(A) C(b)", true), "AbC");
  EXPECT_EQ(partitioned("A(x) b(A) C(b)", false), "ABC");
  EXPECT_EQ(partitioned("A(x) b(A) v&(b) C(v)", false), "ABvC");
  EXPECT_EQ(partitioned("A(x) b(A) c(b) D(c)", false), "AbcD");
  EXPECT_EQ(partitioned("a(x) B(a) c(B)", false), "aBc");
}

TEST(Partition, CarriesRegionsAlongUnlessTheCallBecomesOpaque) {
  const auto text = [](std::string_view details) {
    return fmt::format(R"(
      %a: f32[] = call "a" () opaque
      %b: f32[] = call %a "b" () id=1 {}
      %c: f32[] = call %b "c" () id=2 opaque
      return %c)",
                       details);
  };
  const std::string native = text("{\ninput %y: f32[]\nreturn %y\n}");
  EXPECT_EQ(checked_text(partition(parse_graph(native), true)), canonical(native));
  EXPECT_EQ(checked_text(partition(parse_graph(native), false)), canonical(text("opaque")));
}

}  // namespace
}  // namespace spotweld
