// One kernel's machine code under construction: typed vector values, memory access and loops, over LLVM's builder.
// This header keeps LLVM out of the files that schedule kernels and define math functions.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cpu/target.h"
#include "plan/abi.h"
#include "plan/plan.h"

namespace llvm {
class Value;
}

namespace spotweld::cpu {

class Function;

// `lanes` values of one dtype, where `lanes` is a power of two. One lane is a scalar, and operations broadcast it when
// it meets a vector. Bool lanes are masks; half types are carried as their bits.
struct Vec {
  Function* function = nullptr;
  llvm::Value* ir = nullptr;
  DType dtype = DType::I64;
  int lanes = 1;
  explicit operator bool() const { return ir != nullptr; }
};

// The address of an element. Nothing is assumed about alignment beyond the element's own.
struct Pointer {
  Function* function = nullptr;
  llvm::Value* ir = nullptr;
  DType dtype = DType::F32;
  bool read_only = false;  // Nothing writes through it while the kernel runs, so its loads may be hoisted.
};
Pointer operator+(const Pointer& base, const Vec& elements);  // A scalar I64.
Pointer operator+(const Pointer& base, int64_t elements);

// A value that changes across iterations. It lives in registers.
struct Variable {
  Vec slot;
  Vec get() const;
  void set(const Vec& value) const;  // Broadcasts a scalar.
};

// The body of a KernelFunction. In memory operations, `mask` is empty (every lane), a scalar or a vector, and lanes
// that are masked off touch no memory and load as zero.
class Function {
 public:
  explicit Function(const Target& target);
  ~Function();
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  const Target& target() const;
  Pointer buffer(int position, DType dtype, bool read_only);  // Valid everywhere in the function.
  Pointer scratch(int64_t byte_offset, DType dtype);
  Vec first_task();
  Vec end_task();
  Vec resumes();  // Whether the scratch memory is as an earlier call in this launch left it.

  Vec constant(Scalar value, int lanes = 1);
  Vec constants(std::span<const Scalar> lanes);
  Vec index(int64_t value) { return constant(Scalar::of_int(DType::I64, value)); }
  Vec ramp(DType dtype, int lanes);       // 0, 1, 2...
  Vec first_lanes(int count, int lanes);  // A constant mask.
  Variable variable(const Vec& initial);  // Set to `initial` at the current position.

  Vec load(const Pointer& from, int lanes, const Vec& mask = {});
  void store(const Pointer& to, const Vec& value, const Vec& mask = {});
  // `offsets` is I32 or I64, in elements. Lanes are stored in order.
  Vec gather(const Pointer& base, const Vec& offsets, const Vec& mask = {});
  void scatter(const Pointer& base, const Vec& offsets, const Vec& value, const Vec& mask = {});
  // A gather whose I32 offsets all lie in a readable table of `length` elements. Small tables are held in registers.
  Vec lookup(const Pointer& table, int64_t length, const Vec& offsets);
  // Whether `lookup` would do so. It then touches nothing outside the table, whatever the offsets.
  bool holds_in_registers(DType dtype, int64_t length, int lanes);
  void prefetch(const Pointer& address, int cache_level);  // 1 or 2. Any address is safe.
  void forget_loads();  // Later loads read memory again, and keep no earlier one's register alive. It emits no code.

  // Computes a value once, as the function begins. `make` may neither loop nor branch.
  Vec at_entry(const std::function<Vec()>& make);
  // Runs `body` for i = begin, begin + 1... below `end`, which are scalar I64s with begin < end.
  void loop(const Vec& begin, const Vec& end, const std::function<void(const Vec&)>& body);
  // Runs `body` if the scalar Bool holds. A `rare` body is laid out away from the hot path.
  void when(const Vec& condition, const std::function<void()>& body, bool rare = false);
  // Makes the kernel return this fault, when it has finished, if any lane of `failed` is set. The lowest number wins.
  void report(const Vec& failed, int fault);
  // Calls a math routine on each lane of F64 operands.
  Vec call(Routine routine, std::span<const Vec> operands);
  void call_sort(Routine routine, const Pointer& items, const Vec& length, const Vec& count);

  // Ends the function. Two functions with equal fingerprints compile to the same code.
  void finish();
  std::string fingerprint() const;
  struct Listing {
    std::string llvm_ir;
    std::string assembly;
  };
  // Runs a short list of passes, selects instructions and links. Different functions may compile at the same time.
  CodeImage compile(Listing* listing = nullptr);

  struct State;  // Defined with LLVM's headers.
  State& state() const { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace spotweld::cpu
