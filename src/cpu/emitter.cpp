// Loops, points and instructions. Index arithmetic and memory access have their own files.
#include "cpu/emitter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "cpu/arith.h"
#include "cpu/instructions.h"
#include "cpu/paired_stores.h"
#include "cpu/vec.h"
#include "loops/analysis.h"
#include "loops/signature.h"
#include "support/overloaded.h"

namespace spotweld::cpu {

using loops::Instr;
namespace ins = loops::ins;

namespace {

// The boundaries that a binary search has left.
struct Remainder {
  int64_t start = 0;
  int64_t length = 0;
};

// For each instruction, whether it is an F32 whose NaNs all have 16 lower bits of zero. The machine's arithmetic gives
// an operand's NaN or its default one, so that holds for whatever it computes from BF16 values alone.
std::vector<bool> find_short_nans(const loops::Body& body) {
  static constexpr std::array kPassing = {Arith::Add, Arith::Sub, Arith::Mul, Arith::Div, Arith::Fma,   Arith::Sqrt,
                                          Arith::Neg, Arith::Abs, Arith::Min, Arith::Max, Arith::Select};
  std::vector<bool> found;
  const auto is_short = [&](const Instr& instr) {
    if (const auto* constant = instr.as<ins::Constant>()) return !std::isnan(constant->value.as_float());
    const auto* apply = instr.as<ins::Apply>();
    if (apply != nullptr && apply->arith == Arith::Cast) return body[instr.operands[0]].dtype == DType::BF16;
    const bool passes = apply != nullptr ? std::ranges::count(kPassing, apply->arith) != 0
                                         : instr.kind == ins::Kind(ins::Reduce{op::Reduction::Sum});
    return passes &&
           std::ranges::all_of(instr.operands, [&](Id id) { return found[id] || body[id].dtype == DType::Bool; });
  };
  for (const Instr& instr : body) found.push_back(instr.dtype == DType::F32 && is_short(instr));
  return found;
}

// A condition that can change only between whole vectors is the same in every lane. It then needs no masked load,
// which takes a hundred cycles if its address is not mapped.
Expr without_needless_lane(const Expr& condition) {
  int64_t period = 0;
  for (const Term& term : condition.terms()) {
    if (!term.factor.uses(VarKind::Step, 0)) period = std::gcd(period, term.coefficient);
  }
  if (period < 2 || !condition.uses(VarKind::Step, 0)) return condition;
  const Expr coarse = floor_div(condition, period);
  return coarse.uses(VarKind::Step, 0) ? condition : coarse;
}

}  // namespace

Emitter::Emitter(Function& function, const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers)
    : Emitter(function, kernel, buffers, {}) {
  const std::vector<int> written = buffers_written(kernel);
  int position = 0;
  for (const int buffer : buffer_arguments(kernel)) {
    pointers_[buffer] =
        function.buffer(position++, buffers[buffer].type.dtype, !std::ranges::binary_search(written, buffer));
  }
}

Emitter::Emitter(Function& function, const loops::Kernel& kernel, const std::vector<loops::Buffer>& buffers,
                 std::map<int, Pointer> pointers)
    : function_(function),
      kernel_(kernel),
      buffers_(buffers),
      pointers_(std::move(pointers)),
      faults_(fault_table(kernel)),
      short_nans_(find_short_nans(kernel.body)),
      paired_stores_(paired_stores(kernel)),
      steps_(1) {
  for (Id id = 0; id < std::ssize(kernel.body); ++id) {
    if (kernel.body[id].is<ins::Result>()) extra_results_.emplace(kernel.body[id].operands[0], id);
  }
}

Emitter::Emitter(Emitter& whole, const loops::Kernel& stage, const Expr& tile, const Part& part)
    : Emitter(whole.function_, stage, whole.buffers_, whole.pointers_) {
  steps_.resize(loops::kOuterTileVar + 1, whole.scalar(tile));
  scratch_bytes_ = whole.scratch_bytes_;
  part_ = {name(whole.scalar(part.first), part.first.range()), name(whole.scalar(part.end), part.end.range()),
           part.count};
}

void Emitter::loop(const Expr& begin, const Expr& end, Range range, const std::function<void(const Expr&)>& body) {
  if (range.lo == range.hi) return body(range.lo);
  if (end - begin == 1) return body(begin);
  const Vec first = scalar(begin);
  function_.loop(first, scalar(end), [&](const Vec& counter) {
    steps_.push_back(counter);
    body(Expr(Var{VarKind::Step, static_cast<int>(steps_.size()) - 1, range}));
  });
}

void Emitter::loop(const Expr& count, const std::function<void(const Expr&)>& body) {
  when_positive(count, [&] { loop(0, count, {0, count.range().hi - 1}, body); });
}

void Emitter::for_each_task(const Expr& tasks, const std::function<void(const Expr&)>& body) {
  for_each_grain({tasks}, 1, [&](const Coords& at, const Expr& /*first*/, const Expr& /*end*/) { body(at[0]); });
}

Expr Emitter::for_each_grain(const Shape& grid, const Expr& grain, const GrainBody& body) {
  const Expr grains = max(element_count(grid), 0);
  const Expr tasks = grains * grain;
  grain_ = grain;
  const auto bound = [&](const Vec& given, const Expr& parts) {
    return part_ ? name(floor_div(tasks * parts, part_->count)) : name(given, {0, tasks.range().hi});
  };
  const Expr begin = first_task_ = bound(function_.first_task(), part_.value_or(Part{}).first);
  const Expr end = bound(function_.end_task(), part_.value_or(Part{}).end);
  const bool whole = begin == 0 && end == tasks;
  when_positive(part_ ? end - begin : 1, [&] {
    loop(floor_div(begin, grain), ceil_div(end, grain), {0, grains.range().hi - 1}, [&](const Expr& number) {
      Coords at = grid.size() == 1 ? Coords{number} : delinearize(number, grid);
      for (Expr& coordinate : at) coordinate = name(coordinate);
      if (whole) return body(at, 0, grain);
      body(at, name(clamp(begin - number * grain, 0, grain - 1)), name(clamp(end - number * grain, 1, grain)));
    });
  });
  return tasks;
}

Expr Emitter::for_each_keeping_grain(const Shape& grid, const Expr& grain, const GrainBody& body) {
  if (part_) return for_each_grain(grid, grain, body);  // Other stages use the same scratch memory.
  const Pointer held = allocate_scratch(DType::I64, 1);
  function_.when(~function_.resumes(), [&] { function_.store(held, function_.index(-1)); });
  const Expr tasks = for_each_grain(grid, grain, [&](const Coords& at, const Expr& first, const Expr& end) {
    kept_ = {held, linearize(at, grid)};
    body(at, first, end);
  });
  kept_.reset();
  grain_ = 1;
  return tasks;
}

void Emitter::unless_kept(const std::function<void()>& fill) {
  if (!kept_) return fill();
  const Pointer held = kept_->held;
  const Vec wanted = scalar(kept_->wanted);
  function_.when(function_.load(held, 1) != wanted, [&] {
    fill();
    function_.store(held, wanted);
  });
}

void Emitter::when_positive(const Expr& condition, const std::function<void()>& body) {
  if (condition.range().lo > 0) return body();
  if (condition.range().hi > 0) function_.when(scalar(condition) > 0, body);
}

Expr Emitter::name(const Expr& e) { return e.complexity() == 1 ? e : name(scalar(e), e.range()); }

Expr Emitter::name(const Vec& value, Range range) {
  steps_.push_back(value);
  return Expr(Var{VarKind::Step, static_cast<int>(steps_.size()) - 1, range});
}

Pointer Emitter::allocate_scratch(DType dtype, const Expr& elements) {
  const Pointer start = scratch_bytes_.is_constant()
                            ? function_.scratch(scratch_bytes_.value(), dtype)
                            : function_.scratch(0, dtype) + scalar(floor_div(scratch_bytes_, byte_size(dtype)));
  scratch_bytes_ = scratch_bytes_ + ceil_div(elements * byte_size(dtype), kBufferAlignment) * kBufferAlignment;
  return start;
}

void Emitter::keep_in_scratch(int buffer) {
  pointers_[buffer] = allocate_scratch(buffers_[buffer].type.dtype, buffers_[buffer].length);
}

Point Emitter::point(Coords vars, int lanes, int active, const Expr& missing) const {
  vars.resize(kernel_.rank());
  return {std::move(vars), lanes, active, std::vector<Vec>(kernel_.body.size()), {}, missing};
}

Vec Emitter::active_lanes(const Point& point) {
  if (point.missing == 0) return point.active == point.lanes ? Vec{} : function_.first_lanes(point.active, point.lanes);
  return function_.ramp(DType::I32, point.lanes) < cast(scalar(point.active - point.missing), DType::I32);
}

Vec Emitter::value(Point& point, Id id) {
  if (point.values[id]) return point.values[id];
  std::set<Id> missing = {id};
  for (auto next = missing.end(); next != missing.begin();) {
    kernel_.body[*--next].for_each_input([&](Id input) {
      if (!point.values[input]) missing.insert(input);
    });
  }
  for (const Id needed : missing) {
    if (!point.values[needed]) emit(point, needed);
  }
  return point.values[id];
}

void Emitter::run(Point& point, std::span<const Id> ids) {
  for (const Id id : ids) kernel_.body[id].for_each_input([&](Id input) { value(point, input); });
  std::set<Id> interleaved;
  for (const Id id : ids) {
    const auto pair = paired_stores_.find(id);
    if (pair != paired_stores_.end() && std::ranges::count(ids, pair->second) != 0 &&
        store_interleaved(point, kernel_.body[id], kernel_.body[pair->second])) {
      interleaved.insert(pair->second);
    } else if (!interleaved.contains(id)) {
      value(point, id);
    }
  }
}

void Emitter::supply(Point& point, Id id, std::span<const Vec> results) const {
  point.values[id] = results[0];
  for (auto [entry, end] = extra_results_.equal_range(id); entry != end; ++entry) {
    point.values[entry->second] = results[kernel_.body[entry->second].as<ins::Result>()->number];
  }
}

void Emitter::emit(Point& point, Id id) {
  const Instr& instr = kernel_.body[id];
  Vec& result = point.values[id];
  const auto settle = [&](bool holds) {
    point.known[id] = holds;
    result = function_.constant(Scalar::of_int(DType::Bool, holds ? 1 : 0));
  };
  if (const auto mask = point.known.find(instr.mask); mask != point.known.end() && !mask->second) {
    result = function_.constant(Scalar::of_int(instr.dtype, 0));
    return;
  }
  std::visit(Overloaded{
                 [&](const ins::Constant& constant) { result = function_.constant(constant.value); },
                 [&](const ins::Index&) { result = index(point, instr.index, DType::I64); },
                 [&](const ins::Holds&) {
                   const Expr condition = without_needless_lane(in_steps(point, instr.index));
                   if (condition.range().lo >= 0 || condition.range().hi < 0) return settle(condition.range().lo >= 0);
                   result =
                       compute(point, condition, varies(point, condition) ? index_type(condition) : DType::I64) >= 0;
                 },
                 [&](const ins::Load&) { result = load(point, instr); },
                 [&](const ins::Store&) { store(point, instr); },
                 [&](const ins::Apply& arithmetic) { apply(point, id, arithmetic.arith); },
                 [&](const ins::Indirect&) { result = indirect(point, instr); },
                 [&](const ins::Check&) {
                   report(point, instr, ~point.values[instr.operands[1]]);
                   result = point.values[instr.operands[0]];
                 },
                 [&](const ins::Search&) { result = search(point, instr); },
                 [](const auto&) { broken_invariant("a schedule supplies the results of a row"); },
             },
             instr.kind);
}

void Emitter::apply(Point& point, Id id, Arith arith) {
  const Instr& instr = kernel_.body[id];
  const auto same_as = [&](Id other) {
    point.values[id] = point.values[other];
    if (point.known.contains(other)) point.known[id] = point.known[other];
  };
  const std::vector<Id>& in = instr.operands;
  if (arith == Arith::Select && point.known.contains(in[0])) return same_as(in[point.known[in[0]] ? 1 : 2]);
  for (int k = 0; k < 2 && arith == Arith::And; ++k) {
    if (point.known.contains(in[k])) return same_as(in[point.known[in[k]] ? 1 - k : k]);
  }
  if (arith == Arith::Cast && instr.dtype == DType::BF16 && short_nans_[in[0]]) {
    point.values[id] = round_to_bfloat16(point.values[in[0]], /*short_nans=*/true);
    return;
  }
  std::vector<Vec> operands;
  operands.reserve(in.size());
  for (const Id operand : in) operands.push_back(point.values[operand]);
  supply(point, id, emit_arith(arith, operands, instr.dtype));
}

// The lanes in which an access of `lanes` lanes happens. A scalar access happens if any lane wants it.
Vec Emitter::mask_of(const Point& point, const Instr& instr, int lanes) {
  Vec mask = instr.mask == loops::kNoMask || point.known.contains(instr.mask) ? Vec{} : point.values[instr.mask];
  if (lanes == 1 && mask.lanes == 1) return mask;
  if (const Vec active = active_lanes(point)) mask = mask ? mask & active : active;
  return mask && lanes == 1 ? any(mask) : mask;
}

void Emitter::report(const Point& point, const Instr& instr, const Vec& failed) {
  const Vec mask = mask_of(point, instr, failed.lanes);
  function_.report(mask ? failed & mask : failed,
                   static_cast<int>(std::ranges::find(faults_, *fault_of(instr)) - faults_.begin()));
}

Vec Emitter::indirect(Point& point, const Instr& instr) {
  const ins::Indirect& indirect = *instr.as<ins::Indirect>();
  Vec position = cast(point.values[instr.operands[0]], DType::I64);
  const Vec size = scalar(instr.index);
  if (indirect.wrap) position = select(position < 0, position + size, position);
  if (!indirect.clamp) return position;
  const Vec clamped = max(min(position, size - 1), like(position, 0));
  if (indirect.fault) report(point, instr, clamped != position);
  return clamped;
}

// Eager's binary search with every lane in step. It probes the same places, so it agrees even on unsorted boundaries.
Vec Emitter::search(Point& point, const Instr& instr) {
  const ins::Search& search = *instr.as<ins::Search>();
  const Address from = address(point, instr);
  const Vec key = point.values[instr.operands[0]];
  const Expr reach = from.offsets + Expr::counter(VarKind::Dim, 0, search.length + 1) * search.stride;
  const DType narrow = index_type(reach + Expr::counter(VarKind::Dim, 1, search.length + 1));
  const auto number = [&](const Expr& value) { return compute(point, value, narrow); };
  const Vec first = number(from.offsets);
  const auto longest = static_cast<uint64_t>(search.length.range().hi);
  Vec start = number(0);
  Vec left = number(search.length);
  // With 2^n - 1 boundaries, every lane has the same number left at each step.
  const bool even = search.length.is_constant() && std::has_single_bit(longest + 1);
  const auto probe = [&](const Vec& half, Vec boundary = {}) {
    const Vec middle = even ? start + half : min(start + half, number(search.length - 1));
    if (!boundary) boundary = gather(point, instr, from, first + middle * number(search.stride));
    Vec after = ~(search.right ? boundary > key : boundary >= key);
    if (!even) after = after & (left > 0);
    start = select(after, middle + 1, start);
    left = select(after, left - half - 1, half);
    return after;
  };
  if (search.length.is_constant()) {
    // Where all searches share their boundaries, the few that an early step can probe are held in registers, and the
    // turns taken so far choose among them.
    const bool shared = from.offsets == 0 && from.base.is_constant() && search.stride.is_constant() &&
                        byte_size(from.buffer.dtype) == 4;
    std::vector<Remainder> remainders = {{0, search.length.value()}};
    Vec turns = function_.constant(Scalar::of_int(DType::I32, 0), key.lanes);
    for (int64_t most = search.length.value(); most > 0; most /= 2) {
      const Vec half = even ? number(most / 2) : left >> 1;
      if (!shared || !function_.holds_in_registers(from.buffer.dtype, std::ssize(remainders), key.lanes)) {
        probe(half);
        continue;
      }
      std::vector<Vec> candidates;
      for (const Remainder& part : std::exchange(remainders, {})) {
        const int64_t middle = std::min(part.start + part.length / 2, search.length.value() - 1);
        candidates.push_back(function_.load(from.buffer + (from.base + search.stride * middle).value(), 1));
        remainders.push_back({part.start, part.length / 2});
        remainders.push_back({middle + 1, std::max<int64_t>(part.length - part.length / 2 - 1, 0)});
      }
      turns = turns + turns + cast(probe(half, pick(candidates, turns)), DType::I32);
      if (even) start = cast(turns, narrow) * number(most / 2 + 1);
    }
  } else {
    const int lanes = std::max(key.lanes, first.lanes);
    const Variable starts = function_.variable(broadcast(start, lanes));
    const Variable lefts = function_.variable(broadcast(left, lanes));
    loop(std::bit_width(longest), [&](const Expr& step) {
      function_.when((scalar(search.length) >> scalar(step)) > 0, [&] {
        start = starts.get();
        left = lefts.get();
        probe(left >> 1);
        starts.set(start);
        lefts.set(left);
      });
    });
    start = starts.get();
  }
  return cast(start, DType::I64);
}

}  // namespace spotweld::cpu
