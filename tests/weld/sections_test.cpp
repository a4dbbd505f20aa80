#include "weld/sections.h"

#include <gtest/gtest.h>

namespace spotweld::weld {
namespace {

TEST(Sections, ALargeOnesChecksumIsThatOfItsPieces) {
  constexpr size_t kPiece = 2 << 20;
  std::vector<std::byte> data(kPiece + 5);
  data.back() = std::byte{1};
  const Bytes all(data);
  const std::vector<Digest> pieces = {digest_of(all.first(kPiece)), digest_of(all.last(5))};
  EXPECT_EQ(checksums_of(std::vector{all.first(0), all, all.first(kPiece)}),
            (std::vector{digest_of({}), digest_of(std::as_bytes(std::span(pieces))), pieces[0]}));
}

}  // namespace
}  // namespace spotweld::weld
