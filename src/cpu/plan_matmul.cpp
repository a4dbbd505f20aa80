// Chooses a matmul's orientation, its tile and what to pack.
//
// A tile reads one operand as vectors, which must be packed into panels, and the other one element at a time, in any
// layout. Packing the smaller operand is cheaper, so a linear layer usually packs its activations and reads its weights
// where they lie. Its result then comes out transposed, and stays so for as long as its consumers let it.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "cpu/amx.h"
#include "cpu/blocking.h"
#include "cpu/packing.h"
#include "cpu/panels.h"
#include "cpu/tile.h"
#include "graph/dequantized.h"
#include "graph/repeats.h"

namespace spotweld::cpu {
namespace {

constexpr double kPackCyclesPerVector = 8;  // A read from the last-level cache, a transpose and a write.
constexpr int64_t kCacheLineBytes = 64;
constexpr int64_t kFarStrideBytes = 1024;
constexpr double kFarStrideCost = 1.3;        // GPT-2 measured 1.1 on Zen 5, and loses more on older cores.
constexpr double kAmxProductsPerCycle = 256;  // Half of its peak, as on Emerald Rapids.
constexpr int64_t kMinTiledProducts = 512;    // Below this, a plain reduction has less code and is no slower.
// Sequential reads that one core's prefetchers follow at once. From memory, eight measured 1.3 times as fast as one.
constexpr int64_t kStreams = 8;
constexpr int64_t kStreamMultiple = 16;  // Elements: whole vectors on every target.
constexpr int64_t kMaxInterleave = 4;    // Elements: the shortest vector of any target.
// Adding up the sums takes a kernel, which a shorter depth does not repay, nor do more columns.
constexpr int64_t kMinInterleavedDepth = 256;
constexpr int64_t kMaxInterleavedHalfColumns = 12;
constexpr double kMinInterleaveGain = 1.25;

// A product whose first operand is [batch..., rows, depth] and second [batch..., depth, columns].
struct Product {
  Value first;
  Value second;
  std::optional<op::Tile> tile = std::nullopt;
  bool packs_first = false;
  bool packs_second = false;
  bool second_is_constant = false;
  double cycles = 0;
  bool in_pairs = false;
  int64_t interleave = 1;  // Steps of the depth that share a vector.
};

// Few columns leave lanes empty, as a short prompt's tokens do. If the first operand runs along the depth, neighbouring
// steps of it fill them: a tile broadcasts that many of its elements at once, and their sums are added at the end.
int64_t choose_interleave(const Graph& graph, Value first, const LayoutGuess& layout, const Expr& columns,
                          const Target& target) {
  const Type& type = graph.type(first);
  const Expr& depth = type.shape.back();
  if (arithmetic_type(type.dtype) != DType::F32 || !layout.exact || layout.stride(type.rank() - 1) != 1 ||
      !layout.is_regular(type.rank()) || !columns.is_constant() || !depth.is_constant() ||
      depth.value() < kMinInterleavedDepth) {
    return 1;
  }
  const int64_t lanes = target.vector_bytes() / 4;
  // Half types take up to a whole vector of steps, since widening fewer costs as much.
  if (is_half(type.dtype)) {
    const Pairs pairs =
        choose_pairs(type.dtype, ample_extent(type.shape.end()[-2]), columns.value(), depth.value(), target, true);
    return pairs == Pairs::None && columns.value() <= kMaxInterleavedHalfColumns ? std::gcd(depth.value(), lanes) : 1;
  }
  const auto vectors = [&](int64_t steps) {
    return static_cast<double>(ceil_div(columns * steps, lanes).value()) / static_cast<double>(steps);
  };
  int64_t steps = 1;
  while (steps < kMaxInterleave && mod(depth, 2 * steps) == 0 &&
         vectors(2 * steps) * kMinInterleaveGain < vectors(steps))
    steps *= 2;
  return steps;
}

// Along columns, or along the depth if a task copies it to pairs anyway. Frozen weights are cheaper to read packed.
bool can_read_in_place(const LayoutGuess& second, int rank) {
  return second.exact && !second.constant && second.is_regular(rank) &&
         (second.stride(rank - 1) == 1 || second.stride(rank - 2) == 1);
}

Product plan_for_amx(const Graph& graph, const Product& operands, const LayoutGuess& a, const LayoutGuess& b,
                     const Target& target, bool second_is_stored) {
  const Shape& shape = graph.type(operands.second).shape;
  const int rank = static_cast<int>(shape.size());
  const int64_t rows = ample_extent(graph.type(operands.first).shape[rank - 2]);
  const int64_t columns = ample_extent(shape.back());
  const auto padded = [](int64_t length) {
    return static_cast<double>(ceil_div(length, amx::kRows).value() * amx::kRows);
  };
  const auto packing = [&](int64_t length) {
    return kPackCyclesPerVector * static_cast<double>(4 * length) / target.vector_bytes();
  };
  const bool along_columns = b.stride(rank - 1) == 1;
  const bool in_place = can_read_in_place(b, rank);
  Product product = operands;
  product.tile = choose_tile(rows, std::min<int64_t>(columns, Amx::kSide), DType::F32, 0, target,
                             second_is_stored ? stored_panel_width(DType::BF16) : 1)
                     .tile;
  product.packs_first = !a.is_regular(rank) || a.stride(rank - 1) != 1;
  product.packs_second = !in_place && !second_is_stored;
  product.in_pairs = true;
  product.cycles = static_cast<double>(ample_extent(shape[rank - 2])) *
                   (padded(rows) * padded(columns) / kAmxProductsPerCycle +
                    (product.packs_first && !a.constant ? packing(rows) : 0) +
                    (in_place || b.constant || along_columns ? 0 : packing(columns)));
  return product;
}

Product plan_product(const Graph& graph, LayoutGuesser& layouts, Value first, Value second, const Target& target,
                     bool second_is_stored = false) {
  const Type& type = graph.type(second);
  const int last = type.rank() - 1;
  const int64_t rows = ample_extent(graph.type(first).shape[last - 1]);
  const DType dtype = arithmetic_type(type.dtype);
  const LayoutGuess a = layouts.guess(graph, first);
  const LayoutGuess b = layouts.guess(graph, second);
  const int64_t interleave =
      a.constant || b.constant ? 1 : choose_interleave(graph, first, a, type.shape[last], target);
  const int64_t depth = ample_extent(type.shape[last - 1]) / interleave;
  const int64_t columns = ample_extent(type.shape[last]) * interleave;
  const bool is_readable = can_read_in_place(b, type.rank());
  const bool along_depth = is_readable && b.stride(last) != 1;
  const Pairs pairs =
      interleave > 1 ? Pairs::None : choose_pairs(type.dtype, rows, columns, depth, target, along_depth);
  if (pairs == Pairs::Amx) return plan_for_amx(graph, {first, second}, a, b, target, second_is_stored);
  const int64_t row_stride = a.stride(last - 1).value_or(depth) * byte_size(type.dtype);
  // The run may have few columns. A tile of two vectors is as fast as a wider one, and high enough to do well on one.
  // With AVX2, a wider tile would also leave no register to widen half types in.
  const bool is_cramped = is_half(type.dtype) && b.constant && target.isa == Isa::Avx2;
  const int64_t widest = type.shape[last].is_constant() && !is_cramped
                             ? columns
                             : std::min<int64_t>(columns, 2 * target.vector_bytes() / byte_size(dtype));
  TileChoice choice =
      choose_tile(rows, widest, dtype, row_stride, target, second_is_stored ? stored_panel_width(dtype) : 1);
  choice.cycles *= static_cast<double>(columns) / static_cast<double>(widest);
  // Weights whose every step along the depth is another page stream badly, and frozen ones could be panels instead.
  if (a.constant && a.stride(last).value_or(0) * byte_size(type.dtype) >= kFarStrideBytes)
    choice.cycles *= kFarStrideCost;
  // Packing costs more than it saves if few tiles would read the result.
  const bool has_few_readers = rows <= int64_t{2} * choice.tile.rows || columns <= choice.tile.lanes;
  const bool in_place = along_depth ? pairs != Pairs::None && !graph.type(first).shape[last - 1].is_constant()
                                    : is_readable && interleave == 1 && has_few_readers;
  // A computed operand that runs along the columns already is written straight into its panels.
  const bool free = in_place || b.constant || (!b.exact && b.stride(last) == 1);
  // A step along the depth that sizes decide could land on another page each time, for every panel.
  const bool turns_first =
      b.constant && !a.constant && !graph.type(first).shape[last - 1].is_constant() && a.stride(last) != 1;
  const double vectors = static_cast<double>(columns * byte_size(dtype)) / target.vector_bytes();
  // Pairs of BF16 lie along the depth.
  const bool pairs_first = pairs != Pairs::None && a.stride(last) != 1;
  if (pairs != Pairs::None) choice.cycles /= 2;
  if (pairs_first && !a.constant)
    choice.cycles += kPackCyclesPerVector * static_cast<double>(rows * byte_size(dtype)) / target.vector_bytes();
  return {first,
          second,
          choice.tile,
          !a.is_regular(type.rank()) || turns_first || pairs_first,
          !in_place && !second_is_stored,
          b.constant,
          static_cast<double>(depth) * (choice.cycles + (free ? 0 : kPackCyclesPerVector * vectors)),
          pairs != Pairs::None,
          interleave};
}

// [batch..., depth, columns] as [batch..., depth / steps, columns * steps].
Value interleaved(Builder& builder, Value matrix, int64_t steps) {
  Shape shape = builder.shape(matrix);
  shape.end()[-2] = floor_div(shape.end()[-2], steps);
  shape.back() = shape.back() * steps;
  Coords map = dims_of(shape);
  map.end()[-2] = map.end()[-2] * steps + mod(map.back(), steps);
  map.back() = floor_div(map.back(), steps);
  return builder.view(matrix, shape, std::move(map));
}

Value build_product(Builder& builder, Product product) {
  const int64_t steps = product.interleave;
  Shape shape = builder.shape(product.first);
  const int rank = static_cast<int>(shape.size());
  if (steps > 1) product.second = interleaved(builder, product.second, steps);
  shape.back() = floor_div(shape.back(), steps);
  shape.insert(shape.end() - 1, builder.shape(product.second).back());
  if (product.packs_first)
    product.first = pack_dense(builder, without_repeats(builder, product.first), sequence(0, rank));
  if (product.packs_second) {
    // Weights that are packed once stay narrow in memory, and are widened in registers.
    const Value distinct = without_repeats(builder, product.second);
    const bool stays_narrow = product.second_is_constant || product.in_pairs;
    product.second =
        pack_panels(builder, stays_narrow ? distinct : widen(builder, distinct), rank - 2, product.tile.value().lanes);
  }
  const Coords dims = dims_of(shape);
  const auto spread = [&](Value operand, const Expr& second_last, const Expr& last) {
    const Shape own = builder.shape(operand);
    Coords map;
    for (int dim = 0; dim + 2 < rank; ++dim) map.push_back(own[dim] == 1 ? 0 : dims[dim]);
    map.insert(map.end(), {second_last, last});
    return widen(builder, builder.view(operand, shape, std::move(map)));
  };
  const Value first = spread(product.first, dims[rank - 2], dims[rank] * steps + mod(dims[rank - 1], steps));
  const Value sums = builder.dot(first, spread(product.second, dims[rank], dims[rank - 1]), {rank}, product.tile);
  if (steps == 1) return sums;
  shape.end()[-2] = floor_div(shape.end()[-2], steps);
  shape.back() = steps;
  return builder.reduce(op::Reduction::Sum, builder.reshape(sums, shape), {rank});
}

// A frozen matrix, as [rows, depth], that a vector multiplies. It is read once, so memory's speed is the limit: each
// row is cut into parts that lie far apart, each behind the same part of the row before.
Value pack_streams(Builder& builder, Value matrix) {
  const Shape shape = builder.shape(matrix);
  const Coords dims = dims_of(shape);
  const bool even = mod(shape[1], kStreams * kStreamMultiple) == 0;
  const Expr part = even ? floor_div(shape[1], kStreams) : shape[1];
  return builder.pack(matrix, (floor_div(dims[1], part) * shape[0] + dims[0]) * part + mod(dims[1], part));
}

// Rows that are a multiple of a page apart share one set of the first-level cache, where a tile's rows and the panel
// push each other out. A computed operand is written with a cache line between its rows instead, which costs nothing.
Value spread_over_sets(Builder& builder, LayoutGuesser& layouts, Value matrix) {
  const Shape shape = builder.shape(matrix);
  const int64_t element = byte_size(builder.dtype(matrix));
  const LayoutGuess guess = layouts.guess(builder.graph(), matrix);
  const int last = static_cast<int>(shape.size()) - 1;
  if (guess.exact || guess.stride(last) != 1 || mod(shape[last] * element, kCacheWayBytes) != 0) return matrix;
  const Value distinct = without_repeats(builder, matrix);
  Shape padded = builder.shape(distinct);
  const Coords dims = dims_of(padded);
  padded.back() = padded.back() + kCacheLineBytes / element;
  return builder.broadcast(builder.pack(distinct, linearize(dims, padded)), shape);
}

bool is_large_frozen_matrix(const Graph& graph, LayoutGuesser& layouts, Value value, const Target& target) {
  const Type& type = graph.type(value);
  const Expr bytes = element_count(type.shape) * byte_size(type.dtype);
  return type.rank() == 2 && bytes.is_constant() && bytes.value() > target.l2_bytes &&
         std::ranges::count(type.shape, 1) == 0 && layouts.guess(graph, value).constant;
}

// Whether the bytes behind a quantised operand are neighbours along `dim`, or share a byte.
bool bytes_run_along(const Graph& graph, LayoutGuesser& layouts, const std::vector<Value>& steps, int dim) {
  Coords at(graph.type(steps.back()).rank(), 0);
  Coords next = at;
  next[dim] = 1;
  for (const Value step : steps | std::views::drop(1) | std::views::reverse) {
    const auto* view = graph.producer(step)->as<op::View>();
    if (view == nullptr) continue;
    at = substitute(view->map, VarKind::Dim, at);
    next = substitute(view->map, VarKind::Dim, next);
  }
  const Expr address = layouts.guess(graph, steps[0]).address;
  const Expr distance = substitute(address, VarKind::Dim, next) - substitute(address, VarKind::Dim, at);
  return distance == 0 || distance == 1;
}

// For weights `b` that were quantised elsewhere, and are never packed. If their bytes run along the depth, they are a
// tile's rows, which a task dequantises once for all its panels. Otherwise they are its panels.
std::optional<Value> plan_dequantizing(Builder& builder, LayoutGuesser& layouts, Value a, Value b,
                                       const Target& target) {
  const std::vector<Value> steps = dequantization_of(builder.graph(), b);
  const Shape shape = builder.shape(b);
  const int last = static_cast<int>(shape.size()) - 1;
  if (steps.empty() || !shape[last].is_constant() || !shape[last - 1].is_constant()) return std::nullopt;
  const int64_t rows = ample_extent(builder.shape(a)[last - 1]);
  if (bytes_run_along(builder.graph(), layouts, steps, last - 1)) {
    if (rows <= kMaxUntiledRows) return build_product(builder, {a, b});
    const Value weights = swap_last(builder, b);
    const Value activations = swap_last(builder, a);
    Product product = plan_product(builder.graph(), layouts, weights, activations, target);
    product.packs_first = false;
    return swap_last(builder, build_product(builder, product));
  }
  if (!bytes_run_along(builder.graph(), layouts, steps, last)) return std::nullopt;
  if (rows == 1) return build_product(builder, {a, b});
  const DType dtype = arithmetic_type(builder.dtype(b));
  op::Tile tile = choose_tile(rows, 2 * target.vector_bytes() / byte_size(dtype), dtype, 0, target).tile;
  // Unless a task dequantises whole panels, the tile leaves registers for the scales and their arithmetic.
  if (rows <= (kMinTilesToWidenPanels - 1) * tile.rows) tile.rows = std::min(tile.rows, target.vector_registers() / 4);
  return build_product(builder, {a, b, tile, !layouts.guess(builder.graph(), a).is_regular(last + 1)});
}

}  // namespace

Value plan_matmul(Builder& builder, LayoutGuesser& layouts, Value a, Value b, bool returned_along_rows,
                  const Target& target) {
  const Shape shape = builder.shape(a);
  const int last = static_cast<int>(shape.size()) - 1;
  const int64_t rows = ample_extent(shape[last - 1]);
  const int64_t depth = ample_extent(shape[last]);
  const int64_t columns = ample_extent(builder.shape(b).back());
  const bool is_untiled = !is_float(builder.dtype(a)) || std::min({rows, columns, depth}) == 1 ||
                          rows * columns * depth < kMinTiledProducts;
  if (std::min(columns, depth) > 1) {
    if (const auto product = plan_dequantizing(builder, layouts, a, b, target)) return *product;
  }
  if (std::min(rows, depth) > 1 && !dequantization_of(builder.graph(), a).empty() &&
      !layouts.guess(builder.graph(), b).constant) {
    const Value first = swap_last(builder, b);
    if (const auto product = plan_dequantizing(builder, layouts, first, swap_last(builder, a), target))
      return swap_last(builder, *product);
  }
  if (lies_in_stored_panels(builder.graph(), layouts, b, last)) {
    if (!is_untiled) a = spread_over_sets(builder, layouts, a);
    return build_product(builder,
                         is_untiled ? Product{a, b} : plan_product(builder.graph(), layouts, a, b, target, true));
  }
  if (lies_in_stored_panels(builder.graph(), layouts, a, last - 1)) {
    const Value first = swap_last(builder, b);
    return swap_last(builder, plan_matmul(builder, layouts, first, swap_last(builder, a), false, target));
  }
  if (rows == 1 && is_large_frozen_matrix(builder.graph(), layouts, b, target)) {
    b = swap_last(builder, pack_streams(builder, swap_last(builder, b)));
  } else if (columns == 1 && is_large_frozen_matrix(builder.graph(), layouts, a, target)) {
    a = pack_streams(builder, a);
  }
  if (is_untiled) return build_product(builder, {a, b});
  const Value b_transposed = swap_last(builder, b);
  const Value a_transposed = swap_last(builder, a);
  const Product direct = plan_product(builder.graph(), layouts, a, b, target);
  const Product swapped = plan_product(builder.graph(), layouts, b_transposed, a_transposed, target);
  // Lanes along weights that no call has to pack are always full, however few rows the run has.
  const bool is_ready = direct.second_is_constant || (direct.in_pairs && !direct.packs_second);
  if (is_ready && !shape[last - 1].is_constant() && columns >= direct.tile.value().lanes) {
    return build_product(builder, direct);
  }
  // A result that lies otherwise than the first operand may have to be turned back. One that the host takes must be,
  // in a kernel of its own, which measured at least twice the time of packing.
  const double turning = kPackCyclesPerVector * static_cast<double>(rows * columns * 4) / target.vector_bytes();
  const bool transposed = layouts.guess(builder.graph(), a).stride(last).value_or(2) > 1;
  const double share = returned_along_rows ? 2 : (transposed ? -0.5 : 0.5);
  if (direct.cycles <= swapped.cycles + share * turning) return build_product(builder, direct);
  return swap_last(builder, build_product(builder, swapped));
}

}  // namespace spotweld::cpu
