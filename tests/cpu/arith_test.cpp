// The exact operations against their definitions on scalars, for every dtype, number of lanes and target.
#include "cpu/arith.h"

#include <bit>

#include "cpu/lanes.h"
#include "cpu/math/philox.h"

namespace spotweld::cpu {
namespace {

constexpr int kValues = 64;
constexpr int kPairs = kValues * kValues;

std::vector<Scalar> edge_values(DType dtype) {
  std::vector<Scalar> values = {Scalar::lowest(dtype), Scalar::highest(dtype)};
  if (is_float(dtype)) {
    for (const double x : {0.0, 0.5, 1.0, 2.5, 0.1, 300.7, 65520.0, 0x1p31, 0x1p32 + 77, 0x1p63, 0x1.ffp127, 0x1.01p0,
                           0x1.03p0, 0x1.002p0, 0x1.8p-24, 0x1p-149, 0x1.4p-130, 0x1p-1074, std::nan("")}) {
      for (const double sign : {1, -1}) values.push_back(Scalar::of_float(dtype, sign * x));
    }
  } else {
    for (const int64_t x :
         {0L, 1L, 2L, 7L, 8L, 16L, 31L, 32L, 63L, 64L, 49L, (1L << 50) - 1, 1L << 50, (1L << 53) + 1}) {
      for (const int64_t sign : {1, -1}) values.push_back(Scalar::of_int(dtype, sign * x));
    }
  }
  std::mt19937_64 random(1);
  while (values.size() < kValues) {
    const auto bits = static_cast<int64_t>(random());
    const int64_t x = bits >> (random() % 64);
    values.push_back(is_float(dtype) ? Scalar::of_float(dtype, static_cast<double>(x) / 0x1p20)
                                     : Scalar::of_int(dtype, x));
  }
  return values;
}

Scalar truth(bool value) { return Scalar::of_int(DType::Bool, value); }

template <class T>
std::optional<Scalar> define_for_floats(Arith op, DType dtype, T a, T b) {
  const auto real = [&](T value) { return Scalar::of_float(dtype, value); };
  int exponent = 0;
  switch (op) {
    case Arith::Eq: return truth(a == b);
    case Arith::Ne: return truth(a != b);
    case Arith::Lt: return truth(a < b);
    case Arith::Le: return truth(a <= b);
    case Arith::Min: return real(std::isnan(a) || a < b ? a : b);
    case Arith::Max: return real(std::isnan(a) || a > b ? a : b);
    case Arith::Neg: return real(-a);
    case Arith::Abs: return real(std::abs(a));
    case Arith::Add: return real(a + b);
    case Arith::Sub: return real(a - b);
    case Arith::Mul: return real(a * b);
    case Arith::Rem: return real(std::fmod(a, b));
    case Arith::Div: return real(a / b);
    case Arith::Fma: return real(std::fma(a, b, b));
    case Arith::Sqrt: return real(std::sqrt(a));
    case Arith::Floor: return real(std::floor(a));
    case Arith::Ceil: return real(std::ceil(a));
    case Arith::Trunc: return real(std::trunc(a));
    case Arith::Round: return real(std::nearbyint(a));
    case Arith::CopySign: return real(std::copysign(a, b));
    case Arith::NextAfter: return real(std::nextafter(a, b));
    case Arith::Frexp: return real(std::frexp(a, &exponent));
    default: return std::nullopt;
  }
}

std::optional<Scalar> define_for_integers(Arith op, DType dtype, __int128 a, __int128 b) {
  const auto wrap = [&](__int128 value) { return Scalar::of_int(dtype, static_cast<int64_t>(value)); };
  const int count = b < 0 || b >= __int128{8} * byte_size(dtype) ? 64 : static_cast<int>(b);
  switch (op) {
    case Arith::Eq: return truth(a == b);
    case Arith::Ne: return truth(a != b);
    case Arith::Lt: return truth(a < b);
    case Arith::Le: return truth(a <= b);
    case Arith::Min: return wrap(std::min(a, b));
    case Arith::Max: return wrap(std::max(a, b));
    case Arith::Neg: return wrap(-a);
    case Arith::Abs: return wrap(std::max(a, -a));
    case Arith::Add: return wrap(a + b);
    case Arith::Sub: return wrap(a - b);
    case Arith::Mul: return wrap(a * b);
    case Arith::Rem: return wrap(b == 0 ? 0 : a % b);
    case Arith::Not: return wrap(dtype == DType::Bool ? 1 - a : ~a);
    case Arith::And: return wrap(a & b);
    case Arith::Or: return wrap(a | b);
    case Arith::Xor: return wrap(a ^ b);
    case Arith::Shl: return wrap(a << count);
    case Arith::Shr: return wrap(a >> count);
    case Arith::TruncDiv: return wrap(b == 0 ? 0 : a / b);
    default: return std::nullopt;
  }
}

std::optional<Scalar> define(Arith op, const Scalar& a, const Scalar& b) {
  const DType dtype = a.dtype();
  if (!accepts(op, dtype)) return std::nullopt;
  if (!is_float(dtype)) return define_for_integers(op, dtype, a.as_int(), b.as_int());
  if (dtype == DType::F64) return define_for_floats(op, dtype, a.as_float(), b.as_float());
  return define_for_floats(op, dtype, static_cast<float>(a.as_float()), static_cast<float>(b.as_float()));
}

struct Case {
  std::string name;
  std::function<Vec(const Vec&, const Vec&)> emit;
  std::function<Scalar(const Scalar&, const Scalar&)> expect;
};

bool agree(uint64_t bits, const Scalar& expected) {
  if (!std::isnan(expected.as_float())) return bits == expected.bits();
  const uint64_t sign = Scalar::of_float(expected.dtype(), -0.0).bits();
  return (bits & ~sign) > Scalar::highest(expected.dtype()).bits();
}

// Runs the cases as one kernel on all pairs of edge values. The second of a pair is the same in all lanes.
void check(const Target& target, DType dtype, int lanes, int second_lanes, const std::vector<Case>& cases) {
  const std::vector<Scalar> values = edge_values(dtype);
  const auto first = [&](int i) { return values[i % kValues]; };
  const auto second = [&](int i) { return values[(i / kValues + (second_lanes > 1 ? i : 0)) % kValues]; };
  const Elements a(dtype, kPairs);
  const Elements b(dtype, kPairs);
  for (int i = 0; i < kPairs; ++i) {
    a.set_bits(i, first(i).bits());
    b.set_bits(i, second(i).bits());
  }
  std::vector<void*> buffers = {a.data(), b.data()};
  std::vector<std::unique_ptr<Elements>> results;
  for (const Case& one : cases) {
    results.push_back(std::make_unique<Elements>(one.expect(values[0], values[0]).dtype(), kPairs));
    buffers.push_back(results.back()->data());
  }
  Executable(target, [&](Function& f) {
    f.loop(f.first_task(), f.end_task(), [&](const Vec& i) {
      const Vec x = f.load(f.buffer(0, dtype, true) + i * lanes, lanes);
      const Vec y = f.load(f.buffer(1, dtype, true) + i * lanes, second_lanes);
      for (int c = 0; c < std::ssize(cases); ++c) {
        const Vec result = broadcast(cases[c].emit(x, y), lanes);
        f.store(f.buffer(2 + c, result.dtype, false) + i * lanes, result);
      }
    });
  })(buffers, kPairs / lanes);
  for (size_t c = 0; c < cases.size(); ++c) {
    for (int i = 0; i < kPairs; ++i) {
      const Scalar expected = cases[c].expect(first(i), second(i));
      if (agree(results[c]->bits(i), expected)) continue;
      ADD_FAILURE() << fmt::format("{}({}, {}) has the bits {:#x} but should be {}", cases[c].name, to_string(first(i)),
                                   to_string(second(i)), results[c]->bits(i), to_string(expected));
      break;
    }
  }
}

Vec emit(Arith op, const Vec& a, const Vec& b) {
  const std::array operands = {a, b, b};
  return emit_arith(op, std::span(operands).first(info(op).operands), a.dtype)[0];
}

std::vector<Case> exact_operations(DType dtype) {
  std::vector<Case> cases;
  const Scalar one = Scalar::of_int(dtype, 1);
  for (auto op = Arith::Cast; op <= Arith::Frexp; op = static_cast<Arith>(static_cast<int>(op) + 1)) {
    if (!define(op, one, one)) continue;
    cases.push_back({std::string(info(op).name), [op](const Vec& a, const Vec& b) { return emit(op, a, b); },
                     [op](const Scalar& a, const Scalar& b) { return define(op, a, b).value(); }});
  }
  cases.push_back({"select", [](const Vec& a, const Vec& b) { return select(cast(b, DType::Bool), a, b); },
                   [](const Scalar& a, const Scalar& b) { return b.as_float() != 0 ? a : b; }});
  if (!accepts(Arith::Frexp, dtype)) return cases;
  cases.push_back({"exponent", [](const Vec& a, const Vec&) { return emit_arith(Arith::Frexp, {&a, 1}, a.dtype)[1]; },
                   [](const Scalar& a, const Scalar&) {
                     return Scalar::of_int(DType::I32, std::isfinite(a.as_float()) && a.as_float() != 0
                                                           ? std::ilogb(a.as_float()) + 1
                                                           : 0);
                   }});
  cases.push_back({"uncontracted", [](const Vec& a, const Vec& b) { return a * b + a; },
                   [](const Scalar& a, const Scalar& b) {
                     return define(Arith::Add, define(Arith::Mul, a, b).value(), a).value();
                   }});
  return cases;
}

TEST(Arith, ExactOperationsMatchTheirDefinitions) {
  for_each_shape({1, 2, 4, 8, 16, 64}, [](const Target& target, DType dtype, int lanes) {
    check(target, dtype, lanes, lanes, exact_operations(dtype));
  });
}

TEST(Arith, BroadcastsAScalarOperand) {
  for_each_shape({8}, [](const Target& target, DType dtype, int lanes) {
    check(target, dtype, lanes, 1, exact_operations(dtype));
  });
}

TEST(Arith, ConstantOperandsChangeNoResult) {
  for_each_shape({1, 16}, [](const Target& target, DType dtype, int lanes) {
    std::vector<Case> cases;
    for (const Arith op : {Arith::Min, Arith::Max, Arith::TruncDiv, Arith::Rem, Arith::Shl}) {
      if (!accepts(op, dtype)) continue;
      for (const double value : {0.0, -0.0, -1.0, 8.0, -49.0, 49.0, std::nan("")}) {
        const Scalar c = Scalar::of_float(dtype, value);
        cases.push_back({fmt::format("{} by {}", info(op).name, value),
                         [=](const Vec& a, const Vec&) { return emit(op, a, a.function->constant(c)); },
                         [=](const Scalar& a, const Scalar&) { return define(op, a, c).value(); }});
        if (op != Arith::Min && op != Arith::Max) continue;
        cases.push_back({fmt::format("{} of {}", info(op).name, value),
                         [=](const Vec& a, const Vec&) { return emit(op, a.function->constant(c), a); },
                         [=](const Scalar& a, const Scalar&) { return define(op, c, a).value(); }});
      }
    }
    check(target, dtype, lanes, 1, cases);
  });
}

TEST(Arith, DividesNumbersThatAreNeverNegative) {
  for_each_shape({1, 16}, [](const Target& target, DType dtype, int lanes) {
    if (!is_integer(dtype)) return;
    const Scalar highest = Scalar::highest(dtype);
    std::vector<Case> cases;
    // The divisor 0 stands for the second operand, made positive.
    for (const int divisor : {0, 1, 16, 49}) {
      for (const bool remainder : {false, true}) {
        const auto emit_case = [=](const Vec& a, const Vec& b) {
          const Vec positive = a.function->constant(highest);
          return (remainder ? unsigned_rem : unsigned_div)(a & positive,
                                                           divisor == 0 ? (b & positive) | 1 : like(a, divisor));
        };
        const auto expect = [=](const Scalar& a, const Scalar& b) {
          const auto [quotient, rest] =
              std::ldiv(a.as_int() & highest.as_int(), divisor == 0 ? (b.as_int() & highest.as_int()) | 1 : divisor);
          return Scalar::of_int(dtype, remainder ? rest : quotient);
        };
        cases.push_back({fmt::format("{} by {}", remainder ? "remainder" : "quotient", divisor), emit_case, expect});
      }
    }
    for (const int second_lanes : {1, lanes}) check(target, dtype, lanes, second_lanes, cases);
  });
}

TEST(Arith, CastsAsScalarsDoAlsoThereAndBack) {
  for_each_shape({1, 2, 4, 8, 16, 32}, [](const Target& target, DType dtype, int lanes) {
    std::vector<Case> cases;
    for (const DTypeTraits& row : kDTypes) {
      const DType to = row.dtype;
      if (is_complex(to)) continue;
      cases.push_back({fmt::format("to {}", name_of(to)), [=](const Vec& a, const Vec&) { return cast(a, to); },
                       [=](const Scalar& a, const Scalar&) { return a.cast(to); }});
      cases.push_back({fmt::format("by way of {}", name_of(to)),
                       [=](const Vec&, const Vec& b) { return cast(cast(b, to), dtype); },
                       [=](const Scalar&, const Scalar& b) { return b.cast(to).cast(dtype); }});
    }
    check(target, dtype, lanes, lanes, cases);
  });
}

TEST(Arith, KeepsANanWhosePayloadWouldRoundAwayInBfloat16) {
  std::array<uint32_t, 4> in = {0x7f800001, 0x7fffffff, 0xffffffff, 0xff808000};
  std::array<uint16_t, 4> out = {};
  Executable(host_target(), [](Function& f) {
    f.store(f.buffer(1, DType::BF16, false), cast(f.load(f.buffer(0, DType::F32, true), 4), DType::BF16));
  })({in.data(), out.data()});
  for (const uint16_t bits : out) EXPECT_GT(bits & 0x7fff, 0x7f80);
}

TEST(Arith, RoundsAnF64ToAHalfTypeOnce) {
  // Each is just beyond a tie, onto which rounding to F32 would put it.
  std::array<double, 4> in = {0x1.0020000001p0, 0x1.0000000001p-25, 0x1.0100000001p0, -0x1.0000000001p-134};
  std::array<uint16_t, 4> out = {};
  Executable(host_target(), [](Function& f) {
    f.store(f.buffer(1, DType::F16, false), cast(f.load(f.buffer(0, DType::F64, true), 2), DType::F16));
    f.store(f.buffer(1, DType::BF16, false) + 2, cast(f.load(f.buffer(0, DType::F64, true) + 2, 2), DType::BF16));
  })({in.data(), out.data()});
  EXPECT_EQ(out, (std::array<uint16_t, 4>{0x3c01, 0x0001, 0x3f81, 0x8001}));
}

TEST(Philox, GivesThePublishedAnswers) {
  // Each row is the key, the counter's two halves and the result's, from Random123's known-answer tests.
  constexpr std::array<std::array<uint64_t, 5>, 3> kAnswers = {
      {{0, 0, 0, 0xe169c58d6627e8d5, 0x9b00dbd8bc57ac4c},
       {~0ULL, ~0ULL, ~0ULL, 0x41c83b0e408f276d, 0x6d5451fda20bc7c6},
       {0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e, 0x94fdccebd16cfe09, 0x24126ea15001e420}}};
  for (const Target& target : runnable_targets()) {
    const Executable kernel(target, [](Function& f) {
      const auto word = [&](int i) { return broadcast(f.load(f.buffer(0, DType::I64, true) + i, 1), 16); };
      const std::array<Vec, 2> bits = philox(extract(word(0), 0), {word(1), word(2)});
      for (const int64_t i : {0, 1}) f.store(f.buffer(1, DType::I64, false) + 16 * i, bits[i]);
    });
    for (std::array<uint64_t, 5> answer : kAnswers) {
      std::array<uint64_t, 32> out = {};
      kernel({answer.data(), out.data()});
      for (int i = 0; i < 32; ++i) EXPECT_EQ(out[i], answer[3 + i / 16]);
    }
  }
}

}  // namespace
}  // namespace spotweld::cpu
