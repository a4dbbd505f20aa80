#include "plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace spotweld {
namespace {

using testing::HasSubstr;

// Packs a weight once, and then runs two kernels and an opaque call.
Plan example() {
  Plan plan;
  plan.buffers = {
      {Storage::Tensor, DType::F32, {2, 3}, {3, 1}, 0, "x\n\"y\""},
      {Storage::Tensor, DType::F32, {3}, {1}, 0, "w"},
      {Storage::Prepared, DType::F32, {16}},
      {Storage::Arena, DType::F32, {6}, {}, 64},
      {Storage::Tensor, DType::F32, {2, 3}, {3, 1}},
      {Storage::Tensor, DType::F32, {3}, {1}},
      {Storage::Object},
      {Storage::Seed, DType::I64},
  };
  plan.inputs = {0, 1};
  plan.outputs = {6};
  plan.kernels = {{.name = "copy", .code = {{0xc3}}, .tasks = 2, .cycles = 10}};
  plan.prepare = {{0, {1, 2}}};
  plan.steps = {step::Launch{0, {0, 2, 7, 3}},
                step::Allocate{4},
                step::Launch{0, {3, 4}, {{ErrorKind::Index, "out of range"}}},
                step::Alias{5, 4, 12},
                step::Opaque{9, "aten.fft", {5}, {6}},
                step::Release{4}};
  plan.arena_bytes = 88;
  plan.prepared_bytes = 64;
  return plan;
}

template <class Change>
std::string complaint(Change change) {
  Plan plan = example();
  change(plan);
  try {
    verify(plan);
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::Internal);
    return error.what();
  }
  return "none";
}

TEST(PlanText, ShowsEveryBufferAndStepOnALineOfItsOwn) {
  EXPECT_EQ(to_string(example()), R"(plan (b0, b1) -> (b6)
  b0: tensor f32[2, 3] strides [3, 1] "x\n\"y\""
  b1: tensor f32[3] strides [1] "w"
  b2: prepared f32[16] at 0
  b3: arena f32[6] at 64
  b4: tensor f32[2, 3] strides [3, 1]
  b5: tensor f32[3] strides [1]
  b6: object
  b7: seed
  k0: "copy" tasks 2, cycles 10, scratch 0, code 1
prepare 64 bytes, arena 0
  launch k0(b1, b2)
steps, arena 88
  launch k0(b0, b2, b7, b3)
  allocate b4
  launch k0(b3, b4) fault "out of range"
  alias b5 of b4 at 12
  opaque 9 "aten.fft"(b5) -> (b6)
  release b4
)");
}

TEST(VerifyPlan, AcceptsASoundPlan) {
  EXPECT_EQ(complaint([](Plan&) {}), "none");
}

TEST(VerifyPlan, RefusesWhatDoesNotExist) {
  EXPECT_THAT(complaint([](Plan& p) { p.outputs = {8}; }), HasSubstr("b8 does not exist"));
  EXPECT_THAT(complaint([](Plan& p) { p.prepare[0].kernel = 1; }), HasSubstr("k1 does not exist"));
  EXPECT_THAT(complaint([](Plan& p) { p.kernels[0].code.entry = 1; }), HasSubstr("outside its code"));
}

TEST(VerifyPlan, RefusesWhatIsNotAlive) {
  EXPECT_THAT(complaint([](Plan& p) { std::swap(p.steps[1], p.steps[2]); }), HasSubstr("step 1, b4 is not alive"));
  EXPECT_THAT(complaint([](Plan& p) { p.outputs = {4}; }), HasSubstr("outputs, b4 is not alive"));
  EXPECT_THAT(complaint([](Plan& p) { p.steps.emplace_back(step::Allocate{4}); }), HasSubstr("made twice"));
}

TEST(VerifyPlan, RefusesBuffersThatLeaveTheirArena) {
  EXPECT_THAT(complaint([](Plan& p) { p.arena_bytes = 87; }), HasSubstr("b3 leaves its arena"));
  EXPECT_THAT(complaint([](Plan& p) { p.buffers[2].offset = -4; }), HasSubstr("b2 leaves its arena"));
  EXPECT_THAT(complaint([](Plan& p) { p.prepare[0].buffers = {3, 2}; }), HasSubstr("prepare step 0, b3 leaves"));
}

TEST(VerifyPlan, KeepsTheHostsAndTheKernelsBuffersApart) {
  EXPECT_THAT(complaint([](Plan& p) { p.outputs = {3}; }), HasSubstr("b3 is not the host's"));
  EXPECT_THAT(complaint([](Plan& p) { p.steps.emplace_back(step::Launch{0, {6}}); }), HasSubstr("is an object"));
  EXPECT_THAT(complaint([](Plan& p) { p.prepare[0].buffers = {7}; }), HasSubstr("changes from call to call"));
  EXPECT_THAT(complaint([](Plan& p) { p.written = {4}; }), HasSubstr("no input tensor"));
}

TEST(VerifyPlan, KeepsJumpsAmongLaunches) {
  const auto with_jump = [](const step::Jump& jump) {
    return complaint([&](Plan& plan) { plan.steps.insert(plan.steps.begin(), jump); });
  };
  EXPECT_EQ(with_jump({-1, {0, 2}}), "none");
  EXPECT_THAT(with_jump({-1, {3}}), HasSubstr("past a step of the host's"));
  EXPECT_THAT(with_jump({-1, {99}}), HasSubstr("jumps nowhere"));
  EXPECT_THAT(with_jump({-1, {}}), HasSubstr("jumps nowhere"));
  EXPECT_THAT(with_jump({3, {1}}), HasSubstr("b3 is no selector"));
}

}  // namespace
}  // namespace spotweld
