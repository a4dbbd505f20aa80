#include "runtime/builtins.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "linalg/elimination.h"
#include "linalg/products.h"
#include "linalg/reflections.h"
#include "linalg/spectra.h"
#include "plan/builtin_call.h"

namespace spotweld::runtime {
namespace {

using linalg::Matrix;

constexpr size_t kMaxBuiltinTensors = 5;
// Threads take whole matrices if there are so many, or if each has so few elements that sharing it would not pay.
constexpr int64_t kManyMatrices = 16;
constexpr int64_t kMinSharedElements = 256 * 256;

struct MatrixBatch {
  void* data = nullptr;
  int64_t stride = 0;
  Matrix<std::byte> layout;
};

// One matrix of each batch.
template <class T>
struct Problem {
  std::span<const MatrixBatch> batches;
  int64_t position;
  std::span<const int64_t> options;
  linalg::Threads& threads;

  template <class Element = T>
  Matrix<Element> at(size_t k) const {
    const auto& [data, stride, layout] = batches[k];
    return {static_cast<Element*>(data) + (layout.empty() ? 0 : position * stride), layout.rows, layout.columns,
            layout.row_stride, layout.column_stride};
  }
  Matrix<int32_t> integers(size_t k) const { return at<int32_t>(k); }
  // A result that starts as an operand.
  Matrix<T> copied(size_t operand, size_t result) const {
    linalg::copy(at(operand), at(result), threads);
    return at(result);
  }
  bool flag(size_t k) const { return options[k] != 0; }
  void report(int32_t info) const { integers(batches.size() - 1)(0) = info; }
};

template <class T>
struct Builtin {
  std::string_view name;
  std::string_view operands;  // For each, f for the call's float dtype or i for I32.
  std::string_view results;
  size_t options;
  void (*run)(const Problem<T>&);
};

template <class T>
constexpr auto kBuiltins = std::to_array<Builtin<T>>({
    {"cholesky", "f", "fi", 0, [](const Problem<T>& p) { p.report(factor_cholesky(p.copied(0, 1), p.threads)); }},
    {"lu", "f", "fii", 0, [](const Problem<T>& p) { p.report(factor_lu(p.copied(0, 1), p.integers(2), p.threads)); }},
    {"lu_solve", "fif", "f", 1,
     [](const Problem<T>& p) { solve_lu(p.at(0), p.integers(1), p.flag(0), p.copied(2, 3), p.threads); }},
    {"pivoted_rows", "i", "i", 0,
     [](const Problem<T>& p) {
       const Matrix<int32_t> rows = p.integers(1);
       for (int32_t k = 0; k < rows.rows; ++k) rows(k) = k;
       swap_rows(rows, p.integers(0), false, p.threads);
     }},
    {"solve_triangular", "ff", "f", 2,
     [](const Problem<T>& p) { solve_triangular(p.at(0), {p.flag(0), p.flag(1)}, p.copied(1, 2), p.threads); }},
    {"ldl", "f", "fii", 0, [](const Problem<T>& p) { p.report(factor_ldl(p.copied(0, 1), p.integers(2), p.threads)); }},
    {"ldl_solve", "fif", "fi", 0,
     [](const Problem<T>& p) { p.report(!solve_ldl(p.at(0), p.integers(1), p.copied(2, 3), p.threads)); }},
    {"qr", "f", "ff", 0, [](const Problem<T>& p) { factor_qr(p.copied(0, 1), p.at(2), p.threads); }},
    {"form_q", "ff", "f", 0, [](const Problem<T>& p) { form_q(p.at(0), p.at(1), p.at(2), p.threads); }},
    {"apply_q", "fff", "f", 1,
     [](const Problem<T>& p) { apply_q(p.at(0), p.at(1), p.flag(0), p.copied(2, 3), p.threads); }},
    {"eigh", "f", "ffi", 1,
     [](const Problem<T>& p) { p.report(!find_eigenvalues(p.at(0), p.flag(0), p.at(1), p.at(2), p.threads)); }},
    {"eigvalsh", "f", "fi", 1,
     [](const Problem<T>& p) { p.report(!find_eigenvalues(p.at(0), p.flag(0), p.at(1), {}, p.threads)); }},
    {"svd", "f", "fffi", 0,
     [](const Problem<T>& p) { p.report(!find_singular_values(p.at(0), p.at(1), p.at(2), p.at(3), p.threads)); }},
    {"svdvals", "f", "fi", 0,
     [](const Problem<T>& p) { p.report(!find_singular_values(p.at(0), p.at(1), {}, {}, p.threads)); }},
});

template <class T>
const Builtin<T>& builtin_named(std::string_view name) {
  const auto found = std::ranges::find(kBuiltins<T>, name, &Builtin<T>::name);
  if (found != kBuiltins<T>.end()) return *found;
  fail(ErrorKind::Unsupported, "it calls the builtin {}, which this version of Spotweld does not have", name);
}

template <class T>
void call_on_each(const CompiledKernel& kernel, std::span<void* const> buffers, const Sizes& sizes,
                  linalg::Threads& threads) {
  const Builtin<T>& builtin = builtin_named<T>(kernel.name);
  const BuiltinCall& call = *kernel.builtin;
  const int64_t count = sizes(call.operands[0].shape[0]);
  if (count == 0) return;
  std::array<MatrixBatch, kMaxBuiltinTensors> batches;
  int64_t elements = 0;
  for (size_t k = 0; k < call.operands.size(); ++k) {
    const auto& [dtype, shape, strides, offset] = call.operands[k];
    Matrix<std::byte> layout{nullptr, sizes(shape[1]), sizes(shape[2]), sizes(strides[1]), sizes(strides[2])};
    if (k >= builtin.operands.size()) layout = {nullptr, layout.columns, layout.rows, 1, layout.columns};
    const int64_t bytes = layout.empty() ? 0 : sizes(offset) * byte_size(dtype);
    batches[k] = {static_cast<std::byte*>(buffers[k]) + bytes, sizes(strides[0]), layout};
    elements = std::max(elements, layout.rows * layout.columns);
  }
  const auto solve = [&](int64_t position, linalg::Threads& helpers) {
    builtin.run({std::span(batches).first(call.operands.size()), position, call.options, helpers});
  };
  if (count == 1 || (count < kManyMatrices && elements >= kMinSharedElements)) {
    for (int64_t position = 0; position < count; ++position) solve(position, threads);
    return;
  }
  const int64_t side = std::min(batches[0].layout.rows, batches[0].layout.columns);
  threads.for_each(count, count * (100 + elements * (20 + side / 8)), [&](int64_t position) {
    linalg::Threads alone;
    solve(position, alone);
  });
}

}  // namespace

void check_builtin(const CompiledKernel& kernel) {
  const Builtin<float>& builtin = builtin_named<float>(kernel.name);
  const auto& [options, operands] = *kernel.builtin;
  const std::string letters = std::string(builtin.operands).append(builtin.results);
  const auto fits = [&](char letter, const gpu::Operand& operand) {
    const DType real = operands[0].dtype == DType::F64 ? DType::F64 : DType::F32;
    return operand.dtype == (letter == 'i' ? DType::I32 : real) && operand.shape.size() == 3;
  };
  if (options.size() != builtin.options || !std::ranges::equal(letters, operands, fits)) {
    fail(ErrorKind::Value, "it calls the builtin {} with the wrong operands", kernel.name);
  }
}

void call_builtin(const CompiledKernel& kernel, std::span<void* const> buffers, const Sizes& sizes,
                  linalg::Threads& threads) {
  const bool is_double = kernel.builtin->operands[0].dtype == DType::F64;
  (is_double ? call_on_each<double> : call_on_each<float>)(kernel, buffers, sizes, threads);
}

}  // namespace spotweld::runtime
