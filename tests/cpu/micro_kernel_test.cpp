#include "cpu/micro_kernel.h"

#include <gmock/gmock.h>

#include <random>

#include "cpu/executable.h"

namespace spotweld::cpu {
namespace {

constexpr int kRows = 2;
constexpr int kGroup = 64;

using Codes = std::vector<int8_t>;  // [row, k]

// The limit on four codes that share a 16-bit sum, taken to its end.
Codes limited_codes(std::mt19937& random, int sign) {
  Codes codes(size_t{kRows} * kGroup);
  for (int first = 0; first < kRows * kGroup; first += first % kGroup == kGroup / 2 - 2 ? kGroup / 2 + 2 : 2) {
    int left = 128;
    for (const int offset : {0, 1, kGroup / 2, kGroup / 2 + 1}) {
      const int size =
          offset == kGroup / 2 + 1 ? std::min(left, 127) : static_cast<int>(random() % std::min(left + 1, 128));
      codes[first + offset] = static_cast<int8_t>((sign != 0 ? sign : (random() % 2 == 0 ? 1 : -1)) * size);
      left -= size;
    }
  }
  return codes;
}

class Multiplication {
 public:
  Multiplication(const loops::ins::ByteProduct& product, const Target& target)
      : bits_(product.bits), lanes_(target.vector_bytes() / 4), run_(target, [&](Function& f) {
          const int steps_stored = kGroup * bits_ / 32;
          const GroupOperands group{
              kRows,
              1,
              kGroup / 4,
              [&](int row, int step) { return f.load(f.buffer(0, DType::I8, true) + (row * kGroup + 4 * step), 4); },
              [&](int, int step) {
                return f.load(f.buffer(1, DType::U8, true) + int64_t{step % steps_stored} * 4 * lanes_, 4 * lanes_);
              },
              [&](int row) { return f.load(f.buffer(2, DType::I32, true) + row, 1); }};
          for (int64_t row = 0; const Vec& sum : multiply_group(product, group, target)) {
            f.store(f.buffer(3, DType::I32, false) + row++ * lanes_, sum);
          }
        }) {}

  void expect_exact(Codes codes, const std::function<uint8_t()>& byte) const {
    std::vector<uint8_t> weights(static_cast<size_t>(kGroup * bits_ / 8) * lanes_);
    std::ranges::generate(weights, byte);
    std::vector<int32_t> sums(kRows);
    std::vector<int32_t> want(static_cast<size_t>(kRows) * lanes_);
    for (int place = 0; place < kRows * kGroup; ++place) {
      const int k = place % kGroup;
      sums[place / kGroup] += codes[place];
      for (int column = 0; column < lanes_; ++column) {
        const int stored = weights[(k % (kGroup * bits_ / 8) / 4 * lanes_ + column) * 4 + k % 4];
        const int weight = bits_ == 8 ? stored - 128 : (k < kGroup / 2 ? stored & 15 : stored >> 4) - 8;
        want[place / kGroup * lanes_ + column] += codes[place] * weight;
      }
    }
    std::vector<int32_t> got(want.size());
    run_({codes.data(), weights.data(), sums.data(), got.data()});
    EXPECT_EQ(got, want);
  }

 private:
  int bits_;
  int lanes_;
  Executable run_;
};

TEST(MicroKernel, NoSumSaturates) {
  std::mt19937 random(0);
  std::vector<Target> plain_targets = runnable_targets();
  plain_targets.push_back(host_target("emulated-avx512"));
  for (const Target& plain : plain_targets) {
    std::vector<Target> targets = {plain, plain, plain};
    targets[0].dot_product = false;
    targets[1].dot_product = targets[1].emulated = true;
    for (const Target& target : targets) {
      for (const loops::ins::ByteProduct product : {loops::ins::ByteProduct{8, true}, {4, true}, {8, false}}) {
        SCOPED_TRACE(fmt::format("{} on {}", name_of(choose_micro_kernel(product, target)), to_string(target)));
        const Multiplication multiplication(product, target);
        std::vector<Codes> cases = {limited_codes(random, 1), limited_codes(random, -1), limited_codes(random, 0)};
        if (!product.limited) cases.insert(cases.end(), {Codes(cases[0].size(), -128), Codes(cases[0].size(), 127)});
        for (const Codes& codes : cases) {
          multiplication.expect_exact(codes, [] { return 255; });
          multiplication.expect_exact(codes, [] { return 0; });
          multiplication.expect_exact(codes, [&] { return static_cast<uint8_t>(random()); });
        }
      }
    }
  }
}

}  // namespace
}  // namespace spotweld::cpu
