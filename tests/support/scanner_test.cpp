#include "support/scanner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace spotweld {
namespace {

TEST(Scanner, ASymbolMatchesThePrefixOfAWordAndAKeywordDoesNot) {
  Scanner in(" \tinput\r\n-> x");
  EXPECT_FALSE(in.accept_word("in"));
  EXPECT_TRUE(in.accept("in"));
  EXPECT_EQ(in.word(), "put");
  in.expect("->");
  EXPECT_EQ(in.rest(), "x");
}

TEST(Scanner, AnIntegerEndsWithItsDigits) {
  Scanner in("12-9223372036854775808L -x");
  EXPECT_EQ(in.integer<int>(), 12);
  EXPECT_THROW(Scanner(in).integer<int>(), Error);
  EXPECT_THROW(Scanner(in).number<int64_t>(), Error);
  EXPECT_EQ(in.integer<int64_t>(), INT64_MIN);
  in.expect("L");
  EXPECT_FALSE(in.at_integer());
  EXPECT_FALSE(Scanner("").at_integer());
}

TEST(Scanner, ReadsStringsInEitherQuote) {
  Scanner in(R"("a \"b\" \x41\\" ' "c\'' "open)");
  EXPECT_EQ(in.quoted(), R"(a "b" A\)");
  EXPECT_EQ(in.quoted('\''), R"( "c')");
  EXPECT_THROW(in.quoted(), Error);
}

TEST(Scanner, SaysWhatItExpectedAndWhatItFound) {
  EXPECT_THAT([] { Scanner("  ]\x01").expect(")"); },
              testing::ThrowsMessage<Error>(testing::StrEq("expected ')', but found ']?'")));
}

}  // namespace
}  // namespace spotweld
