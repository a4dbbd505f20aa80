// The kinds of op in a graph, each with its attributes and its contract.
//
// Primitives never broadcast or promote: a View or a Cast does that beforehand. An index map is written in the Dim
// variables of the shape that it names, and must stay in bounds.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/elementwise.h"
#include "index/shape.h"
#include "support/error.h"
#include "support/library_function.h"

namespace spotweld::op {

// () -> a tensor that holds `value` everywhere.
struct Constant {
  Scalar value;
  bool operator==(const Constant&) const = default;
};

// () -> a tensor whose elements are arbitrary, as the start of state that a Loop fills.
struct Undefined {
  bool operator==(const Undefined&) const = default;
};

// () -> an I64 tensor that holds `value`, an expression of its own coordinates.
struct Iota {
  Expr value;
  bool operator==(const Iota&) const = default;
};

// () -> an I64 tensor of random bits, new in each call and iteration. Each draw in a graph has its own stream.
struct Random {
  int64_t stream = 0;
  bool operator==(const Random&) const = default;
};

// Operands and results of one shape.
struct Elementwise {
  Arith arith = Arith::Add;
  bool operator==(const Elementwise&) const = default;
};

// (value, ok) -> value. Raises `fault` if an element is computed where `ok` is false; `keep_faults` has all computed.
struct Check {
  Fault fault;
  bool operator==(const Check&) const = default;
};

// (source) -> result[d] = source[map(d)]. Reshapes, transposes, slices, broadcasts, flips and windows are all views.
struct View {
  Coords map;
  bool operator==(const View&) const = default;
};

// (source) -> result[d] = source[d - before] where that exists, else `fill`. `before` is never negative.
struct Pad {
  std::vector<Expr> before;
  Scalar fill;
  bool operator==(const Pad&) const = default;
};

// (parts...) -> the parts joined along `axis`.
struct Concat {
  int axis = 0;
  bool operator==(const Concat&) const = default;
};

enum class Reduction : uint8_t {
  Sum,     // Integers or floats. The order is unspecified, and rounding error grows slowly with the length.
  Prod,    // Integers or floats.
  Min,     // Bool, integers or floats. NaN wins.
  Max,     //
  ArgMin,  // -> (value, I64 position in row-major order over the axes). NaN wins, and so does the first of equals.
  ArgMax,  //
  Dot,     // (a, b) -> the sum of their products, with fused multiply-adds.
};

// A block of a Dot's result that stays in registers: `rows` along its second-last axis, where the first operand is
// read one element at a time, by `lanes` along its last, where the second operand is read as vectors.
struct Tile {
  int rows = 0;
  int lanes = 0;
  bool operator==(const Tile&) const = default;
};

// (source) -> the source without `axes`, which ascend. No half types.
struct Reduce {
  Reduction kind = Reduction::Sum;
  std::vector<int> axes;
  std::optional<Tile> tile = std::nullopt;
  bool operator==(const Reduce&) const = default;
};

// (sources...) -> their inclusive running combination along `axis`, starting from `initial`. The one region takes the
// earlier values and then the later ones, all 0-d, and holds only Constant and Elementwise ops. It must be associative.
struct Scan {
  int axis = 0;
  std::vector<Scalar> initial;
  bool operator==(const Scan&) const = default;
};

// (sources...) -> [outputs, shape...]: each output of the one region, for the sources' elements at each position. They
// share a shape. The region holds only 0-d Constant and Elementwise ops, and its outputs share a dtype. It is always
// one kernel, so that what the outputs have in common stays in registers, as in the butterflies of an FFT.
struct Codelet {
  bool operator==(const Codelet&) const = default;
};

enum class Ordering : uint8_t {
  Stable,       // Equal keys keep their order.
  Top,          // The first `count` positions, in order, with ties as in eager's topk.
  TopUnsorted,  // The same positions, ordered as by eager's topk(sorted=False).
};

// (keys) -> the I64 positions along `axis` that put the keys in order, in the keys' shape. NaN is the largest key and
// the zeros are equal. No half types.
struct Sort {
  int axis = 0;
  bool descending = false;
  Ordering ordering = Ordering::Stable;
  Expr count = 0;
  bool operator==(const Sort&) const = default;
};

// (boundaries [batch..., n], values [batch..., rest...]) -> for each value, the I64 place at which eager's binary
// search inserts it: before equal boundaries, or with `right` after them. No half types.
struct Search {
  bool right = false;
  bool operator==(const Search&) const = default;
};

// How Gather and Scatter find an element: for each of its dimensions, an expression of the coordinates of the index
// operands, or nullopt for the value of the next index operand. Index operands are integers and share one shape.
struct Addressing {
  std::vector<std::optional<Expr>> map;
  bool wrap = false;                          // A negative index counts from the end.
  std::optional<Fault> fault = std::nullopt;  // Raised by an index out of range. Without one, the index is clamped.
  bool operator==(const Addressing&) const = default;
};

// (source, indices...) -> a tensor of the indices' shape.
struct Gather {
  Addressing from;
  bool operator==(const Gather&) const = default;
};

// (base, updates, indices...) -> the base with the updates applied in row-major order. `combine` is Add, Mul, Min,
// Max, And or Or; without it an update replaces the element.
struct Scatter {
  Addressing to;
  std::optional<Arith> combine = std::nullopt;
  bool operator==(const Scatter&) const = default;
};

// (a [batch..., m, k], b [batch..., k, n]) -> [batch..., m, n] in arithmetic_type of the operands' one dtype.
struct Matmul {
  bool operator==(const Matmul&) const = default;
};

// (input [n, c, spatial...], weight [out, c / groups, window...]) -> [n, out, spatial...] in arithmetic_type of the
// operands' one dtype. It pads nothing: a Pad comes first.
struct Convolution {
  std::vector<int64_t> stride;
  std::vector<int64_t> dilation;
  int64_t groups = 1;
  bool operator==(const Convolution&) const = default;
};

// (q [batch..., m, d], k [batch..., n, d], v [batch..., n, e], sides [batch..., m, n]...) -> [batch..., e, m], the
// transpose of softmax(scores) v, in the one arithmetic_type of q, k and v. The region makes a score from an
// element of q times the transpose of k and an element of each side, all 0-d, with Constant and Elementwise ops.
struct Attention {
  bool zero_if_masked = false;  // A row whose scores are all minus infinity gives zeros, and not NaN.
  // Two I64 operands [batch..., m] follow the sides: each query's first key, and the end of its keys. Keys outside that
  // span have no weight, so they need not be read.
  bool spans = false;
  // The spans are [batch...], and keys outside them never count. The softmax is left unfinished, so that pieces can be
  // joined: the results are the values weighted by exp(score - largest) [batch..., m, e], the largest score
  // [batch..., m], and the total of the weights [batch..., m].
  bool partial = false;
  // Two more results [batch..., m] follow: the largest score, and the total of exp(score - largest). Not if `partial`.
  bool statistics = false;
  std::optional<Tile> tile = std::nullopt;
  bool operator==(const Attention&) const = default;
};

// The most elements in a group of Quantize, which is one AVX-512 register of bytes, and the fewest.
constexpr int kMaxGroup = 64;
constexpr int kMinGroup = 16;

// (F32 [..., g]) -> (codes I8 [..., g], scale F32 [...], the sum of the codes I32 [...]), where g is a power of two.
//
// codes * scale approximates each group times the matrix R / g. Column p of R is row p % 4 * (g / 4) + p / 4 of
// Sylvester's Hadamard matrix, with the signs of `rotation_negates`. That rotation spreads an outlier over its group.
// The scale is NaN if the group holds a NaN or an infinity.
//
// The codes are *limited*: for p a multiple of 2 below g / 2, the positive ones among p, p + 1, p + g / 2 and
// p + g / 2 + 1 add up to at most 128, and so do the negative ones. So four products with unsigned bytes can be summed
// in 16 bits.
struct Quantize {
  bool operator==(const Quantize&) const = default;
};

// Whether Quantize negates element k of a group before its Hadamard transform. The signs form a bent function, so that
// a constant group, which the transform alone would gather in one place, is spread out too.
constexpr bool rotation_negates(int k) {
  return std::popcount(static_cast<unsigned>(k & (k >> 1) & 0b010101)) % 2 == 1;
}

// The columns of a quantised weight that are interleaved in memory. A cache line holds four bytes of each.
constexpr int kStripColumns = 16;

// (codes I8 [outer..., groups..., g], weights U8 [outer..., groups..., g * bits / 8], sums I32 [outer..., groups...],
// code scales F32 [the same], weight scales F32 [the same]) -> F32 [outer...]: over all groups, the sum of the scaled
// products of codes and weights. The codes are limited, and `sums` has their sums, as from Quantize. A weight is its
// unsigned value less 2^(bits - 1). With 4 bits, the low halves of a group's bytes come first, and then the high
// halves.
//
// Without the scales, the codes may be any bytes, and the result is the exact I32 sum.
struct QuantizedDot {
  int bits = 8;
  int group_axes = 1;
  std::optional<Tile> tile = std::nullopt;  // The weights change along the last outer axis, and the codes do not.
  bool operator==(const QuantizedDot&) const = default;
};

// A call of cuBLASLt, cuDNN or the runtime, with the operands and results that its routine lists. On a GPU, only a
// batch or the rows or columns of a Matmul's result may be empty.
using Library = LibraryFunction;

// (index, operands...) -> what region number `index`, a 0-d I64 in range, makes of the operands. No other region runs.
struct Branch {
  bool operator==(const Branch&) const = default;
};

// (go, state..., operands...) -> the last state. While `go`, a 0-d Bool, holds, the one region takes the state and the
// operands, and returns the next `go` and state. No region of a Branch or Loop holds a Place, Alias, Write or Call.
struct Loop {
  bool operator==(const Loop&) const = default;
};

// (source) -> the same tensor, kept in memory with element d at `address`(d). No two elements share an address.
struct Pack {
  Expr address;
  bool operator==(const Pack&) const = default;
};

// (source) -> a new tensor of the host's, with the strides of the result's type, which do not overlap.
struct Place {
  bool operator==(const Place&) const = default;
};

// (host tensor) -> a view of the host's that shares its memory, `byte_offset` from its first element. It is only
// returned or given to Calls; kernels never read it.
struct Alias {
  Expr byte_offset;
  bool operator==(const Alias&) const = default;
};

// (input, value) -> (). Overwrites an input tensor. Every op sees the inputs as they were on entry.
struct Write {
  bool operator==(const Write&) const = default;
};

// (a 0-d I64) -> (). From here on, `size` equals the operand, and `fault` is raised if it cannot. It is a lone size
// that no earlier op uses, or any size for a Number input, or a constant, to run the operand's checks. A region may
// hold only the last kind.
struct ReadSize {
  Expr size;
  Fault fault;
  bool operator==(const ReadSize&) const = default;
};

// () -> (). Raises `fault` if `margin`, an expression of sizes, is negative. Later ops may rely on that.
struct Require {
  Expr margin;
  Fault fault;
  bool operator==(const Require&) const = default;
};

// What ranks exchange. Where a tensor has one part for each rank, the parts lie end to end.
enum class Pattern : uint8_t {
  AllReduce,
  Reduce,
  Broadcast,
  AllGather,
  Gather,
  ReduceScatter,
  Scatter,
  AllToAll,
  Barrier
};

// (a Place that nothing else uses) -> a tensor of the host's that is in flight, which only one Wait uses. Both are
// row-major. It starts a collective, which other ranks count on: it is never dead, and never merged with an equal one.
struct Start {
  Pattern pattern = Pattern::AllReduce;
  std::string group;  // How the host knows the process group.
  int ranks = 1;
  std::string reduction;
  int root = 0;  // A rank within the group.
  // Collectives are numbered in the order in which the program wrote them. A bucket has several, side by side in each
  // rank's part, and `counts` has their elements there. For AllToAll, those sent to each rank and then those received.
  std::vector<int> members;
  std::vector<Expr> counts;
  bool pinned = false;  // It stays where it is, and so does its Wait.
  bool operator==(const Start&) const = default;
};

// (the result of a Start) -> the same tensor, once it has arrived. No region holds either.
struct Wait {
  bool operator==(const Wait&) const = default;
};

// An argument of a Call. Memory formats, layouts and devices are strings. An Expr depends on sizes.
struct Argument {
  struct Operand {
    int position = 0;
    bool operator==(const Operand&) const = default;
  };
  struct Region {
    int position = 0;
    bool operator==(const Region&) const = default;
  };
  struct Complex {
    double real = 0;
    double imag = 0;
    bool operator==(const Complex&) const = default;
  };
  std::variant<std::monostate, bool, int64_t, double, std::string, DType, Operand, Region, std::vector<Argument>, Expr,
               Complex>
      value;
  bool operator==(const Argument&) const = default;
};

struct NamedArgument {
  std::string name;
  Argument argument;
  bool operator==(const NamedArgument&) const = default;
};

// A PyTorch operator by name, such as "aten.add.Tensor", with every argument of its schema. Its results' types carry
// eager's strides. src/aten rewrites Calls as primitives, all but the opaque ones, which the host runs in eager on
// operands that it holds. A Call with a region means what the region computes from the Call's operands,
// unless it is of a higher-order operator, which schema.h describes.
struct Call {
  std::string name;
  std::vector<NamedArgument> arguments;
  std::vector<int> aliases;  // For each result, the operand whose memory it shares in eager, or -1.
  int64_t id = 0;            // How the host knows this call.
  bool opaque = false;
  bool effectful = false;  // It draws random numbers or has side effects, so it keeps its order and is never dead.
  bool operator==(const Call&) const = default;
};

using Kind = std::variant<Constant, Iota, Random, Elementwise, Check, View, Pad, Concat, Reduce, Scan, Sort, Search,
                          Gather, Scatter, Matmul, Convolution, Attention, Pack, Place, Alias, Write, Call, Undefined,
                          Branch, Loop, ReadSize, Require, Library, Start, Wait, Quantize, QuantizedDot, Codelet>;

}  // namespace spotweld::op
