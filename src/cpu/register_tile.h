// A block of sums of products that stays in vector registers: the core of matmul, convolution and attention.
#pragma once

#include <functional>
#include <vector>

#include "cpu/nest.h"

namespace spotweld::cpu {

class RegisterTile {
 public:
  RegisterTile(Function& function, DType dtype, int64_t rows, int64_t vectors, int lanes);  // All zero.

  // Adds element(row) * vectors[k] to each sum.
  void add_products(const std::function<Vec(int64_t)>& element, const std::vector<Vec>& vectors);
  void add(const RegisterTile& other);  // Of the same shape.
  void for_each(const std::function<void(int64_t row, int64_t vector, const Variable& sum)>& visit) const;
  // Stores the sums at `place(row, vector)`, added to what is there if `run` is positive.
  void deposit(Emitter& emitter, const Expr& run, const std::function<Pointer(int64_t, int64_t)>& place) const;

 private:
  int64_t rows_;
  std::vector<Variable> sums_;
};

// How many steps of the depth to write out in one iteration of a tile's loop.
int64_t depth_unroll(int64_t rows, int64_t vectors);

// Runs the kernel's stores and checks for one row of a tile, whose `sums` are the values of `dot` along `panel`.
void finish_row(Emitter& emitter, const Coords& vars, Id dot, const Step& panel, int lanes, const Pointer& sums);

// A point of a tiled kernel, whose lanes run along its last parallel variable.
Point vector_point(const Emitter& emitter, Coords vars, int lanes, const Step& vector);
// The value of `id` at each of `vectors`.
std::vector<Vec> vectors_at(Emitter& emitter, const Coords& vars, Id id, int lanes, const std::vector<Step>& vectors);
// The scalar value of `id`, `offset` steps of `var` away from `vars`.
Vec element_at(Emitter& emitter, Coords vars, Id id, int var, int64_t offset);

}  // namespace spotweld::cpu
