// What one launch of a GPU plan does: a generated kernel, or a call of a library.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "index/shape.h"
#include "support/dtype.h"
#include "support/library_function.h"

namespace spotweld::gpu {

constexpr int kVectorAlignment = 16;   // Bytes: the most that a kernel or a library may ask of a pointer.
constexpr int kBufferAlignment = 256;  // Bytes, for arenas and scratch. cuBLASLt asks it of its workspace.
constexpr int kMaxThreads = 1024;      // In a block.
constexpr int kMaxParameters = 512;    // Of eight bytes each: the 4 KiB that every driver takes.

// Each fills the low bytes of an eight-byte slot.
struct Parameter {
  enum class Kind : uint8_t {
    Pointer,    // The address of `buffer`. The runtime lends a copy of a tensor that lacks the `alignment`.
    Value,      // The one element of `buffer`: a number, the seed, or a 0-d tensor in the CPU's memory.
    Size,       // `value`, as an int64.
    Scratch,    // The address of scratch_bytes that hold anything.
    Status,     // The address of two ints. At a fault the kernel stores FaultBase plus the fault's number in the first,
                // if that is 0, and traps unless the second is 0.
    FaultBase,  // A positive int.
  } kind = Kind::Pointer;
  int buffer = 0;  // A position in the launch's buffers.
  Expr value = 0;
  int alignment = 1;  // In bytes.
  bool written = false;
  bool operator==(const Parameter&) const = default;
};

struct Kernel {
  std::string entry;
  std::vector<uint8_t> cubin;  // For the plan's architecture.
  std::string ptx;             // For later ones, whose driver compiles it.
  Expr blocks = 1;             // With none, nothing is launched.
  int threads = 1;
  Expr scratch_bytes = 0;
  std::vector<Parameter> parameters = {};
  bool operator==(const Kernel&) const = default;
};

// Where a library finds a tensor in a buffer, in elements.
struct Operand {
  DType dtype = DType::F32;
  Shape shape = {};
  std::vector<Expr> strides = {};
  Expr offset = 0;
  bool operator==(const Operand&) const = default;
};

struct LibraryCall {
  LibraryFunction function;
  std::vector<Operand> operands;  // One for each of the launch's buffers. The results come last.
  bool operator==(const LibraryCall&) const = default;
};

struct Work {
  std::variant<Kernel, LibraryCall> any;
  bool operator==(const Work&) const = default;
};

std::string to_string(const Work& work);
std::string to_string(const std::vector<Operand>& operands);
// Those that the runtime evaluates.
std::vector<Expr> expressions_of(const Work& work);
// The positions among the launch's buffers that are passed by value.
std::vector<int> passed_by_value(const Work& work);
// Throws an Internal error unless it can be launched on so many buffers.
void verify(const Work& work, size_t buffers);

}  // namespace spotweld::gpu
