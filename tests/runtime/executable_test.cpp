#include "runtime/executable.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstring>

#include "runtime/recording_host.h"

namespace spotweld::runtime {
namespace {

using testing::ElementsAre;

// An image that jumps to a function of this program.
CompiledKernel jump_to(KernelFunction function) {
#if defined(__aarch64__)
  // brk 0; ldr x16, function; br x16.
  CodeImage image{{0, 0, 0x20, 0xd4, 0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6, 0, 0, 0, 0, 0, 0, 0, 0}, 4};
  constexpr size_t kAddress = 12;
#else
  // int3; mov rax, function; jmp rax.
  CodeImage image{{0xcc, 0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xe0}, 1};
  constexpr size_t kAddress = 3;
#endif
  std::memcpy(&image.bytes[kAddress], static_cast<const void*>(&function), sizeof function);
  return {.name = "jump", .code = image, .tasks = 4, .cycles = 100, .scratch_bytes = 8};
}

int64_t* numbers(void* buffer) { return static_cast<int64_t*>(buffer); }

// buffers[2] = buffers[0] + buffers[1], which faults if it is negative.
int32_t add(void* const* buffers, int64_t begin, int64_t end, void* scratch, const void* const* /*routines*/,
            int64_t /*resumes*/) {
  EXPECT_EQ(reinterpret_cast<uintptr_t>(scratch) % kBufferAlignment, 0U);
  for (int64_t i = begin; i < end; ++i) {
    numbers(buffers[2])[i] = *numbers(scratch) = numbers(buffers[0])[i] + numbers(buffers[1])[i];
    if (*numbers(scratch) < 0) return 1;
  }
  return 0;
}

int32_t fill(void* const* buffers, int64_t begin, int64_t end, void* /*scratch*/, const void* const* /*routines*/,
             int64_t /*resumes*/) {
  std::fill(numbers(buffers[1]) + begin, numbers(buffers[1]) + end, *numbers(buffers[0]));
  return 0;
}

Buffer four(Storage storage, int64_t offset = 0) { return {storage, DType::I64, {4}, {1}, offset}; }

// b4 = 2 * (b0 + 2 * b1), where the doubling of b1 is prepared.
Plan arithmetic() {
  const std::vector<Fault> faults = {{ErrorKind::Index, "negative"}};
  return {.buffers = {four(Storage::Tensor), four(Storage::Tensor), four(Storage::Prepared), four(Storage::Arena, 64),
                      four(Storage::Tensor)},
          .inputs = {0, 1},
          .outputs = {4},
          .kernels = {jump_to(fill), jump_to(add)},
          .prepare = {{1, {1, 1, 2}, faults}},
          .steps = {step::Launch{1, {0, 2, 3}, faults}, step::Allocate{4}, step::Launch{1, {3, 3, 4}, faults}},
          .arena_bytes = 96,
          .prepared_bytes = 32};
}

struct Call {
  std::array<int64_t, 4> x = {1, 2, 3, 4};
  std::array<int64_t, 4> weight = {10, 20, 30, 40};
  std::vector<void*> addresses = {x.data(), weight.data(), nullptr, nullptr, nullptr};
  Sizes sizes;
  RecordingHost host;
};

TEST(Executable, ReadsWeightsOnlyWhenItPrepares) {
  for (const GuardPages guard : {GuardPages::None, GuardPages::After, GuardPages::Before}) {
    const Executable executable(arithmetic(), guard);
    EXPECT_THAT(executable.prepare_inputs(), ElementsAre(1));
    Call call;
    const Prepared prepared = executable.prepare(call.addresses, call.host);
    call.weight = {};
    executable.run(call.addresses, call.sizes, prepared, call.host);
    EXPECT_THAT(call.host.tensors[4], ElementsAre(42, 84, 126, 168));
  }
}

TEST(Executable, RaisesAFaultAndThenRunsAgain) {
  const Executable executable(arithmetic());
  Call call;
  const Prepared prepared = executable.prepare(call.addresses, call.host);
  call.x[2] = -100;
  EXPECT_THAT([&] { executable.run(call.addresses, call.sizes, prepared, call.host); },
              testing::Throws<Error>(testing::Property(&Error::kind, ErrorKind::Index)));
  EXPECT_EQ(call.host.events.back(), "leave");
  call.x[2] = 0;
  executable.run(call.addresses, call.sizes, prepared, call.host);
  EXPECT_EQ(call.host.tensors[4][2], 120);
}

TEST(Executable, RefusesToRunUnprepared) {
  Call call;
  EXPECT_THROW(Executable(arithmetic()).run(call.addresses, call.sizes, {}, call.host), Error);
}

TEST(Executable, HasARecipeThatDependsOnlyOnWhatIsPrepared) {
  const std::string recipe = Executable(arithmetic()).prepare_recipe();
  Plan plan = arithmetic();
  plan.steps.pop_back();
  EXPECT_EQ(Executable(plan).prepare_recipe(), recipe);
  plan.prepare[0].buffers = {0, 1, 2};
  EXPECT_NE(Executable(plan).prepare_recipe(), recipe);
  plan = arithmetic();
  plan.prepare[0].kernel = 0;
  EXPECT_NE(Executable(plan).prepare_recipe(), recipe);
}

TEST(Executable, GathersTheLaunchesBetweenOpaqueCalls) {
  const Buffer tensor = four(Storage::Tensor);
  const Executable executable(
      {.buffers = {{Storage::Seed, DType::I64}, tensor, tensor, tensor, tensor},
       .outputs = {4},
       .kernels = {jump_to(fill), jump_to(add)},
       .steps = {step::Allocate{1}, step::Launch{0, {0, 1}}, step::Allocate{2}, step::Launch{1, {1, 1, 2}},
                 step::Release{1}, step::Launch{1, {2, 2, 2}}, step::Opaque{0, "copy", {2}, {3}}, step::Release{2},
                 step::Allocate{4}, step::Launch{1, {3, 3, 4}}}});
  Call call;
  executable.run(call.addresses, call.sizes, {}, call.host);
  EXPECT_THAT(call.host.events, ElementsAre("seed", "allocate 1", "allocate 2", "enter", "leave", "release 1", "copy",
                                            "release 2", "allocate 4", "enter", "leave"));
  EXPECT_THAT(call.host.tensors[4], testing::Each(77 * 8));
}

// b4 = the first s1 elements of 2 * (b0 + b0), where s0 is the length of b0 and s1 the value of b1.
TEST(Executable, WorksOutSizesFromArgumentsAndFromData) {
  const Expr length(Var{VarKind::Size, 0, {1, 4}});
  const Expr kept(Var{VarKind::Size, 1, {0, 4}});
  Plan plan{.buffers = {{Storage::Tensor, DType::I64, {length}, {1}},
                        {Storage::Tensor, DType::I64},
                        {Storage::Arena, DType::I64, {length}, {}, length * 64},
                        {Storage::Sizes, DType::I64},
                        {Storage::Tensor, DType::I64, {kept}, {1}}},
            .inputs = {0, 1},
            .outputs = {4},
            .kernels = {jump_to(add), jump_to(add)},
            .steps = {step::Launch{0, {0, 0, 2}}, step::ReadSize{1, 1, {ErrorKind::Index, "bad count"}},
                      step::Require{length - kept, {ErrorKind::Value, "too many"}}, step::Allocate{4},
                      step::Launch{1, {2, 2, 4, 3}}},
            .arena_bytes = length * 72,
            .sizes = {length.var(), kept.var()}};
  plan.kernels[0].tasks = length;
  plan.kernels[1].tasks = kept;
  plan.kernels[1].scratch_bytes = kept * 4096;
  for (const GuardPages guard : {GuardPages::None, GuardPages::After}) {
    const Executable executable(plan, guard);
    const auto run = [&](int64_t count) {
      Call call;
      call.weight[0] = count;
      call.sizes.values = {3, 0};
      executable.run(call.addresses, call.sizes, {}, call.host);
      EXPECT_EQ(static_cast<int64_t*>(call.addresses[3])[1], count);
      return call.host.tensors[4];
    };
    EXPECT_THAT(run(2), ElementsAre(4, 8, 0, 0));
    EXPECT_THAT(run(0), ElementsAre(0, 0, 0, 0));
    EXPECT_THAT([&] { run(4); }, testing::ThrowsMessage<Error>(testing::StrEq("too many")));
    EXPECT_THAT([&] { run(-1); },
                testing::ThrowsMessage<Error>(testing::StrEq("bad count: -1 is not between 0 and 4")));
  }
}

}  // namespace
}  // namespace spotweld::runtime
