// Entries, variants and sessions, through the C API.
#include <gmock/gmock.h>

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <thread>

#include "plan/serialize.h"
#include "spotweld/runtime.h"
#include "support/digest.h"
#include "support/temporary_folder.h"
#include "weld/accumulate.h"
#include "weld/file.h"
#include "weld/session.h"

namespace spotweld::weld {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Integers = std::vector<int64_t>;

constexpr int64_t kCacheLength = 1 << 18;

Buffer vector_of(const Expr& length) { return {Storage::Tensor, DType::I64, {length}, {1}}; }

step::Launch accumulation(int kernel, int from, int to) {
  return {kernel, {from, to}, {{ErrorKind::Index, "it is negative"}}, {to}};
}

// count += step; cache[:n] += x; return count. The arguments are x and step.
Plan adding(Range lengths) {
  const Expr n(Var{VarKind::Size, 0, lengths, lengths.lo});
  Plan plan;
  plan.buffers = {vector_of(n), {Storage::Number, DType::I64}, vector_of(1), vector_of(kCacheLength)};
  plan.inputs = {0, 1, 2, 3};
  plan.outputs = {2};
  plan.written = {2, 3};
  if (!n.is_constant()) plan.sizes = {n.var()};
  plan.kernels = {{.name = "count", .code = kAccumulate},
                  {.name = "add", .code = kAccumulate, .tasks = n, .cycles = 1'000'000}};
  plan.steps = {accumulation(0, 1, 2), accumulation(1, 0, 3)};
  return plan;
}

// y += bias; y += cache[:3].
Plan reading() {
  Plan plan;
  plan.buffers = {vector_of(3), vector_of(3), vector_of(kCacheLength)};
  plan.inputs = {0, 1, 2};
  plan.written = {0};
  plan.kernels = {{.name = "add", .code = kAccumulate, .tasks = 3}};
  plan.steps = {accumulation(0, 1, 0), accumulation(0, 2, 0)};
  return plan;
}

struct Deleter {
  void operator()(SpotweldSession* session) const { spotweld_session_free(session); }
  void operator()(DLManagedTensor* tensor) const { tensor->deleter(tensor); }
};
using OwnedSession = std::unique_ptr<SpotweldSession, Deleter>;
using OwnedTensor = std::unique_ptr<DLManagedTensor, Deleter>;

// Integers that pass for a tensor, which lasts as long as they do.
struct Given {
  Integers numbers;
  int64_t length = std::ssize(numbers);
  DLTensor vector() { return {numbers.data(), {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &length}; }
  DLTensor number() { return {numbers.data(), {kDLCPU, 0}, 0, {kDLInt, 64, 1}}; }
};

class Sessions : public testing::Test {
 protected:
  void SetUp() override {
    write_file(contents_, path_);
    ASSERT_EQ(spotweld_load_mmap(path_.c_str(), &program_), SPOTWELD_OK) << spotweld_last_error();
  }
  void TearDown() override { spotweld_free(program_); }

  OwnedSession create() const {
    SpotweldSession* session = nullptr;
    EXPECT_EQ(spotweld_session_create(program_, &session), SPOTWELD_OK);
    return OwnedSession(session);
  }

  static OwnedSession copy(const OwnedSession& original) {
    SpotweldSession* session = nullptr;
    EXPECT_EQ(spotweld_session_copy(original.get(), &session), SPOTWELD_OK);
    return OwnedSession(session);
  }

  static SpotweldStatus add(const OwnedSession& session, Given x, std::optional<Given> step = std::nullopt) {
    const std::array inputs{x.vector(), step ? step->number() : DLTensor{}};
    DLManagedTensor* count = nullptr;
    const SpotweldStatus status = spotweld_session_run(session.get(), "add", inputs.data(), step ? 2 : 1, &count, 1);
    const OwnedTensor released(count);
    return status;
  }

  static Integers read(const OwnedSession& session) {
    Given y{{0, 0, 0}};
    const DLTensor input = y.vector();
    EXPECT_EQ(spotweld_session_run(session.get(), "read", &input, 1, nullptr, 0), SPOTWELD_OK) << spotweld_last_error();
    return y.numbers;
  }

  static int64_t count(const OwnedSession& session) {
    DLManagedTensor* value = nullptr;
    EXPECT_EQ(spotweld_session_get_state(session.get(), "calls", &value), SPOTWELD_OK) << spotweld_last_error();
    return value != nullptr ? *static_cast<int64_t*>(OwnedTensor(value)->dl_tensor.data) : -1;
  }

  std::string refusal(SpotweldStatus expected) const {
    SpotweldProgram* program = nullptr;
    EXPECT_EQ(spotweld_load_mmap((folder_ / "other").c_str(), &program), expected);
    spotweld_free(program);
    return spotweld_last_error();
  }

  const Integers bias_{100, 200, 300};
  const Integers first_count_{7};
  const std::vector<std::vector<std::byte>> plans_{serialize(adding({4, 8})), serialize(adding({1, 2})),
                                                   serialize(reading())};
  Contents contents_{
      .weights = {{{"bias"}, DType::I64, {3}, {1}, std::as_bytes(std::span(bias_))}},
      .state = {{{"count", "calls"}, DType::I64, {1}, {1}, std::as_bytes(std::span(first_count_))},
                {{"cache"}, DType::I64, {kCacheLength}, {1}}},
      .entries = {{"add", {{"x"}, {.name = "step", .default_bits = 1}}, {{"count"}}, "", {{{1, 2}}, {{1, 2}}}},
                  {"read", {{"y"}}, {}, "", {{{0, 2}}}}},
      .code = {code_for(kTarget, {plans_.begin(), plans_.end()})},
      .attachments = {{"tokenizer", bytes_of("a list of words")}}};
  TemporaryFolder folder_;
  std::filesystem::path path_ = folder_ / "example.weld";
  SpotweldProgram* program_ = nullptr;
};

TEST_F(Sessions, TheProgramListsItsEntriesStateAndAttachments) {
  EXPECT_EQ(spotweld_entry_count(program_), 2U);
  const SpotweldEntry& entry = *spotweld_find_entry(program_, "add");
  EXPECT_EQ(&entry, spotweld_entry(program_, 0));
  ASSERT_EQ(entry.input_count, 2U);
  EXPECT_EQ(entry.inputs[0]->shape[0], -1);
  EXPECT_EQ(entry.inputs[0]->default_value, nullptr);
  EXPECT_EQ(*static_cast<const int64_t*>(entry.inputs[1]->default_value), 1);
  EXPECT_EQ(entry.outputs[0]->shape[0], 1);
  EXPECT_EQ(spotweld_find_entry(program_, "absent"), nullptr);
  EXPECT_EQ(spotweld_input_count(program_), 0U);
  ASSERT_EQ(spotweld_state_count(program_), 3U);
  EXPECT_STREQ(spotweld_state(program_, 2)->name, "cache");
  EXPECT_EQ(spotweld_state(program_, 2)->shape[0], kCacheLength);
  const SpotweldAttachment& words = *spotweld_find_attachment(program_, "tokenizer");
  EXPECT_EQ(std::string_view(static_cast<const char*>(words.data), words.size), "a list of words");
  EXPECT_EQ(spotweld_attachment(program_, spotweld_attachment_count(program_)), nullptr);
}

TEST_F(Sessions, EntriesShareOneSessionsStateAndNoOthers) {
  const OwnedSession first = create();
  const OwnedSession second = create();
  spotweld_free(std::exchange(program_, nullptr));
  ASSERT_EQ(add(first, {{1, 2}}), SPOTWELD_OK);
  const OwnedSession copied = copy(first);
  ASSERT_EQ(add(first, {{10, 20, 30, 40}}, Given{{5}}), SPOTWELD_OK);
  EXPECT_THAT(read(first), ElementsAre(111, 222, 330));
  EXPECT_THAT(read(copied), ElementsAre(101, 202, 300));
  EXPECT_THAT(read(second), ElementsAre(100, 200, 300));
  EXPECT_THAT((Integers{count(first), count(copied), count(second)}), ElementsAre(13, 8, 7));
  ASSERT_EQ(spotweld_session_reset(first.get()), SPOTWELD_OK);
  EXPECT_THAT(read(first), ElementsAre(100, 200, 300));
  EXPECT_EQ(count(first), 7);
}

TEST_F(Sessions, InputsMayBeNamedInAnyOrder) {
  const OwnedSession session = create();
  Given x{{1}};
  Given step{{3}};
  const auto run = [&](std::vector<const char*> names, std::vector<DLTensor> inputs) {
    DLManagedTensor* output = nullptr;
    spotweld_session_run_named(session.get(), "add", names.data(), inputs.data(), inputs.size(), &output, 1);
    return output != nullptr ? std::to_string(*static_cast<int64_t*>(OwnedTensor(output)->dl_tensor.data))
                             : spotweld_last_error();
  };
  EXPECT_EQ(run({"step", "x"}, {step.number(), x.vector()}), "10");
  EXPECT_THAT(run({"step"}, {step.number()}), HasSubstr("'x' is missing"));
  EXPECT_THAT(run({"x", "x"}, {x.vector(), x.vector()}), HasSubstr("'x' is given twice"));
  EXPECT_THAT(run({"z"}, {x.vector()}), HasSubstr("no argument 'z'. The arguments are: x, step"));
  EXPECT_THAT(run({nullptr}, {x.vector()}), HasSubstr("null pointer"));
  EXPECT_EQ(run({"x"}, {x.vector()}), "11");
}

TEST_F(Sessions, EachMistakeIsNamedAndChangesNothing) {
  const OwnedSession session = create();
  ASSERT_EQ(add(session, {{1, 2}}), SPOTWELD_OK);
  const auto refused = [](SpotweldStatus status) {
    return status == SPOTWELD_BAD_ARGUMENT ? std::string(spotweld_last_error()) : "";
  };
  EXPECT_THAT(refused(add(session, {Integers(9)})),
              HasSubstr("'x' has shape [9], but dimension 0 must be between 1 and 8"));
  EXPECT_THAT(
      refused(add(session, {Integers(3)})),
      testing::AllOf(HasSubstr("no variant of 'add'"), HasSubstr("between 4 and 8"), HasSubstr("between 1 and 2")));
  EXPECT_THAT(refused(spotweld_session_run(session.get(), "ad", nullptr, 0, nullptr, 0)),
              HasSubstr("no entry 'ad'. The entries are: add, read"));
  EXPECT_THAT(refused(spotweld_run(program_, nullptr, 0, nullptr, 0)), HasSubstr("several entries"));
  Given pair{{5, 6}};
  DLTensor value = pair.vector();
  EXPECT_THAT(refused(spotweld_session_set_state(session.get(), "count", &value)),
              HasSubstr("'count' has shape [2], but must have [1]"));
  EXPECT_THAT(refused(spotweld_session_set_state(session.get(), "bias", &value)),
              HasSubstr("no state 'bias'. The state is: count, cache"));
  pair.length = 1;
  value.dtype.code = kDLFloat;
  EXPECT_THAT(refused(spotweld_session_set_state(session.get(), "count", &value)),
              HasSubstr("dtype float64, but must have int64"));
  EXPECT_EQ(count(session), 8);
  EXPECT_THAT(read(session), ElementsAre(101, 202, 300));
  value = pair.vector();
  ASSERT_EQ(spotweld_session_set_state(session.get(), "count", &value), SPOTWELD_OK);
  EXPECT_EQ(count(session), 5);
}

TEST_F(Sessions, AFailedCallIsUndoneOrElseItsStateIsRefused) {
  const OwnedSession session = create();
  EXPECT_EQ(add(session, {{1, -1}}), SPOTWELD_FAULT);  // The cache was as saved, so it can go back to that.
  ASSERT_EQ(add(session, {{1, 2}}), SPOTWELD_OK);
  EXPECT_EQ(add(session, {{1, 2}}, Given{{-1}}), SPOTWELD_FAULT);  // This one ends before it reaches the cache.
  EXPECT_THAT(read(session), ElementsAre(101, 202, 300));

  EXPECT_EQ(add(session, {{1, -1}}), SPOTWELD_FAULT);
  EXPECT_EQ(count(session), 8);
  EXPECT_EQ(add(session, {{1, 2}}), SPOTWELD_BAD_ARGUMENT);
  EXPECT_THAT(spotweld_last_error(), HasSubstr("'cache' was partly written by a call that failed"));
  SpotweldSession* copied = nullptr;
  EXPECT_EQ(spotweld_session_copy(session.get(), &copied), SPOTWELD_BAD_ARGUMENT);
  Given ones{Integers(kCacheLength, 1)};
  const DLTensor value = ones.vector();
  ASSERT_EQ(spotweld_session_set_state(session.get(), "cache", &value), SPOTWELD_OK);
  EXPECT_THAT(read(session), ElementsAre(101, 201, 301));
}

TEST_F(Sessions, ZerosTakeNoRoomInTheFileAndNoMemoryUntilTheyAreWritten) {
  EXPECT_LT(std::filesystem::file_size(path_), 16384U);
  Session session(std::make_shared<Module>(path_));
  Given x{{1, 2}};
  const LoadedEntry& entry = session.module()->entry("add");
  session.run(entry, entry.complete(std::array{x.vector()}));
  const Tensor cache = Session(session).get(1);  // Copies keep the pages of zeros untouched too.
  std::vector<unsigned char> is_resident(kCacheLength * 8 / sysconf(_SC_PAGESIZE));
  ASSERT_EQ(mincore(cache.data, kCacheLength * 8, is_resident.data()), 0);
  EXPECT_EQ(std::ranges::count_if(is_resident, [](unsigned char flags) { return (flags & 1) != 0; }), 1);
}

TEST_F(Sessions, RunAtTheSameTimeFromTheFirstCallOn) {
  constexpr int kThreads = 4;
  constexpr int64_t kCalls = 20;
  ASSERT_EQ(spotweld_set_threads(program_, 2), SPOTWELD_OK);
  const OwnedSession shared = create();
  std::barrier start(kThreads);
  std::vector<std::jthread> threads;
  for (int64_t thread = 1; thread <= kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      const OwnedSession own = create();
      start.arrive_and_wait();
      for (int64_t call = 1; call <= kCalls; ++call) {
        EXPECT_EQ(add(own, {Integers(call % 2 == 0 ? 2 : 8, thread)}), SPOTWELD_OK);
        EXPECT_EQ(read(own)[0], 100 + call * thread);
        EXPECT_EQ(add(shared, {Integers(8, 1)}), SPOTWELD_OK);
        const OwnedSession snapshot = copy(shared);
        EXPECT_EQ(read(snapshot)[2] - 300, count(snapshot) - 7);
      }
      EXPECT_EQ(spotweld_session_reset(own.get()), SPOTWELD_OK);
    });
  }
  threads.clear();
  EXPECT_EQ(count(shared), 7 + kThreads * kCalls);
}

TEST_F(Sessions, DamageIsTracedToItsSection) {
  const auto damaged = [&](std::string_view part) {
    std::string bytes = contents_of(path_);
    bytes.at(bytes.rfind(part)) ^= 1;
    overwrite(folder_ / "other", bytes);
    return refusal(SPOTWELD_BAD_FILE);
  };
  EXPECT_THAT(damaged(text_of(contents_.weights[0].bytes)), HasSubstr("the checksum of the tensor 'bias'"));
  EXPECT_THAT(damaged("a list of words"), HasSubstr("the attachment 'tokenizer'"));
  EXPECT_THAT(damaged("it is negative"), HasSubstr("the code for"));
}

TEST_F(Sessions, WhatALaterVersionAddsIsNamedOrPassedOver) {
  Code later = contents_.code[0];
  later.features.emplace_back("QUANTUM");
  contents_.code.insert(contents_.code.begin(), later);
  write_file(contents_, folder_ / "other");
  EXPECT_EQ(CheckedFile(folder_ / "other").choose_code().features, contents_.code[1].features);
  contents_.code.pop_back();
  write_file(contents_, folder_ / "other");
  EXPECT_THAT(refusal(SPOTWELD_UNSUPPORTED), HasSubstr("feature \"QUANTUM\", which this version"));

  std::string bytes = contents_of(path_);
  bytes.replace(bytes.find("int64"), 5, "fp4e2");
  reseal(std::as_writable_bytes(std::span(bytes)));
  overwrite(folder_ / "other", bytes);
  EXPECT_THAT(refusal(SPOTWELD_UNSUPPORTED), HasSubstr("the dtype 'fp4e2', which this version"));
}

TEST_F(Sessions, NoPlanMayWriteAWeight) {
  contents_.weights.push_back(contents_.state[0]);
  contents_.entries[0].variants = {{{1, 3}}, {{2, 3}}};
  contents_.entries[1].variants = {{{0, 3}}};
  write_file(contents_, folder_ / "other");
  EXPECT_THAT(refusal(SPOTWELD_BAD_FILE), HasSubstr("entry 'add' does not agree"));
}

}  // namespace
}  // namespace spotweld::weld
