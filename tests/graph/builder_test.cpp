#include <algorithm>
#include <numeric>
#include <random>

#include "graph/graph_text.h"
#include "graph/rewrite.h"

namespace spotweld {
namespace {

using op::Reduction;

class Building : public testing::Test {
 protected:
  Value input(Shape shape, DType dtype = DType::F32) { return graph.add_input("", {dtype, std::move(shape)}); }
  // The line that defines a value, without its name.
  std::string line(Value value) const {
    const std::string text = checked_text(graph);
    const std::string name = fmt::format("%{}: ", value.id);
    const size_t start = text.find(name) + name.size();
    return text.substr(start, text.find('\n', start) - start);
  }

  Graph graph;
  Builder b{graph};
  Scalar zero = Scalar::of_float(DType::F32, 0);
};

TEST_F(Building, ComposesViews) {
  const Value x = input({4, 6});
  EXPECT_EQ(line(b.broadcast(b.permute(b.slice(x, 1, 0, 3, 2), {1, 0}), {5, 3, 4})),
            "f32[5, 3, 4] = view %0 [d2, 2*d1]");
}

TEST_F(Building, ReturnsTheOperandOfAnIdentity) {
  const Value x = input({4, 1, 6});
  const Value none = input({0, 1, 6});
  EXPECT_EQ(b.reshape(b.reshape(x, {3, 8}), {4, 1, 6}), x);
  EXPECT_EQ(b.permute(b.permute(x, {1, 2, 0}), {2, 0, 1}), x);
  EXPECT_EQ(b.cast(x, DType::F32), x);
  EXPECT_EQ(b.pad(x, {0, 0, 0}, {0, 0, 0}, zero), x);
  EXPECT_EQ(b.concat({none, x}, 0), x);
  EXPECT_EQ(b.reduce(Reduction::Max, x, {}), x);
}

TEST_F(Building, ReshapesSymbolicSizes) {
  const Expr n(Var{VarKind::Size, 0, {2, 99}});
  EXPECT_EQ(line(b.reshape(input({n, 2, 3}), {n, 6})), "f32[s0, 6] = view %0 [d0, d1//3, d1%3]");
}

TEST_F(Building, ViewsOfConstantsAndIotasStaySo) {
  EXPECT_EQ(line(b.broadcast(b.constant(zero), {2})), "f32[2] = constant 0.0");
  const Value iota = b.iota({8}, dims_of(Shape{8})[0]);
  EXPECT_EQ(line(b.slice(iota, 0, 0, 4, 2)), "i64[4] = iota 2*d0");
  EXPECT_EQ(line(b.slice(iota, 0, 5, 1)), "i64[1] = constant 5");
}

TEST_F(Building, KeepsAFloatSumOfOneTermBecauseItLosesANegativeZero) {
  const Value x = input({3, 1});
  const Value n = input({3, 1}, DType::I32);
  EXPECT_EQ(line(b.reduce(Reduction::Sum, x, {1})), "f32[3] = reduce %0 sum [1]");
  EXPECT_EQ(line(b.reduce(Reduction::Sum, n, {1})), "i32[3] = view %1 [d0, 0]");
  EXPECT_EQ(line(b.arg_reduce(Reduction::ArgMax, x, {1}).second), "i64[3] = constant 0");
}

TEST_F(Building, NegativePaddingCrops) {
  const Value x = input({5});
  const Value padded = b.pad(x, {-2}, {1}, zero);
  EXPECT_EQ(line(padded), "f32[4] = pad %1 [0] 0.0");
  EXPECT_EQ(line(Value{1}), "f32[3] = view %0 [d0 + 2]");
  EXPECT_EQ(line(b.pad(x, {8}, {-6}, zero)), "f32[7] = constant 0.0");
}

TEST_F(Building, NeverReadsOrMakesAnEmptyTensor) {
  const Value none = input({3, 0});
  const Value index = input({3}, DType::I64);
  EXPECT_EQ(line(b.apply(Arith::Lt, {none, none})), "bool[3, 0] = constant false");
  EXPECT_EQ(line(b.reduce(Reduction::Max, none, {1})), "f32[3] = constant -inf");
  EXPECT_EQ(line(b.reduce(Reduction::Prod, none, {0, 1})), "f32[] = constant 1.0");
  EXPECT_EQ(line(b.matmul(none, b.reshape(none, {0, 5}))), "f32[3, 5] = constant 0.0");
  EXPECT_EQ(line(b.search(none, b.constant(zero, {3, 2}), true)), "i64[3, 2] = constant 0");
  EXPECT_EQ(line(b.place(none, {1, 1})), "f32[3, 0]{1, 1} = place %0");

  const op::Addressing from = {{0, std::nullopt}, false, Fault{ErrorKind::Index, "empty"}};
  const Op check = *graph.producer(b.gather(none, {index}, from));
  EXPECT_TRUE(check.kind == op::Kind(op::Check{{ErrorKind::Index, "empty"}}));
  EXPECT_EQ(line(check.operands[1]), "bool[3] = constant false");
}

TEST_F(Building, RefusesABrokenContractAndAddsNothing) {
  const Value x = input({4, 6});
  EXPECT_THAT([&] { b.reshape(x, {5, 5}); }, fails_with(ErrorKind::Internal, "[4, 6] cannot be reshaped to [5, 5]"));
  EXPECT_THAT([&] { b.broadcast(x, {8, 6}); }, fails_with(ErrorKind::Internal, "cannot be broadcast"));
  EXPECT_THAT([&] { b.permute(x, {1, 1}); }, fails_with(ErrorKind::Internal, "each dimension once"));
  EXPECT_THAT([&] { b.slice(x, 0, 2, 3); }, fails_with(ErrorKind::Internal, "reaches 4"));
  EXPECT_THAT([&] { b.apply(Arith::Shl, {x, x}); }, fails_with(ErrorKind::Internal, "in shl("));
  EXPECT_TRUE(graph.ops().empty());
}

// The row-major position in the input that `value` holds at `position`.
int64_t source_position(const Graph& graph, Value value, int64_t position) {
  for (const Op* op = graph.producer(value); op != nullptr; op = graph.producer(value)) {
    Coords coords = std::get<op::View>(op->kind).map;
    const Coords at = delinearize(position, graph.type(value).shape);
    for (Expr& e : coords) e = evaluate(e, [&](const Var& var) { return at[var.id].value(); });
    value = op->operands[0];
    position = linearize(coords, graph.type(value).shape).value();
  }
  return position;
}

TEST_F(Building, ALongChainOfViewsKeepsItsMeaningAndStaysSmall) {
  constexpr int64_t kCount = 120;
  const std::vector<Shape> shapes = {{2, 60}, {3, 40}, {5, 24}, {8, 15}, {10, 12}, {20, 6}, {1, 120}};
  std::mt19937 random(1);
  std::vector<int64_t> expected(kCount);
  std::iota(expected.begin(), expected.end(), 0);
  Value x = input({kCount});
  for (int step = 0; step < 60; ++step) {
    const Shape& shape = shapes[random() % shapes.size()];
    x = b.permute(b.reshape(x, shape), {1, 0});
    const std::vector<int64_t> before = expected;
    const int64_t rows = shape[0].value();
    for (int64_t k = 0; k < kCount; ++k) expected[k] = before[k % rows * (kCount / rows) + k / rows];
    for (int64_t k = 0; k < kCount; k += 7) ASSERT_EQ(source_position(graph, x, k), expected[k]);
  }
  verify(graph);
  for (const Op& op : graph.ops()) {
    for (const Expr& e : std::get<op::View>(op.kind).map) EXPECT_LE(e.complexity(), kMaxMapComplexity);
  }
}

TEST(Rewrite, ReplacesOpsAndKeepsTheirLocations) {
  const Graph graph = parse_graph("input %x: f32[2]\n%y: f32[2] = neg %x @ \"a.py\":3\n%z: f32[2] = exp %y\nreturn %z");
  const auto replace_neg = [&](DType dtype) {
    return rewrite(graph, [&](Builder& b, const Op& op, const std::vector<Value>& operands) {
      const bool neg = op.kind == op::Kind(op::Elementwise{Arith::Neg});
      return neg ? std::optional(std::vector{b.cast(b.apply(Arith::Abs, operands), dtype)}) : std::nullopt;
    });
  };
  EXPECT_EQ(checked_text(replace_neg(DType::F32)),
            "input %0: f32[2]\n%1: f32[2] = abs %0 @ \"a.py\":3\n%2: f32[2] = exp %1\nreturn %2\n");
  EXPECT_THAT([&] { replace_neg(DType::F64); }, fails_with(ErrorKind::Internal, "replacement is f64[2], at a.py:3"));
}

}  // namespace
}  // namespace spotweld
