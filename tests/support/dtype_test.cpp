#include "support/dtype.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace spotweld {
namespace {

TEST(DType, KeepsTheNumbersThatFilesStore) {
  int number = 0;
  for (const std::string_view name :
       {"bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64", "c64", "c128"}) {
    EXPECT_EQ(parse_dtype(name), static_cast<DType>(number++)) << name;
  }
}

TEST(DType, IsFoundByAnyOfItsNames) {
  for (const DTypeTraits& row : kDTypes) {
    EXPECT_EQ(parse_dtype(row.torch_name, &DTypeTraits::torch_name), row.dtype);
    if (row.safetensors_name.empty()) continue;
    EXPECT_EQ(parse_dtype(row.safetensors_name, &DTypeTraits::safetensors_name), row.dtype);
  }
  EXPECT_EQ(parse_dtype("float32"), std::nullopt);
  EXPECT_EQ(parse_dtype("", &DTypeTraits::numpy_letter), std::nullopt);
}

TEST(DType, PromotesAsTorchDoes) {
  using enum DType;
  constexpr std::array kOrder{Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64};
  for (size_t high = 0; high < kOrder.size(); ++high) {
    for (size_t low = 0; low <= high; ++low) {
      const DType a = kOrder[low];
      const DType b = kOrder[high];
      const DType expected = a == U8 && b == I8 ? I16 : a == F16 && b == BF16 ? F32 : b;
      EXPECT_EQ(promote(a, b), expected) << name_of(a) << " and " << name_of(b);
      EXPECT_EQ(promote(b, a), expected) << name_of(b) << " and " << name_of(a);
    }
  }
}

TEST(DType, KnowsItsLargestFiniteValue) {
  EXPECT_EQ(largest_finite(DType::F16), 65504);
  EXPECT_EQ(largest_finite(DType::BF16), 0x1.fep127);
  EXPECT_EQ(largest_finite(DType::F32), std::numeric_limits<float>::max());
  EXPECT_EQ(largest_finite(DType::F64), std::numeric_limits<double>::max());
}

TEST(Scalar, IntegersWrapToTheirType) {
  EXPECT_EQ(Scalar::of_int(DType::U8, -1).as_int(), 255);
  EXPECT_EQ(Scalar::of_int(DType::I8, 200).as_int(), -56);
  EXPECT_EQ(Scalar::of_int(DType::I16, -2).bits(), 0xfffeU);
  EXPECT_EQ(Scalar::lowest(DType::I32).as_int(), INT32_MIN);
  EXPECT_EQ(Scalar::highest(DType::U8).as_int(), 255);
}

TEST(Scalar, HalfTypesRoundToNearestEven) {
  EXPECT_EQ(Scalar::of_float(DType::F16, 2049).as_float(), 2048);
  EXPECT_EQ(Scalar::of_float(DType::F16, 65519).bits(), 0x7bffU);
  EXPECT_EQ(Scalar::of_float(DType::F16, 65520).bits(), 0x7c00U);
  EXPECT_EQ(Scalar::of_float(DType::F16, -0x1p-24).bits(), 0x8001U);
  EXPECT_EQ(Scalar::of_float(DType::F16, 1).bits(), 0x3c00U);
  EXPECT_EQ(Scalar::of_float(DType::BF16, 259).as_float(), 260);
  EXPECT_EQ(Scalar::of_float(DType::BF16, 1).bits(), 0x3f80U);
}

TEST(Scalar, ComparesBits) {
  EXPECT_NE(Scalar::of_float(DType::F32, 0.0), Scalar::of_float(DType::F32, -0.0));
  EXPECT_EQ(Scalar::of_float(DType::F32, NAN), Scalar::of_float(DType::F32, NAN));
  EXPECT_EQ(to_string(Scalar::of_float(DType::F32, -0.0)), "-0.0");
}

}  // namespace
}  // namespace spotweld
