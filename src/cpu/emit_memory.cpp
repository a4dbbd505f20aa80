// Loads and stores, each in the cheapest form that its address allows: scalar, contiguous, shuffled or gathered.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "cpu/arith.h"
#include "cpu/emitter.h"
#include "cpu/vec.h"

namespace spotweld::cpu {
namespace {

// Vectors: up to this span, loading everything and shuffling beats a gather.
constexpr int kMaxShuffledSpan = 4;
constexpr int64_t kMaxStreamStep = 1024;  // Bytes. More at once would only wait for the first to arrive.

}  // namespace

using loops::Instr;

Emitter::Address Emitter::address(const Point& point, const Instr& instr) const {
  const Expr index = in_steps(point, instr.index);
  Expr offsets = 0;
  for (const Term& term : index.terms()) {
    if (varies(point, term.factor)) offsets = offsets + term.factor * term.coefficient;
  }
  return {pointers_.at(instr.buffer), index - offsets, offsets};
}

// The constant is added last, so that unrolled accesses share one register and differ in their displacements.
Pointer Emitter::pointer(const Point& point, const Pointer& buffer, const Expr& offset) {
  return buffer + compute(point, offset - offset.offset(), DType::I64) + offset.offset();
}

Pointer Emitter::pointer_to(Point& point, Id access, const Expr& ahead) {
  const Instr& instr = kernel_.body[access];
  for (const Var& var : instr.index.vars()) {
    if (var.kind == VarKind::Value) value(point, var.id);
  }
  const Address from = address(point, instr);
  return pointer(point, from.buffer, from.base + ahead);
}

void Emitter::prefetch(Point& point, Id access, int cache_level, const Expr& ahead) {
  function_.prefetch(pointer_to(point, access, ahead), cache_level);
}

void Emitter::add_stream(int buffer, const Expr& start, int64_t bytes) {
  Pointer first = pointers_.at(buffer) + scalar(start);
  first.dtype = DType::U8;
  streams_.push_back({first, function_.variable(function_.index(0)), bytes});
}

void Emitter::prefetch_streams(double share) {
  for (const auto& [buffer, position, bytes] : streams_) {
    const auto step = static_cast<int64_t>(std::ceil(share * static_cast<double>(bytes)));
    const Vec here = position.get();
    for (int64_t done = 0; done < std::min(step, kMaxStreamStep); done += kBufferAlignment)
      function_.prefetch(buffer + here + done, 2);
    position.set(here + function_.index(std::min(step, kMaxStreamStep)));
  }
}

Vec Emitter::load(const Point& point, const Instr& instr) {
  const Address from = address(point, instr);
  if (from.offsets == 0) {
    const Vec element = function_.load(pointer(point, from.buffer, from.base), 1, mask_of(point, instr, 1));
    if (instr.mask == loops::kNoMask || point.values[instr.mask].lanes == 1) return element;
    return select(point.values[instr.mask], element, function_.constant(Scalar::of_int(instr.dtype, 0)));
  }
  if (from.offsets == lane(point.active)) {
    return function_.load(pointer(point, from.buffer, from.base), point.lanes, mask_of(point, instr, point.lanes));
  }
  if (const auto shuffled = load_nearby(point, instr, from)) return *shuffled;
  return gather(point, instr, from, compute(point, from.offsets, index_type(from.offsets)));
}

// For a fixed pattern of offsets. Whatever lies between two elements of a buffer is readable too.
std::optional<Vec> Emitter::load_nearby(const Point& point, const Instr& instr, const Address& from) {
  const Vec mask = mask_of({{}, 1, 1, point.values, point.known}, instr, point.lanes);
  if (mask.lanes > 1 || from.offsets.vars().size() != 1 || !from.offsets.uses(VarKind::Step, 0)) return std::nullopt;
  const int64_t stride = coefficient(from.offsets, VarKind::Step, 0).value_or(0);
  if (point.missing != 0 && stride == 0) return std::nullopt;
  std::vector<int64_t> offsets(point.lanes);
  for (int k = 0; k < point.lanes; ++k) {
    offsets[k] = evaluate(from.offsets, [&](const Var&) { return std::min(k, point.active - 1); });
  }
  const auto [lowest, highest] = std::ranges::minmax(offsets);
  if (highest - lowest >= int64_t{kMaxShuffledSpan} * point.lanes) return std::nullopt;
  const int span = static_cast<int>(highest - lowest) + 1;
  const int whole = static_cast<int>(std::bit_ceil(static_cast<unsigned>(span)));
  const int width = whole == span && point.missing == 0 ? span : std::max(point.lanes, whole);
  Vec wanted = function_.first_lanes(span, width);
  if (point.missing != 0) {  // Their elements lie at one end of the span.
    const Vec place = function_.ramp(DType::I32, width);
    const Vec spare = cast(scalar(point.missing * std::abs(stride)), DType::I32);
    wanted = wanted & (stride > 0 ? place < span - spare : place >= spare);
  }
  const Vec all = function_.load(pointer(point, from.buffer, from.base + lowest), width, mask ? wanted & mask : wanted);
  std::vector<int> picks;
  picks.reserve(offsets.size());
  for (const int64_t offset : offsets) picks.push_back(static_cast<int>(offset - lowest));
  return shuffle(all, all, picks);
}

Vec Emitter::gather(const Point& point, const Instr& instr, const Address& from, const Vec& offsets) {
  const Vec mask = mask_of(point, instr, offsets.lanes);
  const Pointer base = pointer(point, from.buffer, from.base);
  if (offsets.lanes == 1) return function_.load(base + cast(offsets, DType::I64), 1, mask);
  const int64_t length = buffers_[instr.buffer].length.range().hi;
  if (!buffers_[instr.buffer].length.is_constant() ||
      !function_.holds_in_registers(base.dtype, length, offsets.lanes)) {
    return function_.gather(base, offsets, mask);
  }
  const Vec position = cast(offsets, DType::I32) + compute(point, from.base, DType::I32);
  const Vec found = function_.lookup(from.buffer, length, position);
  return instr.mask == loops::kNoMask || !mask ? found
                                               : select(mask, found, function_.constant(Scalar::of_int(base.dtype, 0)));
}

void Emitter::store(const Point& point, const Instr& instr) {
  const Address to = address(point, instr);
  Vec value = point.values[instr.operands[0]];
  if (const std::optional<Arith> combine = instr.as<loops::ins::Store>()->combine) {
    value = emit_arith(*combine, std::array{load(point, instr), value}, instr.dtype)[0];
  }
  const Pointer base = pointer(point, to.buffer, to.base);
  if (to.offsets == 0 && (value.lanes == 1 || point.missing == 0)) {
    return function_.store(base, value.lanes == 1 ? value : extract(value, point.active - 1), mask_of(point, instr, 1));
  }
  value = broadcast(value, point.lanes);
  const Vec mask = mask_of(point, instr, point.lanes);
  if (to.offsets == lane(point.active)) return function_.store(base, value, mask);
  function_.scatter(base, broadcast(compute(point, to.offsets, index_type(to.offsets)), point.lanes), value, mask);
}

// False, with nothing emitted, unless the two stores together fill a run of memory.
bool Emitter::store_interleaved(const Point& point, const Instr& first, const Instr& second) {
  const Address to = address(point, first);
  if (point.active == 1 || to.offsets != 2 * lane(point.active)) return false;
  const Vec even = broadcast(point.values[first.operands[0]], point.lanes);
  const Vec odd = broadcast(point.values[second.operands[0]], point.lanes);
  for (int done = 0; done < 2 * point.active; done += point.lanes) {
    std::vector<int> picks(point.lanes);
    for (int k = 0; k < point.lanes; ++k) picks[k] = (done + k) / 2 + (done + k) % 2 * point.lanes;
    const int left = 2 * point.active - done;
    const Vec mask = point.missing == 0
                         ? function_.first_lanes(std::min(left, point.lanes), point.lanes)
                         : function_.ramp(DType::I32, point.lanes) < cast(scalar(left - 2 * point.missing), DType::I32);
    function_.store(pointer(point, to.buffer, to.base + done), shuffle(even, odd, picks), mask);
  }
  return true;
}

}  // namespace spotweld::cpu
