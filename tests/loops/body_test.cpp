#include <gmock/gmock.h>

#include "loops/analysis.h"
#include "loops/body_builder.h"
#include "loops/program.h"

namespace spotweld::loops {
namespace {

using testing::ElementsAre;
using testing::Pair;

Expr loop(int id, int64_t extent) { return Expr::counter(VarKind::Loop, id, extent); }
Fault bad_index() { return {ErrorKind::Index, "out of range"}; }

TEST(Body, PrintsNamedIndicesMasksAndIndirection) {
  BodyBuilder body;
  const Id inside = body.holds(loop(1, 8) - 1);
  const Expr row = body.indirect(body.load(0, DType::I64, loop(0, 4)), 10, true, bad_index());
  body.store(2, loop(0, 4) * 8 + loop(1, 8), body.load(1, DType::F32, row * 8 + loop(1, 8) - 1, inside));
  const Kernel kernel{{4, 8}, 2, body.body()};
  EXPECT_EQ(to_string(kernel), R"(for i0<4, i1<8:
  index0 = i1 - 1
  index1 = i1 + 8*v2 - 1
  index2 = 8*i0 + i1
  v0: bool = holds index0 >= 0
  v1: i64 = load b0[i0]
  v2: i64 = indirect v1 below 10 wrap check
  v3: f32 = load b1[index1] if v0
  store b2[index2] v3
)");
  EXPECT_THAT(buffers_read(kernel), ElementsAre(0, 1));
  EXPECT_THAT(buffers_written(kernel), ElementsAre(2));
  EXPECT_THAT(accesses(kernel)[1].strides, ElementsAre(kFarStride, 1));
  EXPECT_THAT(op_counts(kernel.body),
              ElementsAre(Pair("holds", 1), Pair("indirect", 1), Pair("load", 2), Pair("store", 1)));
  EXPECT_FALSE(is_copy(kernel));
}

TEST(Body, KnowsAPlainCopy) {
  BodyBuilder body;
  body.store(1, loop(0, 4), body.load(0, DType::F32, 3 - loop(0, 4)));
  EXPECT_TRUE(is_copy({{4}, 1, body.body()}));
}

TEST(Body, BoundsRemoveAnIndexCheck) {
  const auto checks = [](int64_t size, DType dtype) {
    BodyBuilder body;
    const Id one = body.constant(Scalar::of_int(dtype, 1));
    const Id byte = body.apply(Arith::Cast, dtype, {body.load(0, DType::U8, 0)});
    body.indirect(body.apply(Arith::Add, dtype, {byte, one}), size, false, bad_index());
    return can_fault(body.body());
  };
  EXPECT_FALSE(checks(257, DType::I64));
  EXPECT_TRUE(checks(256, DType::I64));
  EXPECT_TRUE(checks(257, DType::I8));  // It wraps below zero.
}

TEST(Body, ALoadThatIsNeverInRangeDisappears) {
  BodyBuilder body;
  EXPECT_TRUE(body[body.load(0, DType::F32, loop(0, 4) - 4, body.holds(loop(0, 4) - 4))].is<ins::Constant>());
}

TEST(Body, ACheckOutlivesAnIndexThatNothingNeeds) {
  BodyBuilder body;
  body.store(2, 0, body.load(1, DType::F32, body.indirect(body.load(0, DType::I64, 0), 1, false, bad_index())));
  EXPECT_TRUE(can_fault(without_dead_code(body.body())));
}

}  // namespace
}  // namespace spotweld::loops
