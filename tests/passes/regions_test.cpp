// The passes that work on Branches and Loops.
#include "graph/regions.h"

#include "graph/graph_text.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

std::string after(Graph (*pass)(const Graph&), std::string_view text) {
  return checked_text(eliminate_dead_code(everywhere(parse_graph(text), pass)));
}

TEST(EliminateDeadCode, KeepsTheStateThatResultsOrTheConditionNeed) {
  EXPECT_EQ(after(eliminate_dead_code, R"(
    input %go: bool[]
    input %x: f32[2]
    %idle: f32[2] = exp %x
    %a: f32[2], %b: f32[2], %c: f32[2], %d: bool[] = loop %go, %x, %x, %idle, %go, %idle {
      input %a: f32[2]
      input %b: f32[2]
      input %c: f32[2]
      input %d: bool[]
      input %k: f32[2]
      %sum: f32[2] = add %c, %k
      return %d, %b, %a, %sum, %d
    }
    return %a)"),
            canonical(R"(
    input %go: bool[]
    input %x: f32[2]
    %a: f32[2], %b: f32[2], %d: bool[] = loop %go, %x, %x, %go {
      input %a: f32[2]
      input %b: f32[2]
      input %d: bool[]
      return %d, %b, %a, %d
    }
    return %a)"));
}

TEST(HoistInvariants, MovesWhatIsCostlyAndCannotFault) {
  EXPECT_EQ(after(hoist_invariants, R"(
    input %go: bool[]
    input %x: f32[]
    %r: f32[] = loop %go, %x, %x, %go {
      input %a: f32[]
      input %k: f32[]
      input %ok: bool[]
      %costly: f32[] = exp %k
      %cheap: f32[] = neg %costly
      %checked: f32[] = check %cheap, %ok runtime:"no"
      %later: f32[] = log %checked
      %next: f32[] = add %a, %later
      return %ok, %next
    }
    return %r)"),
            canonical(R"(
    input %go: bool[]
    input %x: f32[]
    %costly: f32[] = exp %x
    %r: f32[] = loop %go, %x, %costly, %go {
      input %a: f32[]
      input %costly: f32[]
      input %ok: bool[]
      %cheap: f32[] = neg %costly
      %checked: f32[] = check %cheap, %ok runtime:"no"
      %later: f32[] = log %checked
      %next: f32[] = add %a, %later
      return %ok, %next
    }
    return %r)"));
}

TEST(FindUpdates, ScattersIntoStateThroughItsViews) {
  EXPECT_EQ(after(find_updates, R"(
    input %cache: f32[3, 8]
    input %x: f32[2]
    input %i: i64[2]
    %row: f32[8] = view %cache [1, d0]
    %new: f32[8] = scatter %row, %x, %i [_]
    %before: f32[1, 8] = view %cache [0, d1]
    %middle: f32[1, 8] = view %new [d1]
    %after: f32[1, 8] = view %cache [2, d1]
    %whole: f32[3, 8] = concat %before, %middle, %after
    return %whole)"),
            canonical(R"(
    input %cache: f32[3, 8]
    input %x: f32[2]
    input %i: i64[2]
    %whole: f32[3, 8] = scatter %cache, %x, %i [1, _]
    return %whole)"));
}

}  // namespace
}  // namespace spotweld
