// How the runtime calls a CPU kernel, and what a kernel may call back.
#pragma once

#include <cstdint>

namespace spotweld {

// The C library's functions that kernels call for rare cases, each on doubles.
// clang-format off
#define SPOTWELD_UNARY_ROUTINES(X) \
  X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh) X(atanh) \
  X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(erf) X(erfc) X(lgamma)
// clang-format on
#define SPOTWELD_BINARY_ROUTINES(X) X(pow) X(fmod) X(atan2) X(hypot)

// Positions in the table of routines. A unary one is double(double), and a binary one double(double, double).
// A sort is void(SortItem* items, int64_t length, int64_t count), and puts the smallest keys first.
enum class Routine : uint8_t {
  stable_sort,   // `items` is followed by room for as many again.
  top_sorted,    // The first `count` items, with ties as in eager's topk.
  top_unsorted,  //
#define SPOTWELD_NAME(name) name,
  SPOTWELD_UNARY_ROUTINES(SPOTWELD_NAME) SPOTWELD_BINARY_ROUTINES(SPOTWELD_NAME)
#undef SPOTWELD_NAME
};

struct SortItem {
  int64_t key;
  int64_t position;
};

constexpr int64_t kBufferAlignment = 64;  // Bytes: a cache line. Holds for arenas and scratch, not for host tensors.

// Runs tasks [begin, end), with begin < end. `scratch` belongs to the calling thread. Returns 0, or 1 plus the number
// of a fault that it met; it touches no memory out of bounds either way. If `resumes` is not 0, `scratch` is as an
// earlier call in this launch left it.
using KernelFunction = int32_t (*)(void* const* buffers, int64_t begin, int64_t end, void* scratch,
                                   const void* const* routines, int64_t resumes);

}  // namespace spotweld
