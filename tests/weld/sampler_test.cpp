// The settings of generation, and the choice of a token. Python's tests compare both with transformers.
#include <gmock/gmock.h>

#include <cmath>

#include "support/error.h"
#include "weld/generation/sampler.h"

namespace spotweld::weld {
namespace {

Settings settings_of(std::string_view overrides) {
  return Description(R"({"version": 1, "settings": {"eos_token_id": 0, "top_k": 3}})").settings(overrides);
}

Token chosen(std::string_view overrides, std::vector<float> logits, const Tokens& sequence = {1}, double uniform = 0) {
  const Settings settings = settings_of(overrides);
  return Sampler(settings, lengths_for(settings, std::ssize(sequence))).choose(logits, sequence, 0, uniform);
}

auto fails_with(const char* words) { return testing::ThrowsMessage<Error>(testing::HasSubstr(words)); }

TEST(GenerationSettings, OverrideTheModelsAndNullIsNeutral) {
  EXPECT_EQ(settings_of("").top_k, 3);
  EXPECT_EQ(settings_of(R"({"top_k": 7})").top_k, 7);
  EXPECT_EQ(settings_of(R"({"top_k": null})").top_k, 0);
  EXPECT_THAT(settings_of(R"({"eos_token_id": null, "num_beams": 1})").eos_token_id, testing::IsEmpty());
}

TEST(GenerationSettings, NameWhatIsWrong) {
  for (const auto& [text, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {"3", "no JSON object"},
           {R"({"top_k": )", "no JSON object"},
           {R"({"top_k": 1.5})", "'top_k' is 1.5"},
           {R"({"max_new_tokens": 18446744073709551615})", "'max_new_tokens' is"},
           {R"({"bad_words_ids": [[]]})", "'bad_words_ids' is"},
           {R"({"bad_words_ids": 3})", "'bad_words_ids' is"},
           {R"({"forced_decoder_ids": [[2, 5]]})", "from position 1 on"},
           {R"({"lang_to_id": {"en": "x"}})", "'lang_to_id' is"},
           {R"({"typical_p": 0.5})", "typical_p=0.5"},
           {R"({"topk": null})", "no setting \"topk\""}}) {
    EXPECT_THAT([given = text] { settings_of(given); }, fails_with(words));
  }
  EXPECT_THAT([] { Description(R"({"version": 2})"); }, fails_with("Upgrade"));
}

TEST(Sampler, TakesTheFirstOfTheBestWhereverItIs) {
  for (const int place : {0, 15, 16, 35}) {
    std::vector<float> logits(37, -2);
    logits[place] = logits[36] = -1;
    EXPECT_EQ(chosen("", logits), place);
  }
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  for (const int place : {3, 20}) {
    std::vector<float> logits(21, 1);
    logits[place] = NAN;
    EXPECT_THAT([&] { chosen("", logits); }, fails_with("NaN"));
  }
  EXPECT_THAT([] { chosen("", {0, INFINITY}); }, fails_with("infinity"));
}

TEST(Sampler, NeverDrawsATokenThatIsRuledOut) {
  const double last = std::nextafter(1.0, 0.0);
  const char* settings = R"({"do_sample": true, "top_k": 9, "suppress_tokens": [0, 3, -1, 99]})";
  EXPECT_EQ(chosen(settings, {5, 1, 1, 5}, {1}, 0), 1);
  EXPECT_EQ(chosen(settings, {5, 1, 1, 5}, {1}, last), 2);
  EXPECT_EQ(chosen(R"({"do_sample": true, "temperature": 1e-300})", {1, 3, 2}, {1}, last), 1);
  EXPECT_EQ(chosen(R"({"do_sample": true, "top_p": 0})", {1, 3, 2}, {1}, last), 1);
}

TEST(Sampler, KeepsTiesForTheLastPlaceOfTopK) {
  EXPECT_EQ(chosen(R"({"do_sample": true, "top_k": 2})", {2, 1, 0, 1, 0}, {1}, 0.999), 3);
}

TEST(Sampler, PenalisesATokenOnceAndPassesOverThoseOutsideTheVocabulary) {
  EXPECT_EQ(chosen(R"({"repetition_penalty": 2})", {1.5, 4}, {1, 1, 1, 7, -3}), 1);
  EXPECT_EQ(chosen(R"({"repetition_penalty": 2})", {-1.5, -1}, {1}), 0);
  EXPECT_THAT([] { chosen(R"({"forced_bos_token_id": 2})", {0, 0}); }, fails_with("not in the vocabulary"));
}

}  // namespace
}  // namespace spotweld::weld
