#include "graph/graph_text.h"
#include "passes/passes.h"

namespace spotweld {
namespace {

std::string folded(std::string_view text) {
  verify(parse_graph(text));
  return checked_text(eliminate_dead_code(fold_constants(parse_graph(text))));
}

void expect_unchanged(std::string_view text) { EXPECT_EQ(folded(text), canonical(text)); }

// A graph that applies `op` to the input %x and the constant %c.
std::string with_constant(std::string_view dtype, std::string_view op, std::string_view value) {
  return fmt::format("input %x: {0}[2]\n%c: {0}[2] = constant {2}\n%y: {0}[2] = {1}\nreturn %y", dtype, op, value);
}

TEST(FoldConstants, ComputesExactResultsAtTheEdgesOfEachDtype) {
  const std::vector<std::array<std::string_view, 6>> cases = {
      {"i8", "add %a, %b", "127", "1", "i8", "-128"},
      {"u8", "sub %a, %b", "0", "1", "u8", "255"},
      {"i64", "trunc_div %a, %b", "-9223372036854775808", "-1", "i64", "-9223372036854775808"},
      {"i32", "trunc_div %a, %b", "7", "0", "i32", "0"},
      {"i32", "rem %a, %b", "-7", "2", "i32", "-1"},
      {"i8", "abs %a", "-128", "0", "i8", "-128"},
      {"i8", "shl %a, %b", "1", "8", "i8", "0"},
      {"i16", "shr %a, %b", "-4", "-1", "i16", "-1"},
      {"u8", "shr %a, %b", "200", "9", "u8", "0"},
      {"bool", "not %a", "true", "true", "bool", "false"},
      {"i64", "lt %a, %b", "9007199254740992", "9007199254740993", "bool", "true"},
      {"f32", "ne %a, %b", "nan", "nan", "bool", "true"},
      {"f32", "add %a, %b", "16777216.0", "1.0", "f32", "16777216.0"},
      {"f32", "div %a, %b", "1.0", "-0.0", "f32", "-inf"},
      {"f32", "max %a, %b", "0.0", "-0.0", "f32", "-0.0"},
      {"f64", "round %a", "-0.5", "0.0", "f64", "-0.0"},
      {"f32", "cast %a", "257.0", "0.0", "bf16", "256.0"},
      {"i32", "bitcast %a", "1065353216", "0", "f32", "1.0"},
  };
  for (const auto& [dtype, op, a, b, result_dtype, result] : cases) {
    EXPECT_EQ(folded(fmt::format("%a: {0}[] = constant {1}\n%b: {0}[] = constant {2}\n%y: {3}[] = {4}\nreturn %y",
                                 dtype, a, b, result_dtype, op)),
              canonical(fmt::format("%y: {}[] = constant {}\nreturn %y", result_dtype, result)));
  }
}

TEST(FoldConstants, LeavesMathFunctionsAndNaNsToTheBackEnd) {
  expect_unchanged(with_constant("f32", "exp %c", "1.0"));
  expect_unchanged(with_constant("f32", "sqrt %c", "-1.0"));
}

TEST(FoldConstants, DropsExactIdentities) {
  const std::vector<std::array<std::string_view, 3>> cases = {
      {"f32", "mul %c, %x", "1.0"},  {"f32", "div %x, %c", "1.0"},  {"f32", "add %x, %c", "-0.0"},
      {"f32", "sub %x, %c", "0.0"},  {"f64", "max %c, %x", "-inf"}, {"i32", "add %c, %x", "0"},
      {"u8", "and %x, %c", "255"},   {"i64", "shl %x, %c", "0"},    {"bool", "and %c, %x", "true"},
      {"bool", "or %x, %x", "true"},
  };
  for (const auto& [dtype, op, value] : cases) {
    EXPECT_EQ(folded(with_constant(dtype, op, value)), fmt::format("input %0: {}[2]\nreturn %0\n", dtype)) << op;
  }
}

TEST(FoldConstants, KeepsWhatOnlyLooksLikeAnIdentity) {
  expect_unchanged(with_constant("f32", "add %x, %c", "0.0"));
  expect_unchanged(with_constant("f32", "sub %x, %c", "-0.0"));
  expect_unchanged(with_constant("f32", "sub %c, %x", "0.0"));
  expect_unchanged(with_constant("f32", "mul %x, %c", "0.0"));
  expect_unchanged(with_constant("f32", "div %c, %x", "1.0"));
  expect_unchanged(with_constant("i32", "and %x, %c", "1"));
  expect_unchanged("input %x: f32[2]\n%y: f32[2] = sub %x, %x\nreturn %y");
}

TEST(FoldConstants, DividesByAPowerOfTwoWithAMultiplication) {
  EXPECT_EQ(folded(with_constant("f32", "div %x, %c", "-8.0")),
            canonical(with_constant("f32", "mul %x, %c", "-0.125")));
  for (const char* divisor : {"3.0", "0.0", "inf", "1e-45"})
    expect_unchanged(with_constant("f32", "div %x, %c", divisor));
}

TEST(FoldConstants, DropsACastAndItsInverseOnlyIfNothingIsLost) {
  const auto round_trip = [](std::string_view from, std::string_view by) {
    return fmt::format("input %x: {0}[]\n%w: {1}[] = cast %x\n%y: {0}[] = cast %w\nreturn %y", from, by);
  };
  EXPECT_EQ(folded(round_trip("bf16", "f32")), "input %0: bf16[]\nreturn %0\n");
  EXPECT_EQ(folded(round_trip("i8", "i64")), "input %0: i8[]\nreturn %0\n");
  expect_unchanged(round_trip("f32", "bf16"));
  expect_unchanged(round_trip("f16", "bf16"));
  expect_unchanged(round_trip("f32", "i64"));
  expect_unchanged("input %x: f16[]\n%w: f32[] = cast %x\n%y: bf16[] = cast %w\nreturn %y");
}

TEST(FoldConstants, DecidesSelectsAndChecksThatCannotFail) {
  EXPECT_EQ(folded(R"(
    input %x: f32[2]
    input %y: f32[2]
    %no: bool[2] = constant false
    %yes: bool[2] = not %no
    %chosen: f32[2] = select %no, %x, %y
    %passes: f32[2] = check %chosen, %yes runtime:"never"
    %fails: f32[2] = check %passes, %no runtime:"always"
    return %fails)"),
            canonical(R"(
    input %x: f32[2]
    input %y: f32[2]
    %no: bool[2] = constant false
    %fails: f32[2] = check %y, %no runtime:"always"
    return %fails)"));
}

// Indexes the rows of a matrix with `start` + arange(3).
std::string rows_from(int64_t start, std::string_view flags) {
  return fmt::format(R"(
    input %x: f32[5, 4]
    %i: i64[3] = iota d0
    %start: i64[3] = constant {}
    %rows: i64[3] = add %i, %start
    %wide: i64[3, 4] = view %rows [d0]
    %y: f32[3, 4] = gather %x, %wide [_, d1] {} fault=index:"out of range"
    return %y)",
                     start, flags);
}

TEST(FoldConstants, TurnsAGatherAtKnownPositionsIntoAView) {
  const std::string view = canonical("input %x: f32[5, 4]\n%y: f32[3, 4] = view %x [d0 + 2, d1]\nreturn %y");
  EXPECT_EQ(folded(rows_from(2, "")), view);
  EXPECT_EQ(folded(rows_from(-3, "wrap")), view);
}

TEST(FoldConstants, KeepsAGatherThatMayFaultOrWrapsInPart) {
  EXPECT_THAT(folded(rows_from(3, "wrap")), testing::HasSubstr("gather"));
  EXPECT_THAT(folded(rows_from(-3, "")), testing::HasSubstr("gather"));
  EXPECT_THAT(folded(rows_from(-1, "wrap")), testing::HasSubstr("gather"));
}

TEST(FoldConstants, KeepsTheIndicesOfAGatherThatAreData) {
  EXPECT_EQ(folded(R"(
    input %x: f32[3, 4]
    input %columns: i64[3]
    %rows: i64[3] = iota d0
    %y: f32[3] = gather %x, %rows, %columns [_, _] wrap
    return %y)"),
            canonical(R"(
    input %x: f32[3, 4]
    input %columns: i64[3]
    %y: f32[3] = gather %x, %columns [d0, _] wrap
    return %y)"));
}

TEST(FoldConstants, LeavesIotaArithmeticThatMayWrap) {
  expect_unchanged(
      "%i: i64[4] = iota d0\n%c: i64[4] = constant 4611686018427387904\n%y: i64[4] = mul %i, %c\nreturn %y");
}

TEST(FoldConstants, JoinsPadsWithOneFill) {
  const std::string inner = "input %x: f32[2]\n%p: f32[5] = pad %x [1] 0.0\n";
  EXPECT_EQ(folded(inner + "%y: f32[9] = pad %p [3] 0.0\nreturn %y"),
            canonical("input %x: f32[2]\n%y: f32[9] = pad %x [4] 0.0\nreturn %y"));
  expect_unchanged(inner + "%y: f32[9] = pad %p [3] -0.0\nreturn %y");
}

TEST(FoldConstants, PadsAndJoinsConstantsOfOneValue) {
  const std::string padded = "%c: i8[2] = constant 1\n%p: i8[3] = pad %c [1] 1\n";
  EXPECT_EQ(folded(padded + "%y: i8[5] = concat %c, %p\nreturn %y"), "%0: i8[5] = constant 1\nreturn %0\n");
  expect_unchanged("%c: i8[2] = constant 1\n%p: i8[3] = pad %c [1] 2\n%y: i8[5] = concat %c, %p\nreturn %y");
}

}  // namespace
}  // namespace spotweld
