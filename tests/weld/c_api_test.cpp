// The C API, on files whose kernels are written by hand.
#include <gmock/gmock.h>

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "plan/serialize.h"
#include "spotweld/runtime.h"
#include "support/digest.h"
#include "support/temporary_folder.h"
#include "weld/accumulate.h"
#include "weld/file.h"
#include "weld/module.h"

namespace spotweld::weld {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Numbers = std::vector<int64_t>;

// total += x; y += total; return total, x[1], y. `total` is state.
Plan example() {
  const Buffer matrix{Storage::Tensor, DType::I64, {2, 3}, {3, 1}};
  Plan plan;
  plan.buffers = {matrix, matrix, matrix, {Storage::Tensor, DType::I64, {3}, {1}}};
  plan.inputs = {0, 1, 2};
  plan.outputs = {2, 3, 1};
  plan.written = {1, 2};
  plan.kernels = {{.name = "accumulate", .code = kAccumulate, .tasks = 6, .cycles = 1'000'000}};
  const Fault negative{ErrorKind::Index, "it is negative"};
  plan.steps = {step::Launch{0, {0, 2}, {negative}, {2}}, step::Launch{0, {2, 1}, {negative}, {1}},
                step::Alias{3, 0, 24}};
  return plan;
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    save(example(), {kTarget});
    ASSERT_EQ(spotweld_load(path_.c_str(), &program_), SPOTWELD_OK) << spotweld_last_error();
  }
  void TearDown() override {
    release();
    spotweld_free(program_);
  }

  void save(const Plan& plan, const std::vector<std::string>& targets, const Argument& x = {"x"}) const {
    const Numbers total{10, 20, 30, 40, 50, 60};
    const std::vector<std::byte> bytes = serialize(plan);
    Contents contents{.producer = "test",
                      .state = {{{"total"}, DType::I64, {2, 3}, {3, 1}, std::as_bytes(std::span(total))}},
                      .entries = {{"forward", {x, {"y"}}, {{"total"}, {"row"}, {"y"}}, "", {{{0}}}}}};
    for (const std::string& target : targets) contents.code.push_back(code_for(target, {bytes}));
    write_file(contents, path_);
  }

  static std::string refusal(const std::filesystem::path& path, SpotweldStatus expected) {
    SpotweldProgram* program = nullptr;
    EXPECT_EQ(spotweld_load(path.c_str(), &program), expected);
    EXPECT_EQ(program, nullptr);
    return spotweld_last_error();
  }

  std::string refusal_of(const std::string& bytes, SpotweldStatus expected) const {
    overwrite(folder_ / "other", bytes);
    return refusal(folder_ / "other", expected);
  }

  DLTensor matrix(Numbers& numbers) { return {numbers.data(), {kDLCPU, 0}, 2, {kDLInt, 64, 1}, shape_.data()}; }

  SpotweldStatus run(DLTensor x, DLTensor y) {
    release();
    return spotweld_run(program_, std::array{x, y}.data(), 2, outputs_.data(), 3);
  }

  void release() {
    for (DLManagedTensor*& output : outputs_) {
      if (output != nullptr) output->deleter(std::exchange(output, nullptr));
    }
  }

  std::span<int64_t> output(size_t position, size_t count) const {
    return {static_cast<int64_t*>(outputs_[position]->dl_tensor.data), count};
  }

  TemporaryFolder folder_;
  std::filesystem::path path_ = folder_ / "example.weld";
  SpotweldProgram* program_ = nullptr;
  std::array<DLManagedTensor*, 3> outputs_{};
  Numbers shape_{2, 3};
  Numbers x_{1, 2, 3, 4, 5, 6};
  Numbers y_ = Numbers(6);
};

TEST_F(CApi, GivesTheSignature) {
  EXPECT_EQ(spotweld_input_count(program_), 2U);
  EXPECT_EQ(spotweld_output_count(program_), 3U);
  const SpotweldValue& y = *spotweld_input(program_, 1);
  EXPECT_STREQ(y.name, "y");
  EXPECT_EQ(to_string(y.dtype), "int64");
  EXPECT_THAT(Numbers(y.shape, y.shape + y.ndim), ElementsAre(2, 3));
  EXPECT_TRUE(y.is_written && !y.is_number && !spotweld_input(program_, 0)->is_written);
  EXPECT_STREQ(spotweld_output(program_, 1)->name, "row");
  EXPECT_EQ(spotweld_input(program_, 2), nullptr);
}

TEST_F(CApi, KeepsStateOutOfTheFileAndOutOfItsResults) {
  const std::string before = contents_of(path_);
  ASSERT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_OK);
  EXPECT_EQ(output(1, 3).data(), &x_[3]);
  EXPECT_EQ(output(2, 6).data(), y_.data());
  output(0, 6)[0] = 1000;
  ASSERT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_OK);
  spotweld_free(std::exchange(program_, nullptr));
  EXPECT_THAT(output(0, 6), ElementsAre(12, 24, 36, 48, 60, 72));
  EXPECT_THAT(y_, ElementsAre(23, 46, 69, 92, 115, 138));
  EXPECT_EQ(contents_of(path_), before);
}

TEST_F(CApi, CopiesOtherStridesInAndOut) {
  Numbers backwards{-3, -1};
  Numbers transposed{1, 2};
  DLTensor x = matrix(x_);
  x.strides = backwards.data();
  x.byte_offset = 40;
  DLTensor y = matrix(y_);
  y.strides = transposed.data();
  ASSERT_EQ(run(x, y), SPOTWELD_OK);
  EXPECT_THAT(y_, ElementsAre(16, 43, 25, 52, 34, 61));
  EXPECT_EQ(outputs_[1]->dl_tensor.data, &x_[2]);
  EXPECT_EQ(outputs_[1]->dl_tensor.strides[0], -1);
}

TEST_F(CApi, AnInputThatAsStridedAddressesNeedsTheCapturedLayout) {
  save(example(), {kTarget}, {.name = "x", .is_addressed = true, .storage_offset = 1});
  spotweld_free(program_);
  ASSERT_EQ(spotweld_load(path_.c_str(), &program_), SPOTWELD_OK);
  x_.push_back(7);
  DLTensor x = matrix(x_);
  EXPECT_EQ(run(x, matrix(y_)), SPOTWELD_BAD_ARGUMENT);
  EXPECT_THAT(spotweld_last_error(),
              HasSubstr("'x' starts 0 bytes into its memory, but the program was captured for 8"));
  x.byte_offset = 8;
  ASSERT_EQ(run(x, matrix(y_)), SPOTWELD_OK);
  EXPECT_THAT(output(1, 3), ElementsAre(5, 6, 7));
  Numbers transposed{1, 2};
  x.strides = transposed.data();
  EXPECT_EQ(run(x, matrix(y_)), SPOTWELD_BAD_ARGUMENT);
  EXPECT_THAT(spotweld_last_error(), HasSubstr("'x' has strides [1, 2], but the program was captured for [3, 1]"));
}

TEST_F(CApi, DoesNotNeedTheFileAfterLoadingUnlessItWasMapped) {
  const auto is_mapped = [&] { return contents_of("/proc/self/maps").find(path_.string()) != std::string::npos; };
  EXPECT_FALSE(is_mapped());
  SpotweldProgram* mapped = nullptr;
  ASSERT_EQ(spotweld_load_mmap(path_.c_str(), &mapped), SPOTWELD_OK);
  EXPECT_TRUE(is_mapped());
  spotweld_free(mapped);
  overwrite(path_, "");
  ASSERT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_OK);
  EXPECT_THAT(y_, ElementsAre(11, 22, 33, 44, 55, 66));
}

TEST_F(CApi, AChildForkedDuringCallsFindsTheStateWholeAndFree) {
  ASSERT_EQ(spotweld_set_threads(program_, 1), SPOTWELD_OK);
  const auto sees_whole_state = [&] {
    Numbers y(6);
    std::array<DLManagedTensor*, 3> outputs{};
    if (spotweld_run(program_, std::array{matrix(x_), matrix(y)}.data(), 2, outputs.data(), 3) != SPOTWELD_OK)
      return false;
    for (DLManagedTensor* output : outputs) output->deleter(output);
    return y[5] == 6 * y[0];
  };
  const std::jthread caller([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_TRUE(sees_whole_state());
  });
  for (int child = 0; child < 20; ++child) {
    const pid_t id = fork();
    if (id == 0) {
      alarm(30);  // Ends a child that hangs.
      std::_Exit(sees_whole_state() ? 0 : 1);
    }
    int status = -1;
    waitpid(id, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

TEST_F(CApi, SaysHowMuchMemoryItLacks) {
  Plan plan = example();
  plan.arena_bytes = int64_t{1} << 60;
  save(plan, {kTarget});
  spotweld_free(program_);
  ASSERT_EQ(spotweld_load(path_.c_str(), &program_), SPOTWELD_OK);
  EXPECT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_OUT_OF_MEMORY);
  EXPECT_THAT(spotweld_last_error(), HasSubstr("bytes (1.0 EiB)"));
}

TEST_F(CApi, CallsFromManyThreadsEachSeeTheStateWhole) {
  ASSERT_EQ(spotweld_set_threads(program_, 3), SPOTWELD_OK);
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&] {
      for (int call = 0; call < 10; ++call) {
        Numbers y(6);
        std::array<DLManagedTensor*, 3> outputs{};
        ASSERT_EQ(spotweld_run(program_, std::array{matrix(x_), matrix(y)}.data(), 2, outputs.data(), 3), SPOTWELD_OK);
        EXPECT_EQ(y[5], 6 * y[0]);
        for (DLManagedTensor* output : outputs) output->deleter(output);
      }
    });
  }
  callers.clear();
  ASSERT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_OK);
  EXPECT_EQ(y_[0], 10 + 41);
}

TEST_F(CApi, NamesEachWrongArgument) {
  const auto complaint = [&](const std::function<void(DLTensor&)>& change) {
    DLTensor y = matrix(y_);
    change(y);
    EXPECT_EQ(run(matrix(x_), y), SPOTWELD_BAD_ARGUMENT);
    EXPECT_THAT(outputs_, testing::Each(nullptr));
    return std::string(spotweld_last_error());
  };
  Numbers other{2, 4};
  Numbers huge{INT64_MAX, INT64_MIN};
  Numbers repeating{0, 1};
  EXPECT_THAT(complaint([&](DLTensor& y) { y.shape = other.data(); }),
              HasSubstr("argument 'y' has shape [2, 4], but the program was captured for [2, 3]"));
  other[1] = -4;
  EXPECT_THAT(complaint([&](DLTensor& y) { y.shape = other.data(); }), HasSubstr("'y' has shape [2, -4]"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.ndim = 1; }), HasSubstr("has shape [2],"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.ndim = -1; }), HasSubstr("-1 dimensions"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.dtype = {kDLComplex, 64, 1}; }), HasSubstr("dtype complex64"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.dtype.lanes = 4; }), HasSubstr("4 lanes"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.device.device_type = kDLCUDA; }), HasSubstr("cuda"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.shape = nullptr; }), HasSubstr("shape is a null pointer"));
  EXPECT_THAT(complaint([](DLTensor& y) { y.data = nullptr; }), HasSubstr("data is a null pointer"));
  EXPECT_THAT(complaint([&](DLTensor& y) { y.strides = huge.data(); }), HasSubstr("no memory holds"));
  EXPECT_THAT(complaint([&](DLTensor& y) { y.strides = repeating.data(); }), HasSubstr("elements overlap"));
  EXPECT_THAT(complaint([&](DLTensor& y) { y.data = &x_[5]; }), HasSubstr("overlaps argument 'x'"));

  const std::array inputs{matrix(x_), matrix(y_)};
  EXPECT_EQ(spotweld_run(program_, inputs.data(), 1, outputs_.data(), 3), SPOTWELD_BAD_ARGUMENT);
  EXPECT_EQ(spotweld_run(program_, inputs.data(), 2, outputs_.data(), 2), SPOTWELD_BAD_ARGUMENT);
  EXPECT_EQ(spotweld_run(program_, nullptr, 2, outputs_.data(), 3), SPOTWELD_BAD_ARGUMENT);
  EXPECT_EQ(spotweld_run(program_, inputs.data(), 2, nullptr, 3), SPOTWELD_BAD_ARGUMENT);
  EXPECT_EQ(spotweld_run(nullptr, inputs.data(), 2, outputs_.data(), 3), SPOTWELD_BAD_ARGUMENT);
  EXPECT_EQ(spotweld_load(path_.c_str(), nullptr), SPOTWELD_BAD_ARGUMENT);
  EXPECT_EQ(spotweld_set_threads(program_, -1), SPOTWELD_BAD_ARGUMENT);
  ASSERT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_OK);
  EXPECT_EQ(y_[0], 11);
}

TEST_F(CApi, ReportsAKernelsFaultToItsOwnThread) {
  x_[4] = -1;
  EXPECT_EQ(run(matrix(x_), matrix(y_)), SPOTWELD_FAULT);
  EXPECT_STREQ(spotweld_last_error(), "it is negative");
  std::jthread([] { EXPECT_STREQ(spotweld_last_error(), ""); });
}

TEST_F(CApi, NamesWhatIsWrongWithAFile) {
  const std::string good = contents_of(path_);
  EXPECT_THAT(refusal(folder_ / "absent", SPOTWELD_CANNOT_READ), HasSubstr("absent': No such file"));
  EXPECT_THAT(refusal(folder_.path(), SPOTWELD_CANNOT_READ), HasSubstr("Is a directory"));
  EXPECT_THAT(refusal_of("", SPOTWELD_BAD_FILE), HasSubstr("empty"));
  EXPECT_THAT(refusal_of("PK\3\4", SPOTWELD_BAD_FILE), HasSubstr("not a .weld file"));
  for (const size_t size : {size_t{3}, size_t{47}, size_t{48}, good.size() - 1}) {
    EXPECT_THAT(refusal_of(good.substr(0, size), SPOTWELD_BAD_FILE), HasSubstr("truncated"));
  }
  EXPECT_THAT(refusal_of(good + '\0', SPOTWELD_BAD_FILE), HasSubstr("corrupt"));
  EXPECT_THAT(refusal_of(std::string(good).replace(8, 1, "\3"), SPOTWELD_UNSUPPORTED), HasSubstr("version 3"));

  save(example(), {"of_the_future"});
  EXPECT_THAT(refusal(path_, SPOTWELD_UNSUPPORTED), HasSubstr("feature \"of_the_future\", which this version"));
  Plan larger = example();
  larger.buffers[2].shape[0] = 3;
  save(larger, {kTarget});
  EXPECT_THAT(refusal(path_, SPOTWELD_BAD_FILE), HasSubstr("does not agree"));
}

TEST_F(CApi, NoticesAChangeToAnyByte) {
  std::string bytes = contents_of(path_);
  for (char& byte : bytes) {
    byte ^= 1;
    EXPECT_THROW(parse_file(bytes_of(bytes)), Error) << &byte - bytes.data();
    byte ^= 1;
  }
  EXPECT_EQ(parse_file(bytes_of(bytes)).producer, "test");
}

TEST_F(CApi, RefusesCodeForAnotherArchitecture) {
  const bool on_arm = is_for_this_architecture(Isa::Neon);
  save(example(), {on_arm ? "avx2" : "neon"});
  EXPECT_THAT(refusal(path_, SPOTWELD_UNSUPPORTED), HasSubstr(on_arm ? "lacks x86-64" : "lacks AArch64"));
  save(example(), {"avx2", "neon", "of_the_future"});
  EXPECT_EQ(Module(path_).target(), kTarget);
}

TEST_F(CApi, ChoosesTheBestCodeThatTheCpuRuns) {
  if (is_for_this_architecture(Isa::Neon)) GTEST_SKIP() << "AArch64 has one target";
  const std::string missing = missing_instructions(Isa::Avx512);
  unsetenv("SPOTWELD_TARGET");
  save(example(), {"avx512", "neon", "avx2"});
  EXPECT_EQ(Module(path_).target(), missing.empty() ? "avx512" : "avx2");
  setenv("SPOTWELD_TARGET", "avx2", 1);
  EXPECT_EQ(Module(path_).target(), "avx2");
  save(example(), {"avx512"});
  EXPECT_THAT(refusal(path_, SPOTWELD_UNSUPPORTED), HasSubstr(missing.empty() ? "SPOTWELD_TARGET" : missing));
}

}  // namespace
}  // namespace spotweld::weld
