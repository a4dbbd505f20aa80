#include "plan/serialize.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace spotweld {
namespace {

Plan example() {
  Plan plan;
  plan.buffers = {
      {Storage::Tensor, DType::BF16, {2, 3}, {1, 2}, 0, std::string("x\n\0y", 4)},
      {Storage::Tensor, DType::I8, {3}, {1}, 0, "w"},
      {Storage::Prepared, DType::F32, {16}},
      {Storage::Arena, DType::F64, {3}, {}, 64},
      {Storage::Tensor, DType::F32, {2, 3}, {3, 1}},
      {Storage::Tensor, DType::F32, {3}, {1}},
      {Storage::Object},
      {Storage::Seed, DType::I64},
      {Storage::Number, DType::Bool},
  };
  plan.inputs = {0, 1, 8};
  plan.outputs = {6, 0};
  plan.written = {0};
  plan.kernels = {
      {.name = "copy", .code = {{0x90, 0xc3}, 1}, .tasks = 2, .cycles = 10, .scratch_bytes = 128, .grain = 2}};
  plan.prepare = {{0, {1, 2}}};
  plan.steps = {step::Launch{0, {0, 2, 7, 3}},
                step::Allocate{4},
                step::Launch{0, {3, 4}, {{ErrorKind::Index, "out of range"}}},
                step::Alias{5, 4, 12},
                step::Opaque{int64_t{1} << 40, "aten.fft", {5}, {6}},
                step::Release{4}};
  plan.arena_bytes = 88;
  plan.prepare_arena_bytes = 8;
  plan.prepared_bytes = 64;
  return plan;
}

TEST(Serialize, LosesNothing) {
  const Plan plan = example();
  const Plan read = deserialize(serialize(plan));
  EXPECT_EQ(to_string(read), to_string(plan));
  EXPECT_EQ(read.kernels[0].code.bytes, plan.kernels[0].code.bytes);
  EXPECT_EQ(read.kernels[0].code.entry, 1);
  EXPECT_EQ(std::get<step::Launch>(read.steps[2]).faults[0].kind, ErrorKind::Index);
}

TEST(Serialize, RefusesAPlanThatFailsVerification) {
  Plan plan = example();
  plan.arena_bytes = 80;
  EXPECT_THAT([&] { deserialize(serialize(plan)); },
              testing::Throws<Error>(testing::Property(&Error::kind, ErrorKind::Value)));
}

}  // namespace
}  // namespace spotweld
