#include "cpu/register_tile.h"

#include <algorithm>
#include <bit>

#include "cpu/bytes.h"
#include "cpu/schedule.h"
#include "cpu/vec.h"

namespace spotweld::cpu {
namespace {

constexpr int64_t kUnrolledProducts = 96;  // Multiply-adds in one iteration, which hides the loop's own instructions.
constexpr int64_t kMaxUnroll = 16;
constexpr int64_t kMaxUnrolledEpilogue = 24;  // Vector instructions. A longer one hides its loop's own.

}  // namespace

RegisterTile::RegisterTile(Function& function, DType dtype, int64_t rows, int64_t vectors, int lanes) : rows_(rows) {
  for (int64_t k = 0; k < rows * vectors; ++k) {
    sums_.push_back(function.variable(function.constant(Scalar::of_int(dtype, 0), lanes)));
  }
}

void RegisterTile::add_products(const std::function<Vec(int64_t)>& element, const std::vector<Vec>& vectors) {
  auto sum = sums_.begin();
  for (int64_t row = 0; row < rows_; ++row) {
    const Vec factor = element(row);
    for (const Vec& vector : vectors) {
      const Vec total = fma(factor, vector, sum->get());
      // LLVM may otherwise load the operands of several steps first, and spill them, which halves the speed.
      const bool is_register = total.lanes * byte_size(total.dtype) == total.function->target().vector_bytes();
      sum->set(is_register ? pinned(total) : total);
      ++sum;
    }
  }
}

void RegisterTile::add(const RegisterTile& other) {
  for (size_t k = 0; k < sums_.size(); ++k) sums_[k].set(sums_[k].get() + other.sums_[k].get());
}

void RegisterTile::for_each(const std::function<void(int64_t, int64_t, const Variable&)>& visit) const {
  const int64_t vectors = std::ssize(sums_) / rows_;
  for (int64_t k = 0; k < std::ssize(sums_); ++k) visit(k / vectors, k % vectors, sums_[k]);
}

void RegisterTile::deposit(Emitter& emitter, const Expr& run,
                           const std::function<Pointer(int64_t, int64_t)>& place) const {
  Function& function = emitter.function();
  emitter.when_positive(run, [&] {
    for_each([&](int64_t row, int64_t vector, const Variable& sum) {
      const Vec own = sum.get();
      sum.set(own + function.load(place(row, vector), own.lanes));
    });
  });
  for_each([&](int64_t row, int64_t vector, const Variable& sum) { function.store(place(row, vector), sum.get()); });
}

int64_t depth_unroll(int64_t rows, int64_t vectors) {
  return std::min(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(kUnrolledProducts / (rows * vectors)))),
                  kMaxUnroll);
}

void finish_row(Emitter& emitter, const Coords& vars, Id dot, const Step& panel, int lanes, const Pointer& sums) {
  const bool unrolled = cost_of(emitter.kernel().body) <= kMaxUnrolledEpilogue;
  const std::vector<Id> effects = outer_effects(emitter.kernel());
  const int64_t step_width = unrolled ? emitter.kernel().tile.value().lanes : lanes;
  const Axis across = uniform_axis(emitter.name(max(panel.count(), 1)), step_width, lanes);
  for_each_step(emitter, across, 0, across.steps(), [&](const Step& step) {
    for (const Step& vector : vectors_of(step, lanes)) {
      Point point = vector_point(emitter, vars, lanes, {panel.start + vector.start, vector.width, vector.missing});
      point.values[dot] = emitter.function().load(sums + emitter.scalar(vector.start), lanes);
      emitter.run(point, effects);
    }
  });
}

Point vector_point(const Emitter& emitter, Coords vars, int lanes, const Step& vector) {
  const int active = static_cast<int>(vector.width);
  vars[emitter.kernel().parallel - 1] = vector.start + lane(active);
  return emitter.point(std::move(vars), lanes, active, vector.missing);
}

std::vector<Vec> vectors_at(Emitter& emitter, const Coords& vars, Id id, int lanes, const std::vector<Step>& vectors) {
  std::vector<Vec> values;
  for (const Step& vector : vectors) {
    Point point = vector_point(emitter, vars, lanes, vector);
    values.push_back(emitter.value(point, id));
  }
  return values;
}

Vec element_at(Emitter& emitter, Coords vars, Id id, int var, int64_t offset) {
  vars[var] = vars[var] + offset;
  Point point = emitter.point(std::move(vars));
  return emitter.value(point, id);
}

}  // namespace spotweld::cpu
