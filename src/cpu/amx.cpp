#include "cpu/amx.h"

#include <bit>

#include "cpu/bytes.h"

namespace spotweld::cpu {
namespace {

constexpr int kTileLanes = amx::kRowBytes / 4;

int sums_register(int half, int strip) { return 2 * half + strip; }

}  // namespace

Amx::Amx(Emitter& emitter, int depth_bytes, Passing passing)
    : emitter_(emitter),
      function_(emitter.function()),
      configuration_(amx::configuration(depth_bytes)),
      passing_(passing) {
  ensure(function_.target().amx && (depth_bytes == 16 || depth_bytes == 32 || depth_bytes == 64),
         "the target has AMX, and the probe has tried this depth");
  if (function_.target().emulated) {
    emulated_ = emitter.allocate_scratch(DType::I32, amx::kRegisters * amx::kRows * kTileLanes);
    return;
  }
  std::vector<Scalar> words;
  for (const int32_t word : std::bit_cast<std::array<int32_t, kTileLanes>>(configuration_))
    words.push_back(Scalar::of_int(DType::I32, word));
  const Pointer memory = emitter.allocate_scratch(DType::I32, kTileLanes);
  function_.store(memory, function_.constants(words));
  tile_instructions::configure(memory);
}

void Amx::release() const {
  if (!emulated_) tile_instructions::release(function_);
}

void Amx::for_each_block(const Extent& extent, const std::function<void(int, int)>& visit) const {
  ensure(extent.strips == 1 || extent.strips == 2, "the sums fit the registers");
  for (const int half : {0, 1}) {
    emitter_.when_positive(half == 0 ? 1 : extent.rows - amx::kRows, [&] {
      for (int strip = 0; strip < extent.strips; ++strip) visit(half, strip);
    });
  }
}

void Amx::clear(const Extent& extent) const {
  for_each_block(extent, [&](int half, int strip) {
    const int tile = sums_register(half, strip);
    if (!emulated_) return tile_instructions::zero(function_, tile);
    for_each_row(tile, [&](const Vec& row) {
      function_.store(emulated_row(tile, row), function_.constant(Scalar::of_int(DType::I32, 0), kTileLanes));
    });
  });
}

void Amx::multiply(const Extent& extent, const Pointer& first, std::span<const Pointer> second) const {
  const int64_t depth_bytes = configuration_.row_bytes[amx::kFirstOperand];
  for_each_block(extent, [&](int half, int strip) {
    const int rows = amx::kFirstOperand + half;
    const int columns = amx::kSecondOperand + strip;
    if (strip == 0) move(rows, first + depth_bytes * half * amx::kRows / byte_size(first.dtype), depth_bytes, false);
    if (half == 0) move(columns, second[strip], amx::kRowBytes, false);
    if (emulated_) return emulate_product(first.dtype, sums_register(half, strip), rows, columns);
    tile_instructions::multiply(function_, first.dtype, sums_register(half, strip), rows, columns);
  });
}

void Amx::store(const Extent& extent, const Pointer& sums, int64_t row_length) const {
  for_each_block(extent, [&](int half, int strip) {
    const Pointer corner = sums + (row_length * half * amx::kRows + int64_t{strip} * kTileLanes);
    move(sums_register(half, strip), corner, 4 * row_length, true);
  });
}

void Amx::move(int tile, const Pointer& memory, int64_t stride_bytes, bool stores) const {
  if (!emulated_) {
    if (stores) return tile_instructions::store(tile, memory, stride_bytes);
    const Passing own = tile >= amx::kSecondOperand ? Passing::Second : Passing::First;
    return tile_instructions::load(tile, memory, stride_bytes, own == passing_);
  }
  const Pointer words{&function_, memory.ir, DType::I32};
  for_each_row(tile, [&](const Vec& row) {
    const Pointer inside = emulated_row(tile, row);
    const Pointer outside = words + row * function_.index(stride_bytes / 4);
    function_.store(stores ? outside : inside,
                    function_.load(stores ? inside : outside, configuration_.row_bytes[tile] / 4));
  });
}

// As in Intel's manual, which sums the even and the odd products of BF16 apart.
void Amx::emulate_product(DType dtype, int sums, int first, int second) const {
  const auto& [palette, reserved, row_bytes, rows] = configuration_;
  ensure(rows[sums] == rows[first] && row_bytes[sums] == row_bytes[second] && row_bytes[first] == 4 * rows[second],
         "the tiles' shapes agree, or else the instruction would fault");
  for_each_row(sums, [&](const Vec& row) {
    const Vec before = function_.load(emulated_row(sums, row), kTileLanes);
    const Vec zero = function_.constant(Scalar::of_int(DType::F32, 0), kTileLanes);
    const Variable whole = function_.variable(before);
    const std::array parts = {function_.variable(zero), function_.variable(zero)};
    for_each_row(second, [&](const Vec& k) {
      const Vec word = function_.load(emulated_row(first, row) + k, 1);
      const Vec words = function_.load(emulated_row(second, k), kTileLanes);
      if (dtype == DType::I8) {
        return whole.set(dot_product(whole.get(), reinterpret(words, DType::U8), reinterpret(word, DType::I8)));
      }
      for (const int k2 : {0, 1})
        parts[k2].set(flushing_fma(widen_from_pair(word, k2), widen_from_pair(words, k2), parts[k2].get()));
    });
    if (dtype == DType::BF16) {
      const Vec step = flushing_fma(like(zero, 1), parts[0].get(), parts[1].get());
      whole.set(bitcast(flushing_fma(like(zero, 1), step, bitcast(before, DType::F32)), DType::I32));
    }
    function_.store(emulated_row(sums, row), whole.get());
  });
}

Pointer Amx::emulated_row(int tile, const Vec& row) const {
  return emulated_.value() + (row + tile * amx::kRows) * kTileLanes;
}

void Amx::for_each_row(int tile, const std::function<void(const Vec&)>& visit) const {
  function_.loop(function_.index(0), function_.index(configuration_.rows[tile]), visit);
}

}  // namespace spotweld::cpu
