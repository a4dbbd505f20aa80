#include "runtime/sizes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace spotweld::runtime {
namespace {

using List = std::vector<int64_t>;

// The sizes of a call f(x: [s0, 2*s1 + 1], mask: [s0] with stride s2, n = s1 + s3), or its error.
std::string bind(const List& x, const List& x_strides, const List& mask, const List& mask_strides, int64_t n) {
  Plan plan{.inputs = {0, 1, 2}};
  std::vector<Expr> s;
  for (int id = 0; id < 4; ++id) s.emplace_back(plan.sizes.emplace_back(Var{VarKind::Size, id, {1, 8}}));
  plan.buffers = {{Storage::Tensor, DType::F32, {s[0], s[1] * 2 + 1}, {s[1] * 2 + 1, 1}, 0, "x"},
                  {Storage::Tensor, DType::Bool, {s[0]}, {s[2]}, 0, "mask"},
                  {Storage::Number, DType::I64, {}, {}, 0, "n", s[1] + s[3]}};
  plan.guards = {{s[1] - s[0], {ErrorKind::Guard, "too tall"}}};
  const std::vector<Given> given = {{x, x_strides}, {mask, mask_strides}, {.number = n}};
  try {
    return testing::PrintToString(Binder(plan).bind(plan, [&](size_t input) { return given[input]; }).values);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::Guard);
    return error.what();
  }
}

TEST(Binder, SolvesSizesFromShapesNumbersAndStrides) {
  EXPECT_EQ(bind({2, 7}, {7, 1}, {2}, {5}, 7), "{ 2, 3, 5, 4 }");
  EXPECT_EQ(bind({1, 7}, {99, 1}, {1}, {0}, 4), "{ 1, 3, 1, 1 }");
}

TEST(Binder, NamesWhatDoesNotFit) {
  EXPECT_EQ(bind({9, 7}, {7, 1}, {9}, {1}, 7),
            "argument 'x' has shape [9, 7], but dimension 0 must be between 1 and 8");
  EXPECT_EQ(bind({2, 8}, {8, 1}, {2}, {1}, 7),
            "argument 'x' has shape [2, 8], but dimension 1 must be between 3 and 17, in steps of 2");
  EXPECT_EQ(bind({2, 7}, {7, 1}, {3}, {1}, 7),
            "argument 'mask' has shape [3], but dimension 0 must be 2, to match dimension 0 of 'x'");
  EXPECT_EQ(bind({2, 7}, {1, 2}, {2}, {1}, 7),
            "argument 'x' has strides [1, 2], but stride 0 must be 7, to match dimension 1 of 'x'");
  EXPECT_EQ(bind({2}, {1}, {2}, {1}, 7), "argument 'x' has shape [2], but it must have 2 dimensions");
  EXPECT_EQ(bind({2, 7}, {7, 1}, {2}, {1}, 3), "argument 'n' is 3, but it must be between 4 and 11");
  EXPECT_EQ(bind({4, 7}, {7, 1}, {4}, {1}, 7), "too tall");
}

}  // namespace
}  // namespace spotweld::runtime
