// A kernel: an iteration domain, and a body in SSA form that knows no target.
//
// The domain has parallel variables, whose iterations are independent, and then row variables. An instruction that
// depends on a row variable runs for each element of the row. A Reduce turns such values into one for the whole row,
// which later instructions may use along the row again: that is how softmax is a single kernel.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "graph/graph.h"

namespace spotweld::loops {

using Id = int;  // An instruction's position in its body, and the value that it defines.
constexpr Id kNoMask = -1;

struct Instr;
using Body = std::vector<Instr>;

// The operator of a scan. Its body reads Parameters: the earlier values, then the later ones.
struct Combine {
  Body body;
  std::vector<Id> results;
};

namespace ins {

using Constant = op::Constant;
using Apply = op::Elementwise;
using Check = op::Check;        // (value, ok)
using Quantize = op::Quantize;  // (value) -> its code, the row's scale, and the sum of the row's codes.
using Sort = op::Sort;          // (key) -> the position in the row of the key that belongs here.

// `index` as an I64.
struct Index {
  bool operator==(const Index&) const = default;
};

// Whether `index` >= 0.
struct Holds {
  bool operator==(const Holds&) const = default;
};

// buffer[index], or zero where the mask is false.
struct Load {
  bool operator==(const Load&) const = default;
};

// (value): buffer[index] = value, or with `combine`, buffer[index] = combine(buffer[index], value) in row order.
struct Store {
  std::optional<Arith> combine = std::nullopt;
  bool operator==(const Store&) const = default;
};

// (an instruction with several results) -> result `number`. The instruction itself stands for result 0.
struct Result {
  int number = 1;
  bool operator==(const Result&) const = default;
};

// (integer) -> the Value variable with this instruction's id, which lies in [0, index) whatever the data.
struct Indirect {
  bool wrap = false;                          // Adds the size to a negative operand.
  bool clamp = false;                         // The operand may be out of range...
  std::optional<Fault> fault = std::nullopt;  // ...and that is an error.
  bool operator==(const Indirect&) const = default;
};

// (value), or for Dot (a, b), over the row. For ArgMin and ArgMax, `index` is the position that result 1 reports.
struct Reduce {
  op::Reduction kind = op::Reduction::Sum;
  bool operator==(const Reduce&) const = default;
};

// (a, b) -> the sum of their products over the last row variable alone, so it still changes along the rest of the row.
struct Product {
  bool operator==(const Product&) const = default;
};

// (code, weight, the sum of the codes) -> the exact I32 sum of the products of codes and weights, over the last row
// variable alone. The operands are as for op::QuantizedDot, which also says what limited codes are.
struct ByteProduct {
  int bits = 8;
  bool limited = true;
  bool operator==(const ByteProduct&) const = default;
};

// (score, value), or (score, value, first key, end of the keys) -> the values along the row, weighted by the softmax of
// the scores, in one pass with a running maximum. op::Attention describes the attributes, and a partial one's results.
struct Attend {
  bool zero_if_masked = false;
  bool partial = false;
  bool operator==(const Attend&) const = default;
};

// (values...) -> their running combination along the row.
struct Scan {
  std::vector<Scalar> initial;
  std::shared_ptr<const Combine> combine;
  bool operator==(const Scan&) const = default;
};

// (value) -> its place among the `length` boundaries buffer[index + stride*n].
struct Search {
  bool right = false;
  Expr length = 0;
  Expr stride = 1;
  bool operator==(const Search&) const = default;
};

struct Parameter {
  int number = 0;
  bool operator==(const Parameter&) const = default;
};

using Kind = std::variant<Constant, Index, Holds, Load, Store, Apply, Result, Indirect, Check, Reduce, Product, Attend,
                          Scan, Sort, Search, Parameter, Quantize, ByteProduct>;

}  // namespace ins

struct Instr {
  ins::Kind kind;
  DType dtype = DType::I64;
  std::vector<Id> operands = {};
  Expr index = 0;  // In Loop and Value variables.
  int buffer = -1;
  // Where this Bool is false, the instruction touches no memory and reports no fault. Those that share a mask form a
  // masked block, and a Select after it supplies the other value.
  Id mask = kNoMask;
  Range bounds = {};  // On a Bool or integer value. BodyBuilder derives it.

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&kind);
  }
  template <class Kind>
  bool is() const {
    return std::holds_alternative<Kind>(kind);
  }
  bool operator==(const Instr&) const = default;

  // Calls `visit` with each value that this one needs: operands, the mask and the variables of the index.
  template <class Visit>
  void for_each_input(const Visit& visit) const {
    for (const Id operand : operands) visit(operand);
    if (mask != kNoMask) visit(mask);
    for (const Var& var : index.vars()) {
      if (var.kind == VarKind::Value) visit(var.id);
    }
  }
};

struct Kernel {
  Shape extents;     // Of the Loop variables, outermost first.
  int parallel = 0;  // How many of them are parallel.
  Body body = {};
  // For a contraction, whose last two parallel variables run along the tile's rows and lanes.
  std::optional<op::Tile> tile = std::nullopt;
  bool scatters = false;  // Its stores may collide, so its row runs in order.
  bool prepare = false;   // It needs only constants, and runs once.
  std::vector<Location> locations = {};
  // In place of a body: kernels that run in turn for each value of the one variable, which they know as `outer_tile`.
  // What all but the last one store, only the later ones read.
  std::vector<Kernel> stages = {};

  int rank() const { return static_cast<int>(extents.size()); }
  bool has_row() const { return parallel < rank(); }
  Expr var(int id) const { return Expr::counter(VarKind::Loop, id, extents[id]); }
  Expr parallel_count() const { return element_count(std::span(extents).first(parallel)); }
  Expr row_length() const { return element_count(std::span(extents).subspan(parallel)); }
};

constexpr int kOuterTileVar = 1;
inline Expr outer_tile(const Expr& tiles) { return Expr::counter(VarKind::Step, kOuterTileVar, tiles); }
inline bool uses_outer_tile(const Expr& index) { return index.uses(VarKind::Step, kOuterTileVar); }

}  // namespace spotweld::loops
