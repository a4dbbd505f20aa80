// The grouped product of a mixture of experts: consecutive runs of rows, each times a matrix of its own.
//
// Each run is padded to whole blocks of rows. That makes it a batch of products with matrices that data chooses, which
// the back end reads in place. So an expert that has no rows is never read.
#include <algorithm>
#include <cmath>

#include "aten/rules.h"
#include "aten/selection.h"

namespace spotweld::aten {
namespace {

constexpr int64_t kBlockMultiple = 8;  // Rows: a vector of AVX2.
constexpr int64_t kMaxBlockRows = 64;
constexpr double kRowsPerRead = 8;  // Reading a matrix from memory takes about as long as multiplying so many rows.

// Larger blocks read each matrix fewer times, and smaller ones have less padding. This height balances the two.
int64_t block_rows(const Expr& rows, const Expr& groups) {
  if (always_at_most(rows, groups)) return 1;
  const double each = static_cast<double>(likely_extent(rows)) / static_cast<double>(likely_extent(groups));
  const int64_t multiples = std::llround(std::sqrt(kRowsPerRead * each) / kBlockMultiple);
  return std::clamp(multiples * kBlockMultiple, kBlockMultiple, kMaxBlockRows);
}

Tensor slices(const Tensor& source, const Tensor& index) {
  return gather(source, slices_along(source.shape(), 0, index));
}

// x [rows, k] and matrices [groups, k, n]. Group g ends at row offsets[g], and rows after the last group give zeros.
Tensor grouped_product(const Tensor& x, const Tensor& matrices, const Tensor& offsets) {
  Builder& builder = x.builder();
  const Expr rows = x.size(0);
  const Expr groups = matrices.size(0);
  const auto shifted = [&](const Tensor& list) { return list.pad(0, 1, -1, Scalar::of_int(DType::I64, 0)); };
  const Tensor given = offsets.to(DType::I64);
  const Tensor ends = minimum(check(given, shifted(given) <= given, ErrorKind::Runtime,
                                    "the offsets of a grouped product must not be negative or decrease"),
                              size_like(given, rows));
  const Tensor row = arange(builder, rows);
  const Tensor group_of_row = search(ends, row, /*right=*/true);
  const Tensor in_a_group = (group_of_row < size_like(given, groups)).unsqueeze(1);
  const int64_t height = block_rows(rows, groups);
  if (height == 1) return where(in_a_group, matmul(x.unsqueeze(1), slices(matrices, group_of_row)).select(1, 0), 0);

  const Tensor blocks_of_group = elementwise(Arith::TruncDiv, {ends - shifted(ends) + (height - 1), height});
  const Tensor block_ends = accumulate(op::Reduction::Sum, blocks_of_group, 0);
  const Tensor padding_before = (block_ends - blocks_of_group) * height - shifted(ends);
  const Expr most_blocks = floor_div(rows + min(rows, groups) * (height - 1), height);
  const Tensor block = arange(builder, most_blocks);
  // Blocks that are left over repeat the last group, whose matrix has just been read.
  const Tensor group_of_block = search(block_ends, minimum(block, block_ends.select(0, groups - 1) - 1), true);
  const Tensor first_row = block * height - slices(padding_before, group_of_block);
  const Tensor padded =
      matmul(slices(x, first_row.unsqueeze(1) + arange(builder, height)), slices(matrices, group_of_block));
  const Tensor slot = row + slices(padding_before, group_of_row);
  return where(in_a_group, slices(padded.reshape({most_blocks * height, matrices.size(2)}), slot), 0);
}

Tensor grouped_call(const Arguments& args, const Tensor& x, const Tensor& matrices) {
  require_float(x);
  require_same_dtype(x, matrices);
  if (x.rank() == 3 && matrices.rank() == 3 && !args.has("offs")) return matmul(x, matrices);
  if (x.rank() != 2 || matrices.rank() != 3 || !args.has("offs") || matrices.size(0).range().lo <= 0)
    fail(ErrorKind::Unsupported, "only rows can be grouped, over a stack of matrices");
  if (args.results()[0].device.kind != Device::Kind::Cpu)
    fail(ErrorKind::Unsupported, "a grouped product compiles only for the CPU");
  return grouped_product(x, matrices, args.tensor("offs"));
}

}  // namespace

void add_grouped_rules(Rules& rules) {
  rules.add("_grouped_mm", [](const Arguments& args) {
    if (args.has("bias")) fail(ErrorKind::Unsupported, "eager has no bias in this kernel");
    return grouped_call(args, args.self(), args.tensor("mat2"));
  });
  rules.add("transformers.grouped_mm_fallback.default",
            [](const Arguments& args) { return grouped_call(args, args.tensor("input"), args.tensor("weight")); });
}

}  // namespace spotweld::aten
