#include <bit>
#include <random>
#include <set>

#include "graph/builder.h"
#include "graph/every_op.h"
#include "graph/graph_text.h"

namespace spotweld {
namespace {

TEST(Text, EveryKindOfOpReadsBackAsItWasWritten) {
  const Graph graph = parse_graph(kEveryOp);
  std::set<size_t> kinds;
  for (const Op& op : graph.ops()) kinds.insert(op.kind.index());
  EXPECT_EQ(kinds.size(), std::variant_size_v<op::Kind>);
  EXPECT_EQ(checked_text(graph), kEveryOp);
}

TEST(Text, NumbersValuesInOrderAndSkipsComments) {
  EXPECT_EQ(canonical("\n  %one: i8[] = constant 1  # a comment\n input %x: i8[]\n%y: i8[] = add %x,%one\nreturn %y"),
            "input %0: i8[]\n%1: i8[] = constant 1\n%2: i8[] = add %0, %1\nreturn %2\n");
}

TEST(Text, LeavesOutLocationsWhenAsked) {
  EXPECT_EQ(to_string(parse_graph("%0: i8[] = constant 1 @ \"a.py\":3\nreturn"), false),
            "%0: i8[] = constant 1\nreturn\n");
}

TEST(Text, KeepsEveryByteOfAStringOnOneLine) {
  std::string name;
  for (int byte = 0; byte < 256; ++byte) name += static_cast<char>(byte);
  Graph graph;
  graph.add_input(name, {});
  const std::string text = to_string(graph);
  EXPECT_EQ(std::ranges::count(text, '\n'), 2);
  EXPECT_EQ(parse_graph(text).inputs()[0].name, name);
}

TEST(Text, KeepsEveryBitOfAScalar) {
  std::vector<Scalar> values = {Scalar::of_float(DType::F32, 7.038531e-26F), Scalar::of_float(DType::F32, 0x1p-149),
                                Scalar::of_float(DType::F64, 0x1p-1074), Scalar::of_int(DType::I64, INT64_MIN),
                                Scalar::of_float(DType::F64, std::bit_cast<double>(0xfff8000000000123))};
  std::mt19937_64 random(1);
  for (int k = 0; k < 5000; ++k) {
    const DType dtype = part_type(kDTypes[k % kDTypes.size()].dtype);
    const uint64_t bits = random();
    const double real =
        dtype == DType::F64 ? std::bit_cast<double>(bits) : std::bit_cast<float>(static_cast<uint32_t>(bits));
    values.push_back(is_float(dtype) ? Scalar::of_float(dtype, real)
                                     : Scalar::of_int(dtype, static_cast<int64_t>(bits)));
  }
  Graph graph;
  for (const Scalar& value : values) Builder(graph).constant(value);
  const Graph copy = parse_graph(to_string(graph));
  for (size_t k = 0; k < values.size(); ++k)
    ASSERT_TRUE(copy.ops()[k].kind == graph.ops()[k].kind) << to_string(values[k]);
}

std::string repeated(std::string_view part, int count) {
  std::string text;
  for (int k = 0; k < count; ++k) text += part;
  return text;
}

TEST(Text, RefusesMalformedTextWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"input %x: f32[2]", "line 1 of the graph: the text ends"},
      {"\n\n%y: f32[] = neg %x\nreturn", "line 3 of the graph: expected a value that is defined above, but found 'x'"},
      {"input %x: f33[]\nreturn", "expected a dtype"},
      {"input %x: f32[]\ninput %x: f32[]\nreturn", "expected a new name"},
      {"input %x: f32[s0]\nreturn", "neither a declared size"},
      {"%x: i64[2] = iota d1\nreturn", "nor a coordinate"},
      {"size s0 in [4, 2]\nreturn", "no possible value"},
      {"%x: f32[] = frobnicate\nreturn", "expected an op"},
      {"%x: u8[] = constant 256\nreturn", "a value of u8"},
      {"%x: i64[] = random stream=99999999999999999999\nreturn", "a number in range"},
      {"%x: i64[] = random seed=1\nreturn", "the end of the line"},
      {"input %x: f32[] name=\"x\nreturn", "a closing quote"},
      {"return\nreturn", "nothing after"},
      {"input %x: f32[" + repeated("1, ", 64) + "1]\nreturn", "the rank is limited to 64"},
      {repeated("call \"f\" () {\n", 100000), "nesting is limited to 32"},
      {"call \"f\" (x=" + repeated("[", 100000), "nesting is limited to 32"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { parse_graph(entry.first); }, fails_with(ErrorKind::Value, entry.second));
  }
}

TEST(Text, DamagedTextIsRefusedOrReadsBack) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text(kEveryOp);
    text.replace(random() % text.size(), random() % 3, kEveryOp.substr(random() % kEveryOp.size(), random() % 3));
    Graph graph;
    try {
      graph = parse_graph(text);
      verify(graph);
    } catch (const Error&) {
      ++refused;
      continue;
    }
    ASSERT_EQ(canonical(to_string(graph)), to_string(graph)) << text;
  }
  EXPECT_GT(refused, 1500);
  EXPECT_LT(refused, 2900);
}

}  // namespace
}  // namespace spotweld
