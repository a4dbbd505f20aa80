#include "cpu/blocking.h"

#include <gmock/gmock.h>

#include "graph/builder.h"
#include "loops/program.h"

namespace spotweld::cpu {
namespace {

using testing::HasSubstr;

struct Matrices {
  Expr rows;
  int64_t depth;
  int64_t columns;
  DType first_dtype = DType::F32;
  bool first_transposed = false;
};

// The blocking of a product in tiles of 6 by 16, whose second operand is packed in panels.
Blocking blocking_of(const Matrices& sizes, const Target& target = {}) {
  Graph graph;
  Builder builder(graph);
  const Layout layout{sizes.first_transposed ? Shape{1, sizes.rows} : Shape{sizes.depth, 1}};
  const Value a = graph.add_input("a", {sizes.first_dtype, {sizes.rows, sizes.depth}, layout});
  const Shape packed = {sizes.columns / 16, sizes.depth, 16};
  const Value b = graph.add_input("b", {DType::F32, packed, Layout{row_major_strides(packed)}});
  const Shape shape = {sizes.rows, sizes.columns, sizes.depth};
  const Coords d = dims_of(shape);
  const Value first = builder.cast(builder.view(a, shape, {d[0], d[2]}), DType::F32);
  const Value second = builder.view(b, shape, {floor_div(d[1], 16), d[2], mod(d[1], 16)});
  graph.set_outputs({builder.place(builder.dot(first, second, {2}, op::Tile{6, 16}), {sizes.columns, 1})});
  return choose_blocking(std::get<loops::Kernel>(loops::lower(graph).tasks.at(0)), target);
}

TEST(Blocking, ASmallProductIsOneRunWithNothingPrefetched) {
  EXPECT_EQ(to_string(blocking_of({48, 64, 32})), "tasks of 3 tiles by 2 panels, K in 1 runs of 64");
}

TEST(Blocking, TasksDivideLargeWeightsAndPrefetchThem) {
  EXPECT_EQ(to_string(blocking_of({60, 768, 3072})),
            "tasks of 1 tiles by 1 panels, K in 1 runs of 768, prefetches panels");
}

TEST(Blocking, ALongSumIsCutIntoEqualRuns) {
  const Blocking blocking = blocking_of({60, 3072, 768});
  EXPECT_EQ(blocking.runs, 4);
  EXPECT_EQ(blocking.run_depth, 768);
}

TEST(Blocking, ThePanelsOfATaskFitHalfTheCache) {
  for (const int64_t cache : {256 << 10, 512 << 10, 2 << 20}) {
    const Blocking blocking = blocking_of({6000, 512, 2048}, {.l2_bytes = cache});
    const int64_t bytes = blocking.task_panels.value() * blocking.width * blocking.run_depth * 4;
    EXPECT_LE(bytes, cache / 2);
    EXPECT_GT(bytes, cache / 4);
  }
}

TEST(Blocking, RowsAreCopiedWhereThatIsCheaperThanReadingThemInPlace) {
  EXPECT_THAT(to_string(blocking_of({60, 256, 64, DType::BF16})), HasSubstr("widens rows"));
  EXPECT_THAT(to_string(blocking_of({1024, 4096, 64, DType::F32, true})), HasSubstr("runs of 128, gathers rows"));
}

}  // namespace
}  // namespace spotweld::cpu
