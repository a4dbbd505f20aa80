#include "driver/save.h"

#include <gmock/gmock.h>

#include <numeric>

#include "graph/text.h"
#include "support/temporary_folder.h"
#include "weld/session.h"

namespace spotweld {
namespace {

using testing::HasSubstr;

constexpr std::string_view kSum = R"(size s0 in [2, 8]
size s1 in [2, 8]
input %0: f32[s0, s1]{s1, 1}
input %1: f32[s0, s1]{1, s0}
%2: f32[s0, s1]{s1, 1} = call %0, %1 "aten.add.Tensor" (self=$0, other=$1, alpha=1)
return %2)";

weld::Tensor counting(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  const weld::Tensor dense = weld::allocate_tensor(DType::F32, shape, weld::row_major(shape));
  auto* numbers = reinterpret_cast<float*>(dense.data);
  std::iota(numbers, numbers + shape[0] * shape[1], 0.0F);
  return weld::copy_of(dense, strides);
}

TEST(Save, AFileServesEverySizeInItsRangesWithAnyStrides) {
  const TemporaryFolder folder;
  save({.entries = {{.name = "add", .arguments = {{"x"}, {"y"}}, .outputs = {{"sum"}}, .variants = {{}}}}},
       {parse_graph(kSum)}, std::array{std::string("avx2")}, {}, {}, folder / "sum.weld");
  weld::Session session(std::make_shared<weld::Module>(folder / "sum.weld"));
  const auto run = [&](const weld::Tensor& x, const weld::Tensor& y) {
    const weld::Tensor sum =
        session.run(session.module()->entry(), std::array{weld::to_dlpack(x), weld::to_dlpack(y)}).tensors[0];
    EXPECT_EQ(sum.shape, x.shape);
    const auto* numbers = reinterpret_cast<const float*>(sum.data);
    return std::vector(numbers, numbers + sum.shape[0] * sum.shape[1]);
  };
  const std::vector<float> doubled{0, 2, 4, 6, 8, 10};
  EXPECT_EQ(run(counting({2, 3}, {3, 1}), counting({2, 3}, {1, 2})), doubled);
  EXPECT_EQ(run(counting({3, 2}, {1, 7}), counting({3, 2}, {2, 1})), doubled);
  EXPECT_THAT([&] { run(counting({9, 2}, {2, 1}), counting({9, 2}, {2, 1})); },
              testing::ThrowsMessage<Error>(HasSubstr("'x' has shape [9, 2]")));
  EXPECT_THAT([&] { run(counting({3, 2}, {2, 1}), counting({4, 2}, {2, 1})); },
              testing::ThrowsMessage<Error>(HasSubstr("'y' has shape [4, 2]")));
}

}  // namespace
}  // namespace spotweld
