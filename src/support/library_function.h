// What a GPU program leaves to cuBLASLt and cuDNN, and a CPU program to the runtime. Graphs, programs and plans
// describe it in the same words.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace spotweld {

// The operands are floats of one dtype, and so is the result unless it says otherwise.
enum class LibraryRoutine : uint8_t {
  // (a [batch, m, k], b [batch, k, n], maybe an addend [n] or [batch, m, n]) -> [batch, m, n]. Without an addend, the
  // result of half types may be F32.
  Matmul,
  Convolution,     // (input, weight) -> output, as in PyTorch, with two or three spatial dimensions.
  InputGradient,   // (output, weight) -> input: a convolution's gradient, or a transposed convolution.
  WeightGradient,  // (input, output) -> weight.
  // (q [b, h, m, d], k [b, g, n, d], v [b, g, n, e], maybe bias [b or 1, h or 1, m, n]) -> [b, h, m, e], and the F32
  // logarithm [b, h, m, 1] of each row's total weight. g divides h. A row that the bias hides altogether is arbitrary.
  Attention,
  // On a CPU, a function of the runtime's, by name: see runtime/builtins.h. It takes tensors of any dtypes and strides,
  // none of which is known to be empty, and fills row-major results.
  Builtin,
};

// In the order of the enumeration.
constexpr auto kRoutineNames = std::to_array<std::string_view>(
    {"matmul", "convolution", "input_gradient", "weight_gradient", "attention", "builtin"});

struct LibraryFunction {
  LibraryRoutine routine = LibraryRoutine::Matmul;
  std::vector<int64_t> stride = {};  // Of the three convolutions.
  std::vector<int64_t> dilation = {};
  std::vector<int64_t> padding = {};
  double scale = 1;     // Of Attention's scores, before the bias.
  bool causal = false;  // Query i sees the keys up to i.
  std::string builtin = {};
  std::vector<int64_t> options = {};  // Of a Builtin.

  std::string_view name() const { return is_builtin() ? builtin : kRoutineNames.at(static_cast<size_t>(routine)); }
  bool is_builtin() const { return routine == LibraryRoutine::Builtin; }
  bool convolves() const {
    return routine != LibraryRoutine::Matmul && routine != LibraryRoutine::Attention && !is_builtin();
  }
  size_t result_count() const { return routine == LibraryRoutine::Attention ? 2 : 1; }
  bool operator==(const LibraryFunction&) const = default;
};

// Which work may go to a library. Generated kernels do the rest.
struct Libraries {
  bool matmul = false;
  bool convolution = false;
  bool attention = false;
};

}  // namespace spotweld
