#include <gtest/gtest.h>

#include <random>

#include "readers/readers.h"

namespace spotweld {
namespace {

constexpr int kMutants = 1500;

std::string mutated(std::string bytes, std::mt19937& random) {
  constexpr std::array<std::string_view, 6> kEdges{"\xff\xff\xff\xff",    "\xff\xff\xff\x7f", "-1",
                                                   "9223372036854775807", "[[[[((((",         {"\0\0\0\0", 4}};
  const size_t at = random() % bytes.size();
  const std::string_view edge = kEdges[random() % kEdges.size()];
  switch (random() % 6) {
    case 0: return bytes.substr(0, at);
    case 1: return bytes.replace(at, edge.size(), edge);
    case 2: return bytes.insert(at, edge);
    case 3: return bytes.replace(at, 4, bytes.substr(random() % bytes.size(), 4));
    default: bytes[at] = static_cast<char>(bytes[at] ^ (1 << random() % 8)); return bytes;
  }
}

TEST(Readers, RefuseMutantsOfGoodInputWithAnErrorOrTakeThem) {
  std::mt19937 random(1);
  for (const Reader& reader : readers()) {
    SCOPED_TRACE(reader.name);
    for (const std::string& example : reader.examples) ASSERT_TRUE(reader.accepts(example));
    int accepted = 0;
    for (int i = 0; i < kMutants; ++i) {
      ASSERT_NO_THROW(accepted += reader.accepts(mutated(reader.examples[i % reader.examples.size()], random))) << i;
    }
    EXPECT_GT(accepted, 0);
    EXPECT_LT(accepted, kMutants);
  }
}

}  // namespace
}  // namespace spotweld
