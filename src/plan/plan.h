// What the runtime executes: a flat list of steps over numbered buffers.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "index/shape.h"
#include "support/dtype.h"
#include "support/error.h"

namespace spotweld {
namespace gpu {
struct Work;
}
struct BuiltinCall;

enum class Storage : uint8_t {
  Tensor,    // A tensor of the host's: an argument, or made by an Allocate, Alias or Opaque step.
  Number,    // A number of the host's: an argument, or made by an Opaque step. Kernels see it as one element.
  Object,    // Anything else of the host's. Only Opaque steps use it.
  Seed,      // One I64, drawn from the host in each call.
  Arena,     // An intermediate, at `offset` in the call's arena.
  Prepared,  // A result of the prepare steps, at `offset` in memory that outlives the call.
  Sizes,     // The call's sizes: one I64 for each of Plan::sizes.
};

struct Buffer {
  Storage storage = Storage::Arena;
  DType dtype = DType::F32;
  Shape shape = {};                // Of a Tensor. For Arena and Prepared, the one number of elements.
  std::vector<Expr> strides = {};  // Of a Tensor, in elements.
  Expr offset = 0;                 // In bytes.
  std::string name = {};           // Of an argument, for errors.
  // Of a Number argument that sizes depend on: what it equals.
  std::optional<Expr> value = std::nullopt;
  bool on_host = false;  // Of a Tensor in a GPU plan: it has one element, in the CPU's memory.
};

// In a GPU plan, whether kernels take the buffer's one element as an argument.
inline bool is_in_host_memory(const Buffer& buffer) {
  return buffer.on_host || buffer.storage == Storage::Number || buffer.storage == Storage::Seed;
}

// A condition on sizes.
struct Guard {
  Expr margin;  // It holds where this is not negative.
  Fault fault;
};

// Machine code that needs no relocation, with its constants.
struct CodeImage {
  std::vector<uint8_t> bytes;  // To be loaded at a multiple of kBufferAlignment.
  int64_t entry = 0;           // The offset of the KernelFunction.
};

struct CompiledKernel {
  std::string name;
  CodeImage code;
  Expr tasks = 1;   // Independent units of work. How they are shared among threads never changes a result.
  Expr cycles = 0;  // A rough time for all tasks on one core, by which the runtime decides on threads.
  Expr scratch_bytes = 0;
  std::shared_ptr<const gpu::Work> gpu = {};        // In a GPU plan, this stands for all but the name.
  std::shared_ptr<const BuiltinCall> builtin = {};  // In a CPU plan, so may this.
  Expr grain = 1;  // Each run of this many tasks is faster in one call than in several.
};

namespace step {

struct Launch {
  int kernel = 0;
  std::vector<int> buffers;
  std::vector<Fault> faults;
  std::vector<int> written = {};  // The inputs among its buffers that it overwrites.
};

// Has the host make the tensor, uninitialised.
struct Allocate {
  int buffer = 0;
};

// Has the host make a view of the tensor `base`, starting `byte_offset` from its first element.
struct Alias {
  int buffer = 0;
  int base = 0;
  Expr byte_offset;
};

// Has the host run the graph's opaque Call with this id. All its buffers are the host's.
struct Opaque {
  int64_t id = 0;
  std::string name;
  std::vector<int> operands;
  std::vector<int> results;
};

// Drops the call's reference to something of the host's that is no longer needed.
struct Release {
  int buffer = 0;
};

// Sets a size to the first element of an I64 buffer, and raises `fault` if that is outside the size's range.
struct ReadSize {
  int size = 0;
  int buffer = 0;
  Fault fault;
};

// Checks sizes that were read from data.
using Require = Guard;

// Goes on at targets[n], where n is the Bool or I64 in the arena buffer `selector`, or at the last target if there is
// no such selector or target. Only launches and jumps lie between a jump and its targets.
struct Jump {
  int selector = -1;
  std::vector<int> targets = {};  // Positions among the steps, or their end.
};

// Has the host start a collective, or a bucket of them, which sends `source` and fills `target`. They are dense tensors
// of the host's, and may be one. Nothing else touches `target` until its Wait, and `source` is not used again.
struct Start {
  std::string name;
  std::vector<int> members;  // The collectives, numbered in the order in which the program wrote them.
  std::vector<Expr> counts;  // As in op::Start.
  int source = 0;
  int target = 0;
};

struct Wait {
  int target = 0;
};

}  // namespace step

using Step = std::variant<step::Launch, step::Allocate, step::Alias, step::Opaque, step::Release, step::ReadSize,
                          step::Require, step::Jump, step::Start, step::Wait>;

// Its expressions are in the sizes s0, s1... Each is solved from the arguments' shapes, strides and values, or set by a
// ReadSize step. The arena depends only on the first kind, and the prepare steps on neither.
struct Plan {
  std::vector<Buffer> buffers;
  std::vector<int> inputs;   // One buffer for each input of the graph.
  std::vector<int> outputs;  // One for each output. All are the host's, and one may appear twice or be an input.
  std::vector<int> written;  // The inputs that steps overwrite.
  std::vector<CompiledKernel> kernels;
  std::vector<step::Launch> prepare;  // Run once. They use constant inputs, the arena and Prepared buffers.
  std::vector<Step> steps;            // Run in each call; the first fault ends it.
  Expr arena_bytes = 0;
  Expr prepare_arena_bytes = 0;  // The arena that the prepare steps need, which is dropped after them.
  Expr prepared_bytes = 0;
  std::vector<Var> sizes;     // Size n has the id n.
  std::vector<Guard> guards;  // On the sizes that the arguments give. They are checked before anything runs.
  int architecture = 0;       // Of the GPU that it runs on, as 90 for sm_90. It is 0 for the CPU.
};

std::string to_string(const Plan& plan);
// Throws an Internal error if a step names something that does not exist or is not alive, or a buffer leaves its arena.
void verify(const Plan& plan);

}  // namespace spotweld
