#include "support/dtype.h"

#include <gtest/gtest.h>

#include <cmath>

namespace spotweld {
namespace {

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
